"""A synthetic log whose non-clicks were sampled. Its click rate is 3%, and 9% of its rows are clicks."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.dataset as pads
import pytest
from project import FIRST, SECOND, THIRD, Project, csv_of

from gme_pipeline.jobs.gates.daily import click_spikes_in
from gme_pipeline.schemas import SettingsError

KEPT_SHARE = 0.3


def sampled_log(day, seed):
    random = np.random.default_rng(seed)
    ad = random.choice(60, 60_000, p=np.arange(1, 61) / 1830)
    times = pd.Timestamp(day) + pd.to_timedelta(random.integers(86_400, size=len(ad)), "s")
    log = pd.DataFrame({"ad_id": ad, "ts": times, "click": 1 * (random.random(len(ad)) < 0.03)})
    log["sample_weight"] = np.where(log.click, 1, round(1 / KEPT_SHARE, 4))
    return log[(log.click == 1) | (random.random(len(log)) < KEPT_SHARE)]


@pytest.mark.long
def test_the_weight_reaches_counts_training_metrics_and_refreshes(project):
    logs = {day: sampled_log(day, seed) for seed, day in enumerate((FIRST, SECOND, THIRD))}
    for day, log in logs.items():
        project.write(f"logs/{day}.csv", log.to_csv(index=False))
    project.config.unlink()
    project.gme("init", project.folder / "logs")
    assert project.settings.impressions.weight == "sample_weight" and not project.settings.impressions.features

    columns = {"ad_id": "ad_id", "weight": "sample_weight"}
    project.change(impressions=columns, split={"threshold": 1000}, model={"generator": "meta-emb"})
    project.gme("run", "--date", FIRST, "--until", SECOND)
    impressions, clicks = np.sum(project.rows("daily_counts", FIRST, "_impressions", "_clicks"), 0)
    assert impressions == pytest.approx(logs[FIRST].sample_weight.sum(), abs=15) and clicks == logs[FIRST].click.sum()
    assert project.current().click_rate.mean() == pytest.approx(0.03, rel=0.05)
    weights = pd.read_parquet(next(project.warehouse.glob("feature_store/weights/*.parquet")))
    assert weights.weight.abs().max() < 0.3  # so the network has the true rate itself
    metrics = {(row["bucket"], row["vectors"], row["metric"]): row["value"] for row in project.rows("metrics", SECOND)}
    assert metrics["all", "published", "calibration"] == pytest.approx(1, abs=0.2)

    before = project.current().impressions.sum()
    project.gme("refresh", "--as-of", f"{THIRD}T23:59:59+00:00")
    assert project.current().impressions.sum() - before == pytest.approx(logs[THIRD].sample_weight.sum(), abs=15)
    assert project.current().click_rate.mean() == pytest.approx(0.03, rel=0.05)


def test_a_blank_weight_is_one_and_a_senseless_one_is_quarantined(project):
    rows = [f"a,{FIRST},0,2", f"b,{FIRST},1,", f"c,{FIRST},1,3", f"d,{FIRST},0,-1", f"e,{FIRST},0,many"]
    project.change(impressions={"weight": "w"}).write(f"logs/{FIRST}.csv", csv_of(*rows, header="ad,ts,click,w"))
    project.run(FIRST, "ingest", accept_unusual=True)
    counts = project.rows("daily_counts", FIRST, "ad_id", "_impressions", "_clicks")
    assert counts == [("a", 2, 0), ("b", 1, 1), ("c", 3, 3)]
    assert ["not a weight above 0" in reason for (reason,) in project.rows("quarantine", FIRST, "reason")] == [True] * 2


def test_an_ad_with_few_sampled_non_clicks_is_no_storm(tmp_path):
    random = np.random.default_rng(0)
    clicks = np.append(random.poisson(25, 2000), 5000)
    counts = {"_clicks": clicks, "_impressions": clicks + 1000 * random.poisson(2.5, 2001)}
    counts = pads.dataset(pa.table({"day": [FIRST] * 2001, "ad_id": np.arange(2001).astype(str), **counts}))
    sampled = Project(tmp_path, impressions={"weight": "w"}).settings
    assert [storm.ad_id for storm in click_spikes_in(counts, sampled)] == ["2000"]
    assert len(click_spikes_in(counts, Project(tmp_path).settings)) > 100


def test_totals_take_no_weight(tmp_path):
    with pytest.raises(SettingsError, match="is for single impressions"):
        Project(tmp_path, impressions={"weight": "w", "count": "n"}).night(FIRST)
