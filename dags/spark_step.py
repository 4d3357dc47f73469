"""A step that runs under `spark-submit`.

Only an Airflow that has the whole package installed needs this module, and with it the Spark provider.
"""

import json
import os
import re
import sys
from importlib.resources import files
from pathlib import Path
from typing import Any

from airflow.providers.apache.spark.operators.spark_submit import SparkSubmitOperator
from airflow.sdk import Context
from airflow.sdk.exceptions import AirflowException

from gme_pipeline.dags.operators import failure, step_arguments, step_environment
from gme_pipeline.jobs.runtime.spark_conf import launch_conf
from gme_pipeline.schemas import load_settings

CONNECTION = "gme_spark"


class SparkStep(SparkSubmitOperator):
    """A task that runs the `gme` subcommand named by its ID as a Spark application."""

    def __init__(self, **arguments: Any) -> None:
        super().__init__(conn_id=CONNECTION, name=f"gme {arguments['task_id']}", **arguments)

    def execute(self, context: Context) -> None:
        settings = load_settings()
        # The provider's hook takes the master only from an Airflow connection, so one is defined in the environment.
        # It looks for spark-submit on this process's PATH.
        os.environ[f"AIRFLOW_CONN_{CONNECTION.upper()}"] = json.dumps(
            {"conn_type": "spark", "host": settings.spark.master}
        )
        os.environ["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
        os.environ.setdefault("PYSPARK_PYTHON", sys.executable)
        self.application = str(files("gme_pipeline.jobs") / "__main__.py")
        self.application_args = step_arguments(self.task_id, context)
        self.conf = launch_conf(settings.spark, settings.addresses)
        with step_environment() as environment:
            os.environ.update(environment)
            try:
                super().execute(context)
            except AirflowException as error:
                # The hook reports the exit code only in its message.
                if exit_match := re.search(r"Error code is: (-?\d+)\.", str(error)):
                    exit_code = int(exit_match[1])
                    output = str(error)[exit_match.end() :]
                    raise failure(exit_code, environment, output) from None
                raise
