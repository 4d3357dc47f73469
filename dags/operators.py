"""The tasks of the DAGs. Each step runs the `gme` command in a process of its own."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime, time, timedelta
from pathlib import Path
from tempfile import NamedTemporaryFile
from zoneinfo import ZoneInfo

from airflow.providers.standard.hooks.subprocess import SubprocessHook
from airflow.sdk import BaseOperator, BaseSensorOperator, Context, timezone
from airflow.sdk.exceptions import AirflowException, AirflowFailException
from airflow.sdk.log import mask_secret

from gme_pipeline.jobs.days import shift_day
from gme_pipeline.jobs.errors import CAUSE_VARIABLE, NOTIFIED, PERMANENT_EXIT_CODE, PipelineError, cause_in
from gme_pipeline.jobs.runtime.notify import notify
from gme_pipeline.jobs.sources.landing import awaited_sources
from gme_pipeline.schemas import load_settings
from gme_pipeline.schemas.secrets import mask_secrets

# The DAG run's parameters that become flags of the command. They train a model although none is due, replace the
# night's stored rows by what its files hold now, and override the gates that compare a figure with its usual value.
FLAGS = ("retrain", "reload", "accept_unusual")
# `spark-submit` runs `jobs/__main__.py` as a script. PYTHONSAFEPATH keeps that folder off sys.path, where its modules
# would shadow others of the same name.
ENVIRONMENT = {"PYTHONSAFEPATH": "1", "GME_TRACEBACK": "1"}
CLOCK_SKEW = timedelta(hours=1)  # how far ahead the clock of a browser that triggers a run may be


class StepRefused(AirflowFailException):
    """A failed gate or bad input. It is not retried, and the step has sent its own notification."""


def night_of(context: Context) -> str:
    """Return the night that this DAG run covers."""
    run = context["dag_run"]

    def last_complete_day() -> str:
        day_of_run = run.run_after.astimezone(ZoneInfo(load_settings().timezone)).date()
        return shift_day(day_of_run.isoformat(), -1)

    if not run.logical_date:
        return last_complete_day()
    logical_time = timezone.make_naive(run.logical_date)  # in Airflow's zone, as the CLI reads dates
    # Airflow's form for triggering a run fills in the present time. Whoever leaves that in wants the latest complete
    # day, and not a run that waits for the end of today.
    is_midnight = logical_time.time() == time()
    if not is_midnight and run.run_type == "manual" and run.logical_date < run.run_after + CLOCK_SKEW:
        return min(logical_time.date().isoformat(), last_complete_day())
    return logical_time.date().isoformat()


def notify_failure(context: Context) -> None:
    """Send a notification for a task that has used up its retries, or was killed."""
    error = context.get("exception")
    if not isinstance(error, StepRefused):
        message = cause_in(str(error or "The task was killed, or its worker was lost.")) or repr(error)
        notify(load_settings(), "failed", night_of(context), context["ti"].task_id, message)


@contextmanager
def step_environment() -> Iterator[dict[str, str]]:
    """Yield the environment of a step's process, and mask the secrets in Airflow's log, which shows its command.

    The environment names a temporary file, in which a step that fails writes the cause.
    """
    for secret in load_settings().secrets():
        mask_secret(secret)
    with NamedTemporaryFile(prefix="gme-cause-") as file:
        yield ENVIRONMENT | {CAUSE_VARIABLE: file.name}


def failure(exit_code: int, environment: dict[str, str], output: str) -> Exception:
    """Return the exception for a failed step, with the cause that the step wrote down.

    A step that was killed, or never started, leaves only its `output`.
    """
    written_cause = Path(environment[CAUSE_VARIABLE]).read_text("utf-8")
    cause = " ".join(written_cause.split()) or cause_in(output)
    error_class = StepRefused if exit_code == PERMANENT_EXIT_CODE else AirflowException
    return error_class(mask_secrets(f"Exit code {exit_code}. {cause}"))


class LogSensor(BaseSensorOperator):
    """A sensor that waits for the day's files. At the deadline it notifies of those missing, and succeeds anyway."""

    def poke(self, context: Context) -> bool:
        settings = load_settings()
        ds = night_of(context)
        if ds > settings.today().isoformat() and context["dag_run"].run_type == "manual":
            raise AirflowFailException(f"Night {ds} is in the future.")
        end_of_day = settings.end_of_day(ds)
        waited = datetime.now(UTC) - end_of_day
        if waited < timedelta(0):
            self.log.info("Waiting for the end of %s in %s, at %s.", ds, settings.timezone, end_of_day)
            return False
        is_overdue = waited >= timedelta(hours=settings.airflow.wait_hours)
        try:
            reasons_to_wait = awaited_sources(settings, ds)
        except (OSError, PipelineError) as error:
            if not is_overdue:
                raise
            reasons_to_wait = [f"The sources cannot be listed: {error}"]
        for reason in reasons_to_wait:
            self.log.info("%s: %s", "No longer waiting" if is_overdue else "Waiting", mask_secrets(reason))
        if reasons_to_wait and is_overdue:
            outcome = f"The day ended {waited / timedelta(hours=1):,.1f} hours ago, so the night goes on regardless."
            notify(settings, "source_quiet", ds, self.task_id, " ".join([*reasons_to_wait, outcome]))
        return is_overdue or not reasons_to_wait


class PythonStep(BaseOperator):
    """A task that runs the `gme` subcommand named by its ID in a Python subprocess."""

    def execute(self, context: Context) -> None:
        self.hook = SubprocessHook()
        command = [
            load_settings().airflow.python or sys.executable,
            "-m",
            "gme_pipeline.jobs",
            *self.arguments(context),
        ]
        with step_environment() as environment:
            result = self.hook.run_command(command, env=os.environ | environment, cwd=str(Path.cwd()))
            if result.exit_code:
                raise failure(result.exit_code, environment, result.output)

    def arguments(self, context: Context) -> list[str]:
        return step_arguments(self.task_id, context)

    def on_kill(self) -> None:
        self.hook.send_sigterm()


class UpkeepStep(PythonStep):
    """A task whose command is no step of a night, so that its exit code does not tell whether it has notified."""

    def execute(self, context: Context) -> None:
        try:
            super().execute(context)
        except AirflowException as error:
            # A command that has sent its own notification says so at the end of its error. `gme prune` never
            # notifies, and a refresh may fail before it is able to, as on an import.
            kind = StepRefused if str(error).endswith(NOTIFIED) else AirflowException
            raise kind(str(error)) from None


class PruneStep(UpkeepStep):
    def arguments(self, context: Context) -> list[str]:
        keep_days = load_settings().airflow.keep_days
        return ["prune", "--keep-days", str(keep_days)] if keep_days else ["prune", "--replaced-only"]


class RefreshStep(UpkeepStep):
    """A task that refreshes as of now, whatever the run's date."""

    def arguments(self, context: Context) -> list[str]:
        return ["refresh", "--accept-unusual"] if context["params"]["accept_unusual"] else ["refresh"]


def step_arguments(step: str, context: Context) -> list[str]:
    """Return the arguments of `gme` that run this step for the DAG run's night.

    With `--will-retry`, the step notifies only of a permanent failure, and leaves the others to `notify_failure`.
    """
    flags = [f"--{name.replace('_', '-')}" for name in FLAGS if context["params"][name]]
    return [step, "--date", night_of(context), "--will-retry", *flags]
