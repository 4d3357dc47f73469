"""Errors that a retry cannot mend, and saying what any error was."""

# sysexits' EX_DATAERR. The DAG retries a task after any other exit code.
PERMANENT_EXIT_CODE = 65
# Names a file for the cause of a failure. The DAG reads it there, since a JVM may have the log's last word.
CAUSE_VARIABLE = "GME_CAUSE_FILE"


class PipelineError(Exception):
    """Bad input, bad settings or a missing step. The message names the cause and is all that a user sees."""


class GateFailed(PipelineError):
    """Staged output broke an expectation, so it was not moved into place."""


def one_line(error: BaseException) -> str:
    """The cause, without secrets or the Java stack that Spark's errors carry."""
    from gme_pipeline.schemas.secrets import mask_secrets  # which loads pydantic, as `gme --help` must not

    text = mask_secrets(str(error))
    if isinstance(error, PipelineError):
        return text
    lines = [line.strip() for line in text.split("JVM stacktrace:")[0].splitlines() if line.strip()]
    causes = [line for line in lines if line.startswith(("Caused by: ", ": "))]
    if type(error).__name__ == "PythonException":  # a worker's traceback, with its error last
        causes = lines
    return f"{type(error).__name__}: {(causes[-1:] or lines or [''])[0].lstrip(': ')}"
