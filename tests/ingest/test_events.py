"""Copies, conflicts, lateness and the cut between days."""

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from project import csv_of

from gme_pipeline.jobs.errors import PipelineError

MONDAY, TUESDAY, WEDNESDAY = "2024-03-04", "2024-03-05", "2024-03-06"
WITH_ID = "ad,ts,click,id"


def counts(manifest):
    return {name: count for name, count in manifest.counts.items() if count}


def test_every_row_is_accounted_for(project):
    project.change(impressions={"event_id": "id"})
    copies = [f"a,{MONDAY} 10:00,1,e1"] * 4
    two_ads = [f"b,{MONDAY} 10:00,0,e2", f"c,{MONDAY} 11:00,0,e2", f"c,{MONDAY} 11:01,1,e2"]
    faulty = [f",{MONDAY},0,e3", "a,yesterday,0,e4", f"a,{MONDAY},maybe,e5", f"a,{MONDAY},0,e6,extra"]
    project.write(f"logs/{MONDAY}.csv", csv_of(*copies, *two_ads, *faulty, f"d,{MONDAY},0,", header=WITH_ID))
    project.run(MONDAY, "ingest", "split")

    assert counts(project.manifest(MONDAY, "ingest")) == {
        "read": 12,
        "kept": 4,
        "duplicate": 3,
        "outdated": 1,
        "quarantined": 4,
    }
    assert project.rows("ad_split", MONDAY, "ad_id", "impressions", "clicks") == [
        ("a", 1, 1),
        ("b", 1, 0),
        ("c", 1, 1),
        ("d", 1, 0),
    ]
    refused = project.rows("quarantine", MONDAY)
    assert {row["source_file"] for row in refused} == {str(project.folder / f"logs/{MONDAY}.csv")}
    for cause in ("has no ID", "'yesterday'", "'maybe'", "more or fewer fields"):
        assert sum(cause in row["reason"] for row in refused) == 1, cause
    assert any(row["raw"] == faulty[-1] for row in refused)


def test_late_events_count_from_their_arrival_and_reruns_do_not_see_them(project):
    project.change(impressions={"event_id": "id", "lateness_days": 2})
    monday = [f"a,{MONDAY} 0{hour}:00,0,m{hour}" for hour in range(4)]
    project.write(f"logs/{MONDAY}.csv", csv_of(*monday[:3], header=WITH_ID))
    project.run(MONDAY, "ingest")
    wednesday = [monday[3], monday[0], "a,2024-03-03,0,old", f"b,{WEDNESDAY},0,w"]
    project.write(f"logs/{WEDNESDAY}.csv", csv_of(*wednesday, header=WITH_ID))
    project.run(WEDNESDAY, "ingest", "split")
    ingest = project.manifest(WEDNESDAY, "ingest")

    assert counts(ingest) == {"read": 4, "kept": 2, "duplicate": 1, "late": 1}
    assert [each.path[-14:] for each in ingest.inputs] == [f"{WEDNESDAY}.csv"]  # Monday's is not read again
    assert "1 came too late" in ingest.warnings[0]
    assert project.rows("impressions", MONDAY, "arrived_ds") == [(MONDAY,)] * 3 + [(WEDNESDAY,)]
    assert ("a", "old") in project.rows("ad_split", WEDNESDAY, "ad_id", "status")
    project.run(MONDAY, "ingest", "split")
    assert project.rows("ad_split", MONDAY, "ad_id", "impressions", "status") == [("a", 3, "new")]


def test_each_event_belongs_to_one_day_when_the_clocks_change(project):
    project.change(timezone="Europe/Berlin", impressions={"path": "log.csv"})
    times = {
        "before": "2024-10-26T21:59:59Z",
        "midnight": "2024-10-27 00:00:00",
        "noon": "2024-10-27 12:00:00",
        "hour 25": "2024-10-27T22:59:59Z",
        "next midnight": "2024-10-27T23:00:00Z",
    }
    project.write("log.csv", csv_of(*(f"{ad},{time},0" for ad, time in times.items())))
    assert project.run("2024-10-27", "ingest").counts["future"] == 1
    assert project.run("2024-10-28", "ingest").counts["kept"] == 1
    days = [project.rows("impressions", f"2024-10-{day}", "ad_id") for day in (26, 27, 28)]
    assert days == [[("before",)], [("hour 25",), ("midnight",), ("noon",)], [("next midnight",)]]

    with pytest.raises(PipelineError, match="cut in Europe/Berlin, not UTC"):
        project.change(timezone="UTC").run("2024-10-28", "ingest")


def test_a_growing_file_adds_only_its_new_rows(project):
    project.change(impressions={"path": "log.csv"})
    twins = [f"a,{MONDAY} 10:00,0"] * 2  # without an event ID, equal rows are two impressions
    project.write("log.csv", csv_of(*twins))
    project.run(MONDAY, "ingest")
    project.write("log.csv", csv_of(*twins, f"late,{MONDAY} 11:00,0", f"b,{TUESDAY},1"))
    assert counts(project.run(TUESDAY, "ingest")) == {"read": 4, "kept": 2, "read_before": 2}
    assert project.rows("impressions", MONDAY, "ad_id", "arrived_ds") == [("a", MONDAY)] * 2 + [("late", TUESDAY)]


@pytest.mark.slow
def test_a_corrected_file_replaces_its_rows_and_a_new_feature_rereads_them(project):
    project.write(f"logs/{MONDAY}.csv", csv_of(f"wrong,{MONDAY},0,x", header="ad,ts,click,slot"))
    project.run(MONDAY, "ingest")
    project.write(f"logs/{MONDAY}.csv", csv_of(f"right,{MONDAY},1,top", header="ad,ts,click,slot"))
    project.run(MONDAY, "ingest")
    assert project.rows("impressions", MONDAY, "ad_id", "label") == [("right", 1)]
    project.change(impressions={"features": {"slot": "category"}}).run(MONDAY, "ingest")
    assert project.rows("impressions", MONDAY, "ad_id", "slot") == [("right", "top")]

    (project.folder / f"logs/{MONDAY}.csv").unlink()
    with pytest.raises(PipelineError, match="'slot' has a new type"):
        project.change(impressions={"features": {"slot": "number"}}).run(MONDAY, "ingest")


def test_a_column_may_change_its_type_between_files(project):
    project.change(impressions={"path": "logs"}, ads={"attributes": {"brand": "category"}})
    for ds, ads, brands in ((MONDAY, [7, 8, 9], [5, 5, 5]), (TUESDAY, ["7", "8", "9"], ["5", "6", None])):
        rows = {"ad": ads, "ts": [ds] * 3, "click": [0] * 3, "brand": brands}
        pq.write_table(pa.table(rows), project.write(f"logs/{ds}.parquet", b""))
    project.run(TUESDAY, "ingest")
    project.run(MONDAY, "ingest")
    # With no catalog, each ad has the latest attributes that the night can see.
    assert project.rows("ads", TUESDAY, "ad_id", "brand") == [("7", "5"), ("8", "6"), ("9", "5")]
    assert project.rows("ads", MONDAY, "ad_id", "brand") == [("7", "5"), ("8", "5"), ("9", "5")]


def test_a_day_without_a_log_fails_unless_allowed(project):
    project.write(f"logs/{MONDAY}.csv", csv_of(f"a,{MONDAY},0"))
    project.write(f"logs/{TUESDAY}.csv", csv_of())
    with pytest.raises(PipelineError, match=f"no impressions for {TUESDAY}.*allow_empty_days"):
        project.run(TUESDAY, "ingest")
    assert project.change(impressions={"allow_empty_days": True}).run(TUESDAY, "ingest").counts["kept"] == 1


def test_a_night_in_the_future_is_refused_and_leaves_no_trace(project):
    with pytest.raises(PipelineError, match="in the future"):
        project.run("2099-01-01", "ingest")
    assert not project.warehouse.exists()
