"""Newer versions of rows, and days that are spread over folders, through the real `ingest`."""

import pandas as pd
import pytest
from deltalake import DeltaTable, write_deltalake
from project import Project, csv_of

from gme_pipeline.jobs.errors import GateFailed

MONDAY, TUESDAY = "2024-03-04", "2024-03-05"
pytestmark = pytest.mark.slow


def totals(project, day):
    counts = project.rows("daily_counts", day, "_impressions", "_clicks")
    return tuple(map(sum, zip(*counts, strict=True)))


def test_an_export_of_totals_restates_the_day_before_and_can_be_restored(project):
    project.change(impressions={"count": "n"})
    for day, earlier in ((MONDAY, []), (TUESDAY, [f"a,{MONDAY},7,100", f"b,{MONDAY},1,50"])):
        rows = *earlier, f"a,{day},5,100", f"b,{day},1,50"
        project.write(f"logs/{day}.csv", csv_of(*rows, header="ad,ts,click,n"))
        counts = project.run(day, "ingest").counts
    assert (totals(project, MONDAY), totals(project, TUESDAY), counts["removed"]) == ((150, 8), (150, 6), 1)
    assert project.rows("impressions", MONDAY, "arrived_ds") == [(MONDAY,)] * 2  # so that a rerun of Monday has them
    project.gme("restore", "--date", MONDAY)
    assert totals(project, MONDAY) == (150, 6)


@pytest.mark.long
def test_rows_that_a_delta_table_deletes_or_updates_are_followed(project):
    path = project.change(impressions={"path": "table"}).folder / "table"
    rows = pd.DataFrame({"ad": [*"abcdef"], "ts": MONDAY, "click": 0})
    for _ in range(2):  # two files with the same bytes, whose rows all count
        write_deltalake(path, rows, mode="append")
    project.run(MONDAY, "ingest")
    DeltaTable(path).delete("ad = 'a'")
    DeltaTable(path).update(new_values={"click": 1}, predicate="ad = 'b'")
    project.run(MONDAY, "ingest")
    assert project.rows("impressions", MONDAY, "ad_id", "label") == sorted([(ad, int(ad == "b")) for ad in "bcdef"] * 2)


def test_a_night_west_of_utc_takes_its_evening_from_the_next_utc_folder(project):
    project.change(timezone="America/Los_Angeles")
    for day, rows in pd.Series(pd.date_range(MONDAY, periods=72, freq="h", tz="UTC")).groupby(lambda hour: hour // 24):
        project.write(f"logs/2024-03-0{4 + day}.csv", csv_of(*(f"a,{time.isoformat()},0" for time in rows)))
    project.run(MONDAY, "ingest")
    assert project.rows("impressions", MONDAY, "arrived_ds") == [(MONDAY,)] * 24


@pytest.mark.long
def test_clicks_that_are_corrected_or_filtered_out_lose_their_labels(project):
    log = {"path": "log.csv", "ad_id": "ad", "time": "ts", "event_id": "id"}
    project = Project(project.folder, {"impressions": log, "clicks": {"path": "c.csv", "event_id": "id", "time": "ts"}})
    project.write("log.csv", csv_of(*(f"e{n},a,{MONDAY}" for n in range(60)), header="id,ad,ts"))
    clicks = [f"e{n},{MONDAY} 10:00,{n < 30}" for n in range(40)]
    for rows in (clicks, clicks[:-2]):
        project.write("c.csv", csv_of(*rows, header="id,ts,is_bot"))
        project.run(MONDAY, "ingest")
        assert len(project.rows("labels", MONDAY)) == len(rows)
    project.gme("restore", "--date", MONDAY)
    assert len(project.rows("labels", MONDAY)) == 40
    with pytest.raises(GateFailed, match=f"clicks stored for {MONDAY}"):
        project.change(clicks={"where": "NOT is_bot"}).run(MONDAY, "ingest")
    project.run(MONDAY, "ingest", accept_unusual=True)
    assert project.rows("labels", MONDAY, "event_id") == [(f"e{n}",) for n in range(30, 38)]

    project.write("log.csv", csv_of(*(f"e{n},{ad},{MONDAY}" for n in range(60) for ad in "ab"), header="id,ad,ts"))
    project.write("c.csv", csv_of(*(f"e{n},{MONDAY} 10:00,false" for n in range(30, 45)), header="id,ts,is_bot"))
    with pytest.raises(GateFailed, match="impressions stored"):
        project.run(MONDAY, "ingest")
    assert "several ads" in " ".join(project.run(MONDAY, "ingest", accept_unusual=True).warnings)
