"""`gme_refresh` under a real scheduler, into a real Redis."""

import sqlite3
import sys
from pathlib import Path

import pandas as pd
import pytest
from airflow_home import BIN, AirflowHome
from processes import Servers, free_port, wait_for_port, wait_until
from project import THIRD, UNRUN, Project

pytestmark = pytest.mark.slow
IMPORT = "from gme_pipeline.dags.gme_refresh import dag  # airflow"


def test_there_is_no_dag_without_the_setting(tmp_path):
    assert AirflowHome(Project(tmp_path)).run(sys.executable, "-c", f"{IMPORT}\nprint(dag)").endswith("None\n")


def test_a_dropped_file_shows_in_current_and_in_redis_after_one_scheduled_run(copy, tmp_path):
    from feast import FeatureStore

    log = pd.read_csv(Path(copy.given["impressions"]["path"].format(ds=UNRUN)))
    with Servers(tmp_path) as servers:
        redis, api = free_port(), free_port()
        servers.start("redis", "redis-server", "--bind", "127.0.0.1", "--port", redis)
        wait_for_port(redis)
        copy.change(feast={"redis": f"127.0.0.1:{redis}"}, refresh={"every_minutes": 1}).run(THIRD, "publish")
        before = copy.current()
        copy.change(impressions={"path": "logs/{ds}.csv"}).write(f"logs/{UNRUN}.csv", log.to_csv(index=False))
        home = AirflowHome(
            copy,
            AIRFLOW__CORE__DAGS_ARE_PAUSED_AT_CREATION="false",
            AIRFLOW__CORE__PARALLELISM="1",
            AIRFLOW__CORE__EXECUTION_API_SERVER_URL=f"http://127.0.0.1:{api}/execution/",
            AIRFLOW__API_AUTH__JWT_SECRET="s" * 64,
        )
        copy.write("airflow/dags/gme.py", IMPORT)
        home.cli("db", "migrate")
        home.cli("dags", "reserialize")
        servers.start("api", BIN / "airflow", "api-server", "--host", "127.0.0.1", "--port", api, env=home.env)
        wait_for_port(api)
        servers.start("scheduler", BIN / "airflow", "scheduler", "--skip-serve-logs", env=home.env)
        query = sqlite3.connect(home.folder / "airflow.db", timeout=60).execute
        ended = "SELECT run_type, state FROM dag_run WHERE state IN ('success', 'failed')"
        assert wait_until(lambda: query(ended).fetchall(), "a run")[0] == ("scheduled", "success")
        assert query("SELECT name FROM asset JOIN asset_event ON asset_id = asset.id").fetchall()[0] == ("gme_current",)

        after, feast = copy.current(), FeatureStore(repo_path=str(copy.warehouse / "feature_store/feast"))
        more = after.impressions.sub(before.impressions, fill_value=0)
        assert more[more > 0].to_dict() == log.ad_id.value_counts().to_dict() and len(after) > len(before)
        features = ["current:impressions", "current:click_rate", "current:embedding"]
        online = feast.get_online_features(features, [{"ad_id": ad} for ad in after.index]).to_df()
        assert [*online.impressions] == [*after.impressions]
        assert [*online.click_rate] == pytest.approx([*after.click_rate], rel=0.05)  # a further run may have ended
