"""Errors that a retry cannot fix, and a one-line description of any error."""

import traceback

# sysexits' EX_DATAERR. The DAG retries a task after any other exit code.
PERMANENT_EXIT_CODE = 65
# This environment variable names the file in which a command writes the cause of its failure. The DAG reads the cause
# there and not from the log, whose last line may be the JVM's.
CAUSE_VARIABLE = "GME_CAUSE_FILE"
# A failed refresh that has sent a notification ends the cause with this note, so that the DAG does not send a second.
NOTIFIED = "The refresh has seen to its own notification."


class PipelineError(Exception):
    """An error from bad input, bad settings or a missing step. Its message names the cause and is all a user sees."""


class GateFailed(PipelineError):
    """A step's output failed one of its gate's checks, so it was not made visible."""


def one_line(error: BaseException) -> str:
    """Return the error's cause, without secrets or the Java stack that Spark's errors carry."""
    from gme_pipeline.schemas.secrets import mask_secrets  # it loads pydantic, which `gme --help` must not

    text = mask_secrets(str(error))
    if isinstance(error, PipelineError):
        return text
    if isinstance(error, ConnectionError) and "py4j" in "".join(traceback.format_tb(error.__traceback__)):
        return "Spark's JVM has ended. It may have run out of memory, so raise spark.driver.memory in `spark.conf`."
    without_stack = text.split("JVM stacktrace:")[0]
    lines = [line.strip() for line in without_stack.splitlines() if line.strip()]
    # Py4J starts the line of the outermost Java exception with ": ". The innermost cause comes last.
    causes = [line for line in lines if line.startswith(("Caused by: ", ": "))]
    if type(error).__name__ == "PythonException":  # the traceback of a Spark worker's Python, with its error last
        causes = lines
    if causes:
        cause = causes[-1]
    elif lines:
        cause = lines[0]
    else:
        cause = ""
    return f"{type(error).__name__}: {cause.lstrip(': ')}"
