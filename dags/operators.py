"""The tasks of `gme_nightly`. Each step runs the `gme` command in a process of its own."""

import json
import os
import sys
from datetime import UTC, datetime, timedelta
from importlib.resources import files
from pathlib import Path
from typing import Any
from zoneinfo import ZoneInfo

from airflow.providers.apache.spark.operators.spark_submit import SparkSubmitOperator
from airflow.providers.standard.hooks.subprocess import SubprocessHook
from airflow.sdk import BaseOperator, BaseSensorOperator, Context, timezone
from airflow.sdk.exceptions import AirflowException, AirflowFailException

from jobs.days import shifted
from jobs.errors import PERMANENT_EXIT_CODE
from jobs.notify import notify
from jobs.sources.listing import log_has_landed
from jobs.spark_conf import launch_conf
from schemas import load_settings

FLAGS = ("retrain", "reload", "accept_unusual")  # the run's parameters
CONNECTION = "gme_spark"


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
        command = [sys.executable, "-m", "jobs", *_arguments(self.task_id, context)]
        result = self.hook.run_command(command, env=os.environ | _environment(), cwd=str(Path.cwd()))
        if result.exit_code:
            raise (StepRefused if result.exit_code == PERMANENT_EXIT_CODE else AirflowException)(
                f"Exit code {result.exit_code}. {result.output}"
            )

    def on_kill(self) -> None:
        self.hook.send_sigterm()


class SparkStep(SparkSubmitOperator):
    def __init__(self, **arguments: Any) -> None:
        super().__init__(conn_id=CONNECTION, name=f"gme {arguments['task_id']}", **arguments)

    def execute(self, context: Context) -> None:
        spark = load_settings().spark
        # The hook reads the master from a connection alone, and finds spark-submit on this process's PATH.
        os.environ[f"AIRFLOW_CONN_{CONNECTION.upper()}"] = json.dumps({"conn_type": "spark", "host": spark.master})
        os.environ["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
        os.environ.update(_environment())
        os.environ.setdefault("PYSPARK_PYTHON", sys.executable)
        self.application = str(files("jobs") / "__main__.py")
        self.application_args, self.conf = _arguments(self.task_id, context), launch_conf(spark)
        try:
            super().execute(context)
        except AirflowException as error:
            if f"Error code is: {PERMANENT_EXIT_CODE}." in str(error):
                raise StepRefused(str(error).splitlines()[-1]) from None
            raise


def _arguments(step: str, context: Context) -> list[str]:
    flags = [f"--{name.replace('_', '-')}" for name in FLAGS if context["params"][name]]
    return [step, "--date", night_of(context), "--will-retry", *flags]


def _environment() -> dict[str, str]:
    # With the application's folder on sys.path, its modules would shadow others of the same name.
    return {"PYTHONSAFEPATH": "1", "GME_TRACEBACK": "1"}
