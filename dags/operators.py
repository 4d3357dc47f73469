"""The tasks of `gme_nightly`. Each step runs the `gme` command in a process of its own."""

import os
import sys
from datetime import UTC, datetime, timedelta
from pathlib import Path
from zoneinfo import ZoneInfo

from airflow.providers.standard.hooks.subprocess import SubprocessHook
from airflow.sdk import BaseOperator, BaseSensorOperator, Context, timezone
from airflow.sdk.exceptions import AirflowException, AirflowFailException

from gme_pipeline.jobs.days import shifted
from gme_pipeline.jobs.errors import PERMANENT_EXIT_CODE
from gme_pipeline.jobs.runtime.notify import notify
from gme_pipeline.jobs.sources.listing import log_has_landed
from gme_pipeline.schemas import load_settings

FLAGS = ("retrain", "reload", "accept_unusual")  # the run's parameters
# With the application's folder on sys.path, its modules would shadow others of the same name.
ENVIRONMENT = {"PYTHONSAFEPATH": "1", "GME_TRACEBACK": "1"}


class StepRefused(AirflowFailException):
    """A failed gate or bad input. It is not retried, and the step has sent its own notification."""


def night_of(context: Context) -> str:
    run = context["dag_run"]
    if run.logical_date:
        return timezone.make_naive(run.logical_date).date().isoformat()  # in Airflow's zone, as the CLI reads dates
    today = run.run_after.astimezone(ZoneInfo(load_settings().timezone)).date()
    return shifted(today.isoformat(), -1)


def notify_failure(context: Context) -> None:
    """For faults that outlasted their retries, and for tasks that were killed."""
    error = context.get("exception")
    if not isinstance(error, StepRefused):
        message = str(error or "The task was killed, or its worker was lost.").splitlines()[-1]
        notify(load_settings(), "failed", night_of(context), context["ti"].task_id, message)


class LogSensor(BaseSensorOperator):
    """Waits for the day's log. At the deadline it lets `ingest` go on and say what is missing."""

    def poke(self, context: Context) -> bool:
        settings, ds = load_settings(), night_of(context)
        if ds > settings.today().isoformat() and context["dag_run"].run_type == "manual":
            raise AirflowFailException(f"Night {ds} is in the future.")
        waited = datetime.now(UTC) - settings.end_of_day(ds)
        if waited >= timedelta(hours=settings.airflow.wait_hours):
            return True
        return waited >= timedelta(0) and log_has_landed(settings.impressions, ds, settings.end_of_day(ds))


class PythonStep(BaseOperator):
    def execute(self, context: Context) -> None:
        self.hook = SubprocessHook()
        command = [
            load_settings().airflow.python or sys.executable,
            "-m",
            "gme_pipeline.jobs",
            *step_arguments(self.task_id, context),
        ]
        result = self.hook.run_command(command, env=os.environ | ENVIRONMENT, cwd=str(Path.cwd()))
        if result.exit_code:
            raise (StepRefused if result.exit_code == PERMANENT_EXIT_CODE else AirflowException)(
                f"Exit code {result.exit_code}. {result.output}"
            )

    def on_kill(self) -> None:
        self.hook.send_sigterm()


def step_arguments(step: str, context: Context) -> list[str]:
    flags = [f"--{name.replace('_', '-')}" for name in FLAGS if context["params"][name]]
    return [step, "--date", night_of(context), "--will-retry", *flags]
