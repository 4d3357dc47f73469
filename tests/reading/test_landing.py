"""What the sensor waits for."""

import os
from datetime import datetime

import pytest
from project import FIRST, SECOND, THIRD, Project

from gme_pipeline.jobs.sources.landing import awaited_sources


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path, impressions={"path": "logs/dt={ds}"})


def awaited_after(project, *names, at=f"{THIRD}T00:05Z", ds=SECOND):
    """Write these files at that time, and return why the night still waits."""
    for name in names:
        path = project.write(name, "" if name.endswith("_SUCCESS") else "x")
        os.utime(path, (0, datetime.fromisoformat(at).timestamp()))
    return " ".join(awaited_sources(project.settings, ds))


def parts(ds, count):
    return [f"logs/dt={ds}/{number}.csv" for number in range(count)]


@pytest.mark.parametrize("rest", [parts(SECOND, 3), parts(THIRD, 1), [f"logs/dt={SECOND}/_SUCCESS"]])
def test_one_file_is_not_the_day(project, rest):
    assert awaited_after(project) == "impressions.path matches no file."
    assert f"no file for {SECOND}" in awaited_after(project, *parts("2024-03-03", 3), *parts(FIRST, 4))
    assert "has 1 of the usual 3" in awaited_after(project, *parts(SECOND, 1))
    assert not awaited_after(project, *rest)


@pytest.mark.parametrize("path", ["logs/dt={ds}", "logs/dt={ds}/*.csv"])
def test_a_writer_that_marks_its_days_is_taken_at_its_word(project, path):
    project.change(impressions={"path": path})
    files = *parts(FIRST, 1), f"logs/dt={FIRST}/_SUCCESS", *parts(SECOND, 2), *parts(THIRD, 1)
    assert f"no _SUCCESS for {SECOND}" in awaited_after(project, *files, at=f"{SECOND}T23:59Z")
    assert not awaited_after(project, f"logs/dt={SECOND}/_SUCCESS")


def test_markers_of_hours_are_counted(project):
    def hours(ds, count):
        return [f"logs/dt={ds}/hour={hour}/{name}" for hour in range(count) for name in ("a.csv", "_SUCCESS")]

    assert "has 23 _SUCCESS markers" in awaited_after(project, *hours(FIRST, 24), *hours(SECOND, 23))
    assert not awaited_after(project, *hours(THIRD, 1))


def test_a_utc_folder_is_not_the_whole_day_in_los_angeles(project):
    project.change(timezone="America/Los_Angeles")
    files = *parts(SECOND, 1), f"logs/dt={SECOND}/_SUCCESS", *parts(THIRD, 1)
    assert f"before the day ended at {THIRD} 08:00 UTC" in awaited_after(project, *files)
    assert not awaited_after(project, *parts(THIRD, 2), at=f"{THIRD}T08:05Z")


def test_the_clicks_are_waited_for(project):
    clicks = {"path": "clicks/*.csv", "event_id": "id", "time": "ts"}
    project.change(impressions={"label": None, "event_id": "id"}, clicks=clicks)
    awaited_after(project, *parts(SECOND, 1))
    assert awaited_after(project, "clicks/a.csv", at=f"{SECOND}T12:00Z").startswith("clicks.path was last written")
    assert not awaited_after(project, "clicks/b.csv")


@pytest.mark.parametrize(("name", "more"), [("ads", {}), ("users", {"id": "user"})])
def test_only_snapshots_that_come_daily_are_waited_for(project, name, more):
    project.change(**{name: {"path": "all/{ds}", **more}})
    assert awaited_after(project, *parts(SECOND, 1)) == f"{name}.path matches no file."
    assert not awaited_after(project, "all/2024-02-24/a.csv", "all/2024-03-02/a.csv")
    daily = "all/2024-03-03/a.csv", f"all/{FIRST}/a.csv", f"all/{FIRST}/_SUCCESS"
    assert awaited_after(project, *daily) == f"{name}.path gets a snapshot daily, but its newest is of {FIRST}."
    assert "no _SUCCESS" in awaited_after(project, f"all/{SECOND}/a.csv")
    assert not awaited_after(project, f"all/{SECOND}/_SUCCESS", at=f"{SECOND}T01:00Z")
