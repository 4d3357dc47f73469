"""The Airflow DAG that runs each night's steps. It needs only $GME_CONFIG."""

from datetime import timedelta
from importlib import import_module
from importlib.resources import files
from typing import Any

from airflow.sdk import DAG, Asset, BaseOperator, CronDataIntervalTimetable, Param, chain, conf, timezone

from gme_pipeline.dags.operators import LogSensor, PruneStep, PythonStep, notify_failure
from gme_pipeline.jobs.runtime.step_list import STEPS, Step
from gme_pipeline.schemas import load_settings

__all__ = ["AD_EMBEDDINGS", "dag"]

airflow_settings = load_settings().airflow
AD_EMBEDDINGS = Asset("gme_ad_embeddings")
# Airflow's setting may say just `system`, so the zone is read from an arbitrary time that Airflow makes.
AIRFLOWS_ZONE: Any = timezone.datetime(2000, 1, 1).tzinfo


def _task_for(step: Step) -> BaseOperator:
    # With `airflow.python`, the steps run in another environment, and Airflow's own may lack the Spark provider.
    # So `spark_step` is imported only where it is used.
    uses_spark_submit = step.engine == "spark" and not airflow_settings.python
    operator = import_module("gme_pipeline.dags.spark_step").SparkStep if uses_spark_submit else PythonStep
    return operator(
        task_id=step.name,
        doc_md=step.summary,
        outlets=[AD_EMBEDDINGS] if step.name == "publish" else [],
        queue=airflow_settings.gpu_queue if step.engine == "gpu" else conf.get("operators", "default_queue"),
    )


with DAG(
    "gme_nightly",
    description="ID embeddings for new ads",
    doc_md=files("gme_pipeline.dags").joinpath("runbook.md").read_text(),
    # Midnight in Airflow's own zone is what a bare date means to its CLI, so a backfill covers just the days
    # named. The sensor waits for the end of the day in the zone that `gme.yml` names.
    schedule=CronDataIntervalTimetable("0 0 * * *", AIRFLOWS_ZONE),
    catchup=False,
    max_active_runs=2,  # one may be waiting for its log
    tags=["gme"],
    params={
        "retrain": Param(False, type="boolean", description="Train a model even if none is due."),
        "reload": Param(False, type="boolean", description="Read the night's files anew."),
        "accept_unusual": Param(False, type="boolean", description="Pass the gates that compare with history."),
    },
    default_args={
        "owner": "gme",
        "retries": airflow_settings.retries,
        "retry_delay": timedelta(minutes=airflow_settings.retry_minutes),
        "execution_timeout": timedelta(hours=airflow_settings.timeout_hours),
        "on_failure_callback": notify_failure,
    },
) as dag:
    wait = LogSensor(task_id="wait_for_log", mode="reschedule", poke_interval=airflow_settings.poll_minutes * 60)
    chain(wait, *map(_task_for, STEPS), PruneStep(task_id="prune", doc_md="Delete what is no longer needed."))
