"""The topology of docker-compose.yml as native processes: PostgreSQL, Redis, Airflow with Celery, a default
worker, a worker on the gpu queue, and a Spark master and worker. The log and the warehouse are in a bucket."""

import json
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import psycopg2
import pytest
from airflow_home import BIN, AirflowHome
from processes import Servers, free_port, wait_for_port, wait_until
from project import DAYS, FIRST, SECOND, THIRD, Project
from standalone import start_spark

from gme_pipeline.jobs.api import read_vectors

pytestmark = pytest.mark.slow
PAGER = "import json\ndef send(record): print(json.dumps(record), file=open(__file__ + '.out', 'a'))"
CONSUMER = """
from airflow.providers.standard.operators.empty import EmptyOperator
from airflow.sdk import DAG, Asset

with DAG("consumer", schedule=[Asset("gme_ad_embeddings")]):
    EmptyOperator(task_id="read")
"""


def start_postgres(servers, folder):
    programs, port = max(Path("/usr/lib/postgresql").glob("*/bin")), free_port()
    user = {"user": "postgres"} if os.geteuid() == 0 else {}  # it refuses to run as root
    shutil.chown(folder, user.get("user", os.geteuid()))
    subprocess.run(
        [programs / "initdb", "-D", folder, "-U", "airflow", "-A", "trust", "-E", "UTF8"],
        cwd=folder,
        check=True,
        **user,
    )
    servers.start(
        "postgres", programs / "postgres", "-D", folder, "-h", "127.0.0.1", "-p", port, "-k", "", cwd=folder, **user
    )
    ready = [programs / "pg_isready", "-q", "-h", "127.0.0.1", "-p", str(port)]
    wait_until(lambda: subprocess.run(ready, check=False).returncode == 0, "PostgreSQL")
    return f"://airflow@127.0.0.1:{port}/postgres"


@pytest.fixture
def deployed(s3, synthetic, tmp_path):
    with tempfile.TemporaryDirectory() as data, Servers(tmp_path) as servers:
        database, redis, api = start_postgres(servers, data), free_port(), free_port()
        servers.start("redis", "redis-server", "--bind", "127.0.0.1", "--port", redis)
        conf = {"spark.driver.host": "127.0.0.1"}
        sources = Path(synthetic["ads"]["path"]).parent
        project = Project(
            tmp_path,
            json.loads(json.dumps(synthetic).replace(str(sources), s3.folder(like=sources))),
            warehouse=s3.folder(),
            timezone="America/New_York",
            spark={"master": start_spark(servers), "conf": conf},
            airflow={"wait_hours": 0, "poll_minutes": 1, "retry_minutes": 0},
            notify={"function": "pager:send"},
        )
        project.write("pager.py", PAGER)
        project.write("airflow/dags/consumer.py", CONSUMER)
        home = AirflowHome(
            project,
            AIRFLOW__CORE__EXECUTOR="CeleryExecutor",
            # West of the pipeline's, so that the scheduled run's day has ended there at whatever hour this runs.
            AIRFLOW__CORE__DEFAULT_TIMEZONE="America/Los_Angeles",
            AIRFLOW__CORE__DAGS_ARE_PAUSED_AT_CREATION="false",
            AIRFLOW__CORE__EXECUTION_API_SERVER_URL=f"http://127.0.0.1:{api}/execution/",
            AIRFLOW__API_AUTH__JWT_SECRET="s" * 64,
            AIRFLOW__DATABASE__SQL_ALCHEMY_CONN=f"postgresql+psycopg2{database}",
            AIRFLOW__CELERY__RESULT_BACKEND=f"db+postgresql+psycopg2{database}",
            AIRFLOW__CELERY__BROKER_URL=f"redis://127.0.0.1:{redis}/0",
            SPARK_LOCAL_IP="127.0.0.1",
        )
        home.cli("db", "migrate")
        home.cli("dags", "reserialize")
        airflow = BIN / "airflow"
        servers.start("api-server", airflow, "api-server", "--host", "127.0.0.1", "--port", api, env=home.env)
        for queue, slots in (("default", 2), ("gpu", 1)):
            flags = ["-q", queue, "-H", queue, "-c", slots, "--pid", tmp_path / f"{queue}.pid", "--skip-serve-logs"]
            (own := tmp_path / f"{queue}-logs").mkdir()
            apart = {"AIRFLOW__LOGGING__BASE_LOG_FOLDER": str(own), "TMPDIR": tempfile.mkdtemp(dir=data)}
            servers.start(queue, airflow, "celery", "worker", *flags, env=home.env | apart, cwd=own)
        wait_for_port(api)
        servers.start("scheduler", airflow, "scheduler", "--skip-serve-logs", env=home.env)

        def query(sql):
            with psycopg2.connect(f"postgresql{database}") as connection, connection.cursor() as cursor:
                cursor.execute(sql)
                return cursor.fetchall()

        yield project, home, query


@pytest.mark.parametrize("nights", [[FIRST], pytest.param([FIRST, SECOND, THIRD], marks=pytest.mark.long)], ids=len)
def test_a_backfill_beside_the_nightly_run(s3, deployed, tmp_path, nights):
    project, home, query = deployed
    home.cli("backfill", "create", "--dag-id", "gme_nightly", "--from-date", FIRST, "--to-date", nights[-1])
    runs = "SELECT run_type, state FROM dag_run WHERE dag_id = 'gme_nightly' ORDER BY logical_date"
    wait_until(lambda: sum(state in ("success", "failed") for _, state in query(runs)) > len(nights), "the runs", 1800)

    # The scheduled run is for yesterday, which has no log: it fails once, without a retry, and says so.
    assert query(runs) == [("backfill", "success")] * len(nights) + [("scheduled", "failed")]
    assert query("SELECT task_id, try_number FROM task_instance WHERE state = 'failed'") == [("ingest", 1)]
    pages = [*map(json.loads, (tmp_path / "pager.py.out").read_text().splitlines())]
    assert sorted(page["event"] for page in pages) == ["failed", "source_quiet"]
    page = pages[-1]
    assert page["event"] == "failed" and "has no impressions" in page["message"]

    assert not project.warehouse.exists()
    rows = s3.download(project.given["warehouse"], project).published()
    assert sorted({row["ds"] for row in rows}) == nights
    for ds in nights:
        [version] = {row["model_version"] for row in project.published(ds)}
        trained = {ad for ad, status in project.rows("ad_split", version[:10], "ad_id", "status") if status == "old"}
        ads = {ad for (ad,) in project.rows("ad_split", ds, "ad_id")}
        assert version[:10] <= ds and [row["ad_id"] for row in project.published(ds)] == sorted(ads - trained)
    events = [
        event
        for day in os.listdir(project.warehouse / "impressions")
        for event in project.rows("impressions", day[3:], "event_id")
    ]
    assert len(events) == len({*events}) == (DAYS.index(nights[-1]) + 1) * 4000
    assert read_vectors(project.given["warehouse"])["ds"][0].as_py() == nights[-1]

    def tasks_on(queue):
        return [folder.name.removeprefix("task_id=") for folder in tmp_path.glob(f"{queue}-logs/*/*/task_id=*")]

    assert tasks_on("gpu") == ["train"] * len(nights) and "train" not in tasks_on("default")
    assert len(os.listdir(tmp_path / "spark-work")) >= 4 * len(nights)  # an application for each Spark step
    wait_until(lambda: query("SELECT 1 FROM dag_run WHERE dag_id = 'consumer'"), "a run on the asset", 60)
