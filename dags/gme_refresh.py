"""The Airflow DAG that refreshes `current`. It exists if `refresh.every_minutes` is set."""

from datetime import timedelta
from importlib.resources import files

from airflow.sdk import DAG, Asset, DeltaTriggerTimetable, Param, conf

from gme_pipeline.dags.operators import RefreshStep, notify_failure
from gme_pipeline.schemas import load_settings

__all__ = ["CURRENT", "dag"]

settings = load_settings()
CURRENT = Asset("gme_current")
dag: DAG | None = None

if minutes := settings.refresh.every_minutes:
    with DAG(
        "gme_refresh",
        description="Fresh vectors between nights",
        doc_md=files("gme_pipeline.dags").joinpath("runbook.md").read_text(),
        schedule=DeltaTriggerTimetable(timedelta(minutes=minutes)),
        catchup=False,
        max_active_runs=1,
        tags=["gme"],
        params={"accept_unusual": Param(False, type="boolean", description="Take in events that a gate refuses.")},
        default_args={
            "owner": "gme",
            "retries": 0,  # the next run is the retry
            "execution_timeout": timedelta(hours=1),
            "on_failure_callback": notify_failure,
        },
    ) as dag:
        RefreshStep(
            task_id="refresh",
            outlets=[CURRENT],
            queue=settings.airflow.refresh_queue or conf.get("operators", "default_queue"),
        )
