"""Ads that end."""

import pandas as pd
import pyarrow.parquet as pq
import pytest
from project import FIRST, csv_of

from gme_pipeline.jobs.errors import PipelineError

DAYS = [f"2024-03-0{day}" for day in range(1, 5)]


def test_which_ads_are_live(project):
    ads = ["shown,live,2024-01-01", "idle,live,2024-01-01", "paused,off,2024-01-01", "unborn,live,2024-03-03"]
    project.write("ads.csv", csv_of(*ads, "stale,live,2024-03-02", header="ad,status,made"))
    shown = [("idle", 1), ("gone", 1), ("shown", 2), ("unlisted", 2), ("paused", 3), ("fresh", 3)]
    project.write("log.csv", csv_of(*(f"{ad},{DAYS[day]},0" for ad, day in shown)))
    project.change(impressions={"path": "log.csv"}, ads={"path": "ads.csv", "created": "made"})

    def live(active=None, days=None):
        project.change(ads={"active": active}, split={"retire_after_days": days}).run(DAYS[3], "ingest", "split")
        return {ad for (ad,) in project.rows("ad_split", DAYS[3], "ad_id")}

    assert live(days=2) == {"shown", "unborn", "unlisted", "paused", "fresh"}
    assert live("status = 'live'") == {"shown", "idle", "unborn", "stale", "fresh"}
    with pytest.raises(PipelineError, match="every ad has ended"):
        project.write("ads.csv", csv_of("fresh,off,2024-01-01", "paused,off,", header="ad,status,made"))
        live("status = 'live'")


@pytest.mark.long
def test_ended_ads_teach_but_get_no_vector_and_a_retired_one_can_return(spark, synthetic, finished, tmp_path):
    project = finished.copy(tmp_path, ads={"active": "NOT endswith(ad_id, '1')"}, split={"retire_after_days": 1})
    project.run(FIRST, accept_unusual=True, retrain=True)
    everyone, live = (dict(each.rows("ad_split", FIRST, "ad_id", "status")) for each in (finished, project))
    ended_old = {ad for ad in everyone.keys() - live.keys() if everyone[ad] == "old"}
    assert any(ad.endswith("1") for ad in ended_old) and not any(ad.endswith("1") for ad in live)
    assert {row["ad_id"] for row in project.published(FIRST)} <= live.keys()
    sources, neighbors = map(set, zip(*project.rows("neighbors", FIRST, "ad_id", "neighbor_id"), strict=True))
    assert sources <= live.keys() and neighbors & ended_old
    assert {ad for (ad,) in project.rows("samples/warmup", FIRST, "ad_id")} <= live.keys()
    assert ended_old <= {ad for (ad,) in project.rows("samples/ended_neighbors", FIRST, "ad_id")}
    for table in ("samples/shards", "samples/tasks"):
        assert project.rows(table, FIRST, "draw") == finished.rows(table, FIRST, "draw")
    model = project.warehouse / "models" / project.manifest(FIRST, "train").trained_version
    assert ended_old <= {*pq.read_table(model / "ads.parquet")["ad_id"].to_pylist()}

    asked = csv_of(
        *(f"{ad},u1,1,phone" for ad in (*sorted(ended_old)[:2], "x", "y")), header="ad_id,user_id,position,device"
    )
    project.gme("predict", "--date", FIRST, "--input", project.write("in.csv", asked), "--output", tmp_path / "out.csv")
    first, second, unlisted, twin = pd.read_csv(tmp_path / "out.csv").probability
    assert unlisted == pytest.approx(twin) and len({round(each, 5) for each in (first, second, unlisted)}) == 3

    for ds in project.night(FIRST).manifests.nights()[1:]:
        project.gme("rollback", "--date", ds)
    assert {*project.current().index} == live.keys()
    project.gme("refresh", "--as-of", f"{DAYS[3][:-1]}5T23:00:00+00:00")
    now = project.current()
    returned = now[now.index.isin(everyone.keys() - live.keys())]
    assert len(returned) and not now.index.str.endswith("1").any()
    assert pd.Series([codes.max() > 2 for codes in returned.attributes]).all()
