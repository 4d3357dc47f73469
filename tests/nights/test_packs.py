"""A night opens the older days' counts as one file."""

import shutil

import pyarrow.parquet as pq
import pytest
from project import Project, csv_of

from gme_pipeline.jobs.days import shift_day
from gme_pipeline.jobs.gates.daily import counts_of
from gme_pipeline.jobs.warehouse.compaction import compacted_day_files
from gme_pipeline.schemas.tables import DAILY_COUNTS

DAYS = [shift_day("2024-01-01", day) for day in range(58)]


@pytest.mark.long
def test_packs_hold_the_same_counts_in_few_files_and_give_way_to_a_correction(spark, tmp_path):
    project = Project(tmp_path, ads={"attributes": {"brand": "category"}})
    log = {day: [f"ad{(n + row) % 7},{day},{row % 2},b{n}" for row in range(4)] for n, day in enumerate(DAYS)}

    def night(ds):
        for day in DAYS:
            project.write(f"logs/{day}.csv", csv_of(*log[day], header="ad,ts,click,brand"))
        project.run(ds, "ingest", "split", accept_unusual=True)
        rows = [row.split(",") for day in DAYS if day <= ds for row in log[day]]
        ads = sorted({row[0] for row in rows})
        by_ad = [(ad, [row for row in rows if row[0] == ad]) for ad in ads]
        expected = [(ad, len(own), sum(int(row[2]) for row in own)) for ad, own in by_ad]
        assert project.rows("ad_split", ds, "ad_id", "impressions", "clicks") == expected
        assert project.rows("ads", ds, "ad_id", "brand") == [(ad, own[-1][3]) for ad, own in by_ad]
        warehouse, day_files = project.night(ds).warehouse, project.night(ds).day_files(DAILY_COUNTS)
        days = counts_of(warehouse, day_files).to_table().to_pandas().groupby("_day")["_impressions"].sum()
        assert days.to_dict() == {day: len(log[day]) for day in DAYS if day <= ds}
        return len(compacted_day_files(warehouse, day_files))

    assert night(DAYS[40]) == 17
    assert night(DAYS[56]) == 17 and len([*project.warehouse.glob("_packs/*")]) == 2
    assert {pq.read_metadata(pack).num_row_groups for pack in project.warehouse.glob("_packs/*")} == {1}
    log[DAYS[2]].pop()
    assert night(DAYS[57]) == 17
    shutil.rmtree(project.warehouse / "_packs")
    assert len(compacted_day_files(project.night("").warehouse, project.night(DAYS[57]).day_files(DAILY_COUNTS))) == 58
