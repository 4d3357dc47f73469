"""The DAG, without a scheduler."""

import json
import os
import re
import shlex
import sqlite3
import sys
from datetime import UTC, datetime, timedelta
from types import SimpleNamespace

import pytest
from airflow_home import AirflowHome
from project import FIRST, ROOT, SECOND, THIRD, Project

from gme_pipeline.jobs.runtime.step_list import STEPS

DESCRIBE = """
import json, sys
from gme_pipeline.dags.gme_nightly import dag
tasks = [
    [t.task_id, [c.__name__ for c in type(t).mro()], t.queue, t.retries, t.execution_timeout.seconds,
     [asset.name for asset in t.outlets], sorted(t.upstream_task_ids)]
    for t in dag.tasks
]
print(json.dumps([tasks, dag.doc_md, list(sys.modules)]))
"""
SERIALIZE = """
from airflow.serialization.serialized_objects import DagSerialization
from gme_pipeline.dags.gme_nightly import dag
print(DagSerialization.from_dict(DagSerialization.to_dict(dag)).timetable.serialize()["timezone"])
"""
JAVA_STACK = """An error occurred while calling o1.parquet.
: org.apache.spark.SparkException: Job aborted.
\tat org.apache.spark.scheduler.DAGScheduler.abortStage(DAGScheduler.scala:2935)
Caused by: java.io.IOException: No space left on device
\tat java.base/java.io.FileOutputStream.write(FileOutputStream.java:349)
\t... 44 more
"""


def test_the_dag_follows_the_steps_and_parses_without_the_heavy_libraries(tmp_path):
    project = Project(tmp_path, airflow={"gpu_queue": "big", "retries": 4, "timeout_hours": 2})
    tasks, runbook, modules = json.loads(AirflowHome(project).run(sys.executable, "-c", DESCRIBE).splitlines()[-1])
    assert not {"pyspark", "torch", "great_expectations"} & {*modules}
    assert "airflow backfill create" in runbook
    *tasks, prune = tasks
    assert (prune[0], prune[-1]) == ("prune", ["report"])
    for before, step, (name, classes, *rest) in zip(tasks[:-1], STEPS, tasks[1:], strict=True):
        assert (name, "SparkSubmitOperator" in classes) == (step.name, step.engine == "spark")
        outlets = ["gme_ad_embeddings"] if name == "publish" else []
        assert rest == ["big" if name == "train" else "default", 4, 7200, outlets, [before[0]]]


@pytest.fixture
def operators(tmp_path_factory, tmp_path, monkeypatch):
    monkeypatch.setenv("AIRFLOW_HOME", str(tmp_path_factory.mktemp("airflow")))
    monkeypatch.setenv("GME_CONFIG", str(tmp_path / "gme.yml"))
    from gme_pipeline.dags import operators

    return operators


def test_the_task_prune_deletes_nights_only_if_asked(operators, tmp_path):
    task = operators.PruneStep(task_id="prune")
    project = Project(tmp_path)
    assert task.arguments({}) == ["prune", "--replaced-only"]
    project.change(airflow={"keep_days": 9})
    assert task.arguments({}) == ["prune", "--keep-days", "9"]


def context_of(ds=None, run_after=None, **more):
    logical_date = ds and datetime.fromisoformat(ds).replace(tzinfo=UTC)
    return {"dag_run": SimpleNamespace(logical_date=logical_date, run_after=run_after, run_type="manual"), **more}


@pytest.mark.parametrize(
    ("zone", "ds"), [("UTC", "2024-03-04"), ("Asia/Tokyo", "2024-03-05"), ("Pacific/Honolulu", "2024-03-04")]
)
def test_a_run_without_a_date_takes_the_last_complete_day(operators, tmp_path, zone, ds):
    Project(tmp_path, timezone=zone)
    assert operators.night_of(context_of(run_after=datetime(2024, 3, 5, 20, tzinfo=UTC))) == ds
    assert operators.night_of(context_of(FIRST)) == FIRST


def test_the_trigger_forms_present_time_takes_the_last_complete_day(operators, tmp_path):
    sensor, now = operators.LogSensor(task_id="wait"), datetime.now(UTC)
    yesterday = str(now.date() - timedelta(1))
    Project(tmp_path).write(f"logs/{yesterday}.csv", "x")
    context = context_of(now.isoformat(), run_after=now)
    assert operators.night_of(context) == yesterday and sensor.poke(context)
    assert operators.night_of(context_of(f"{FIRST}T15:30", run_after=now)) == FIRST
    with pytest.raises(operators.AirflowFailException, match="in the future"):
        sensor.poke(context_of("2099-01-01T15:30", run_after=now))


def test_the_dag_serializes_in_the_systems_zone(tmp_path):
    home = AirflowHome(Project(tmp_path), AIRFLOW__CORE__DEFAULT_TIMEZONE="system", TZ="Asia/Tokyo")
    assert home.run(sys.executable, "-c", SERIALIZE).split()[-1] == "Asia/Tokyo"


def test_the_sensor_waits_for_the_days_end_and_its_log_up_to_the_deadline(operators, tmp_path):
    project, sensor = Project(tmp_path, airflow={"wait_hours": 48}), operators.LogSensor(task_id="wait")
    today, yesterday, long_ago = (str(datetime.now(UTC).date() - timedelta(days)) for days in (0, 1, 4))

    def is_ready(ds):
        return sensor.poke(context_of(ds))

    assert (is_ready(yesterday), is_ready(long_ago)) == (False, True)
    files = [project.write(f"logs/{ds}.csv", "x") for ds in (today, yesterday)]
    assert (is_ready(yesterday), is_ready(today)) == (True, False)
    project.change(impressions={"path": "logs/*.csv"})
    assert is_ready(yesterday)
    for file in files:
        os.utime(file, (0, project.settings.end_of_day(yesterday).timestamp() - 60))
    assert not is_ready(yesterday)
    with pytest.raises(operators.AirflowFailException, match="in the future"):
        is_ready("2099-01-01")


def test_the_sensor_logs_what_it_waits_for_and_names_it_at_the_deadline(operators, tmp_path, webhook, monkeypatch):
    yesterday = str(datetime.now(UTC).date() - timedelta(1))
    project = Project(tmp_path, airflow={"wait_hours": 48}, notify={"webhook": webhook.url})
    sensor, logged = operators.LogSensor(task_id="wait"), []
    monkeypatch.setattr(type(sensor), "log", SimpleNamespace(info=lambda text, *values: logged.append(text % values)))
    project.write(f"logs/{FIRST}.csv", "x")
    assert sensor.poke(context_of(FIRST)) and not sensor.poke(context_of(yesterday)) and not webhook.received
    assert logged == [f"Waiting: impressions.path has no file for {yesterday}."]
    assert sensor.poke(context_of(SECOND))
    [alert] = webhook.received
    assert alert["event"] == "source_quiet" and f"impressions.path has no file for {SECOND}" in alert["message"]

    def fail(*_):
        raise OSError("no route")

    monkeypatch.setattr(operators, "awaited_sources", fail)
    assert sensor.poke(context_of(FIRST)) and "cannot be listed: no route" in webhook.received[-1]["message"]
    with pytest.raises(OSError, match="no route"):
        sensor.poke(context_of(yesterday))


def test_passing_faults_are_retried_and_refusals_are_not_and_each_notifies_once(operators, tmp_path):
    project = Project(tmp_path, notify={"function": "dag_pager:send"})
    project.write("dag_pager.py", "def send(record): print(record['message'], file=open(__file__ + '.out', 'a'))")
    params = dict.fromkeys(operators.FLAGS, False)

    def fail():
        context = context_of(FIRST, params=params, ti=SimpleNamespace(task_id="publish"))
        with pytest.raises(Exception, match="Exit code") as raised:
            operators.PythonStep(task_id="publish").execute(context)
        operators.notify_failure(context | {"exception": raised.value})
        return isinstance(raised.value, operators.AirflowFailException)

    assert fail()
    project.write("warehouse/_staging/feature-store/journal.json/in the way", "")
    assert not fail()
    refusal, fault = (tmp_path / "dag_pager.py.out").read_text().splitlines()
    assert "Run `gme ingest" in refusal and "Exit code 1" in fault


def alert_of(operators, task, webhook):
    """The task's error, and what its callback sends."""
    context = context_of(FIRST, params=dict.fromkeys(operators.FLAGS, False), ti=task)
    with pytest.raises(Exception, match="Exit code") as raised:
        task.execute(context)
    operators.notify_failure(context | {"exception": raised.value})
    return raised.value, webhook.received.pop()["message"]


def test_the_alert_of_a_jvm_fault_names_its_cause(operators, tmp_path, webhook):
    project = Project(tmp_path, notify={"webhook": webhook.url}, airflow={"python": str(tmp_path / "python")})
    failing = (
        f"#!{sys.executable}\nimport atexit\nfrom gme_pipeline.jobs.cli import app\n"
        f"def fail(**_): raise OSError({JAVA_STACK!r})\n"
        "atexit.register(print, 'INFO ShutdownHookManager: Deleting directory')\napp.app = fail\napp.main()"
    )
    project.write("python", failing).chmod(0o755)
    _, message = alert_of(operators, operators.PythonStep(task_id="split"), webhook)
    assert message == "Exit code 1. OSError: Caused by: java.io.IOException: No space left on device"
    assert operators.cause_in(JAVA_STACK) == "Caused by: java.io.IOException: No space left on device"


@pytest.mark.parametrize("script", ["raise ImportError('no torch')", "raise SystemExit(65)"])
def test_a_refresh_that_fails_before_it_can_notify_is_notified_by_the_dag(operators, tmp_path, webhook, script):
    project = Project(tmp_path, notify={"webhook": webhook.url}, airflow={"python": str(tmp_path / "python")})
    project.write("python", f"#!{sys.executable}\n{script}").chmod(0o755)
    _, message = alert_of(operators, operators.RefreshStep(task_id="refresh"), webhook)
    assert message.startswith("Exit code")


def test_a_prune_that_is_refused_is_notified_by_the_dag(operators, tmp_path, webhook):
    project = Project(tmp_path, notify={"webhook": webhook.url}, airflow={"python": str(tmp_path / "python")})
    project.write("python", f"#!{sys.executable}\nraise SystemExit(65)").chmod(0o755)
    _, message = alert_of(operators, operators.PruneStep(task_id="prune"), webhook)
    assert message.startswith("Exit code 65")


def test_a_refresh_that_has_notified_its_fault_is_not_notified_again(operators, tmp_path, webhook):
    project = Project(tmp_path, notify={"webhook": webhook.url})
    project.write("warehouse/_staging/refresh/journal.json/in the way", "")
    error, message = alert_of(operators, operators.RefreshStep(task_id="refresh"), webhook)
    assert str(error).startswith("Exit code 1.") and "Exit code" not in message and not webhook.received


@pytest.mark.long
def test_spark_submit_hands_on_the_exit_code_and_the_cause_but_no_secret(operators, tmp_path, webhook, monkeypatch):
    from airflow.sdk._shared.secrets_masker import redact

    from gme_pipeline.dags.spark_step import SparkStep

    for name in ("PATH", "PYSPARK_PYTHON", "AIRFLOW_CONN_GME_SPARK", "GME_CAUSE_FILE", *operators.ENVIRONMENT):
        monkeypatch.setenv(name, os.environ.get(name, sys.executable))  # the task sets them for its whole process
    monkeypatch.setenv("PW", "correct-horse")
    project = Project(tmp_path / "a folder $(x)", notify={"webhook": webhook.url}, spark={"conf": {"spark.x": "${PW}"}})
    monkeypatch.setenv("GME_CONFIG", str(project.config))
    error, message = alert_of(operators, SparkStep(task_id="split"), webhook)
    assert isinstance(error, operators.StepRefused) and "Run `gme ingest" in message and message in str(error)
    assert redact("--conf spark.x=correct-horse") == "--conf spark.x=***"

    project.write(f"logs/{FIRST}.csv", f"ad,ts,click\na,{FIRST},0\n")
    project.change(spark={"conf": {"spark.io.compression.codec": "${PW}"}})
    error, message = alert_of(operators, SparkStep(task_id="ingest"), webhook)
    assert not isinstance(error, operators.AirflowFailException) and not webhook.received
    assert "codec" in message.lower() and "***" in message and "horse" not in f"{message}{error}"


@pytest.mark.long
def test_the_runbooks_backfill_drops_the_flags_of_an_earlier_one(tmp_path):
    runbook = (ROOT / "dags/runbook.md").read_text().replace("\\\n", "")
    plain = shlex.split(re.findall(r"^airflow (backfill create.*)", runbook, re.MULTILINE)[0])
    home = AirflowHome(Project(tmp_path))
    home.cli("db", "migrate")
    home.cli("dags", "reserialize")
    database = sqlite3.connect(home.folder / "airflow.db")
    for command, conf in (([*plain, "--dag-run-conf", '{"retrain": true}'], {"retrain": True}), (plain, {})):
        home.cli(*command)
        assert [json.loads(each) for (each,) in database.execute("SELECT conf FROM dag_run").fetchall()] == [conf] * 3
        database.executescript("UPDATE dag_run SET state = 'success'; UPDATE backfill SET completed_at = created_at")


@pytest.mark.long
def test_a_backfill_names_just_its_nights_in_a_far_zone_of_airflows(tmp_path):
    zone = "Pacific/Auckland"
    home = AirflowHome(Project(tmp_path, timezone=zone), AIRFLOW__CORE__DEFAULT_TIMEZONE=zone)
    home.cli("db", "migrate")
    home.cli("dags", "reserialize")
    home.cli("backfill", "create", "--dag-id", "gme_nightly", "--from-date", FIRST, "--to-date", THIRD)
    dates = [
        date for (date,) in sqlite3.connect(home.folder / "airflow.db").execute("SELECT logical_date FROM dag_run")
    ]
    nights = (
        "import sys, types, datetime; from gme_pipeline.dags.operators import night_of\n"
        "for date in sys.argv[1:]: print(night_of({'dag_run': types.SimpleNamespace("
        "logical_date=datetime.datetime.fromisoformat(date + 'Z'))}))"
    )
    assert sorted(home.run(sys.executable, "-c", nights, *dates).splitlines()[-len(dates) :]) == [FIRST, SECOND, THIRD]
