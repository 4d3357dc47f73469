"""Errors that a retry cannot fix, and a one-line description of any error."""

import traceback

# sysexits' EX_DATAERR. The DAG retries a task after any other exit code.
PERMANENT_EXIT_CODE = 65
# Names the file that gets the cause of a failure. The DAG reads it there, since a JVM may write the log's last line.
CAUSE_VARIABLE = "GME_CAUSE_FILE"
# A note on the error of a refresh. It ends the cause in that file, so that the DAG does not notify a second time.
NOTIFIED = "The refresh has seen to its own notification."


class PipelineError(Exception):
    """An error from bad input, bad settings or a missing step. Its message names the cause and is all a user sees."""


class GateFailed(PipelineError):
    """Staged output broke an expectation, so it was not moved into place."""


def one_line(error: BaseException) -> str:
    """Return the error's cause, without secrets or the Java stack that Spark's errors carry."""
    from gme_pipeline.schemas.secrets import mask_secrets  # it loads pydantic, which `gme --help` must not

    text = mask_secrets(str(error))
    if isinstance(error, PipelineError):
        return text
    if isinstance(error, ConnectionError) and "py4j" in "".join(traceback.format_tb(error.__traceback__)):
        return "Spark's JVM has ended. It may have run out of memory, so raise spark.driver.memory in `spark.conf`."
    lines = [line.strip() for line in text.split("JVM stacktrace:")[0].splitlines() if line.strip()]
    causes = [line for line in lines if line.startswith(("Caused by: ", ": "))]
    if type(error).__name__ == "PythonException":  # a worker's traceback, with its error last
        causes = lines
    if causes:
        cause = causes[-1]
    elif lines:
        cause = lines[0]
    else:
        cause = ""
    return f"{type(error).__name__}: {cause.lstrip(': ')}"
