"""Errors that a retry cannot fix, and a one-line description of any error."""

import re
import traceback
from pathlib import Path

# sysexits' EX_DATAERR. The DAG retries a task after any other exit code.
PERMANENT_EXIT_CODE = 65
# This environment variable names the file in which a command writes the cause of its failure. The DAG reads the cause
# there and not from the log, whose last line may be the JVM's.
CAUSE_VARIABLE = "GME_CAUSE_FILE"
# A failed refresh that has sent a notification ends the cause with this note, so that the DAG does not send a second.
NOTIFIED = "The refresh has seen to its own notification."
# A line of a Java stack trace that names no cause. The last, empty alternative matches a blank line.
STACK_FRAME = re.compile(r"at \S+\(.*\).*|\.\.\. \d+ more|")


class PipelineError(Exception):
    """An error from bad input, bad settings or a missing step. Its message names the cause and is all a user sees."""


class GateFailed(PipelineError):
    """A step's output failed one of its gate's checks, so it was not made visible."""


def nothing_published(warehouse: Path | str) -> PipelineError:
    return PipelineError(f"No night has been published in {warehouse}. Run `gme run --date D`.")


def one_line(error: BaseException) -> str:
    """Return the error's cause, without secrets or the Java stack that Spark's errors carry."""
    from gme_pipeline.schemas.secrets import mask_secrets  # it loads pydantic, which `gme --help` must not

    text = mask_secrets(str(error))
    if isinstance(error, PipelineError):
        return text
    if isinstance(error, ConnectionError) and "py4j" in "".join(traceback.format_tb(error.__traceback__)):
        return "Spark's JVM has ended. It may have run out of memory, so raise spark.driver.memory in `spark.conf`."
    without_stack = text.split("JVM stacktrace:")[0]
    is_traceback = type(error).__name__ == "PythonException"  # from a Spark worker's Python
    return f"{type(error).__name__}: {cause_in(without_stack, is_output=is_traceback)}"


def cause_in(text: str, is_output: bool = True) -> str:
    """Return the innermost cause of a Java stack trace in the text, or else the line that is likeliest to say it.

    That is the last line of a process's output or a traceback, and the first line of an error's message.
    """
    lines = [line for line in map(str.strip, text.splitlines()) if not STACK_FRAME.fullmatch(line)]
    # Py4J starts the line of the outermost Java exception with ": ". The innermost cause comes last.
    causes = [line for line in lines if line.startswith(("Caused by: ", ": "))]
    if causes:
        return causes[-1].lstrip(": ")
    if not lines:
        return ""
    return lines[-1] if is_output else lines[0]
