"""Nights side by side on a standalone master, where one application takes every core."""

import pytest
from processes import Servers, wait_until
from project import FIRST, SECOND, Project
from standalone import start_spark


@pytest.mark.long
def test_a_run_with_all_the_cores_gives_way_to_one_with_the_ingest_lock(synthetic, tmp_path):
    with Servers(tmp_path, {"SPARK_LOCAL_IP": "127.0.0.1"}) as servers:
        spark = {"master": start_spark(servers), "conf": {"spark.driver.host": "127.0.0.1"}}
        project = Project(tmp_path, synthetic, spark=spark)

        def start(ds):
            servers.start(ds, *project.command("run", "--date", ds))
            return servers.running[-1]

        def log(ds):
            return (tmp_path / f"{ds}.log").read_text()

        first = start(FIRST)
        wait_until(lambda: f"{FIRST} split" in log(FIRST) or first.poll() is not None, "the first ingest")
        second = start(SECOND)
        wait_until(lambda: None not in (first.poll(), second.poll()), "both runs", 900)
    assert (first.returncode, second.returncode) == (0, 0), log(FIRST) + log(SECOND)
    assert "holds the lock 'ingest'" in log(FIRST)
    assert {row["ds"] for row in project.published()} == {FIRST, SECOND}
