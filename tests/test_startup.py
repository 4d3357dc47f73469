"""How Spark is started for an input, and what a long step says meanwhile."""

import math
import sys
import time

import pytest
from project import FIRST, Project

from gme_pipeline.jobs.runtime import progress, startup
from gme_pipeline.jobs.runtime.spark_conf import JAVA_OPTIONS, launch_conf
from gme_pipeline.schemas.sections import Spark


@pytest.fixture(autouse=True)
def nothing_expected():
    yield
    startup.expect([])


def test_the_input_is_sized_with_its_packed_files_and_stored_days(tmp_path):
    project = Project(tmp_path / "a *", ads={"path": "ads.csv.gz"})
    project.write(f"logs/{FIRST}.csv", "x" * 100)
    project.write("ads.csv.gz", "x" * 10)
    project.write(f"warehouse/impressions/ds={FIRST}/part.parquet", "x" * 1000)
    startup.expect([])
    assert startup.expected_bytes() == math.inf
    startup.expect(startup.sources_of(project.settings))
    assert startup.expected_bytes() == 100 + 5 * 1010
    startup.expect(startup.sources_of(project.change(ads={"path": "s3://bucket/ads.csv"}).settings))
    assert startup.expected_bytes() == math.inf


@pytest.mark.parametrize(
    ("master", "size", "expected"),
    [
        ("local[*]", 1e6, (True, True)),
        ("local", 2e7, (True, False)),
        ("local[*]", 1e8, (False, False)),
        ("yarn", 0, (False, False)),
    ],
)
def test_only_a_small_local_input_goes_without_compilers(master, size, expected):
    conf = launch_conf(Spark(master=master), input_bytes=size)
    assert ("TieredStopAtLevel" in conf[JAVA_OPTIONS], "spark.sql.codegen.wholeStage" in conf) == expected


def test_modules_load_during_the_wait_and_a_broken_one_stays_quiet(monkeypatch):
    monkeypatch.delitem(sys.modules, "colorsys", raising=False)
    startup.expect([], "no_such_module", "colorsys")
    with startup.importing_meanwhile():
        pass
    assert "colorsys" in sys.modules


def test_a_long_step_tells_how_far_spark_is_until_it_ends(project, monkeypatch):
    said, night = [], project.night(FIRST)
    monkeypatch.setattr(progress, "say", said.append)
    monkeypatch.setattr(progress, "FIRST_SECONDS", 0.05)
    monkeypatch.setattr(progress, "LONGEST_SECONDS", 0.05)
    with progress.reporting(night):
        night.spark.range(0, 6, 1, 6).selectExpr("java_method('java.lang.Thread', 'sleep', 500 + 0 * id)").collect()
    assert any(" of 6 tasks" in line for line in said)
    time.sleep(0.5)
    count = len(said)
    time.sleep(0.2)
    assert len(said) == count
