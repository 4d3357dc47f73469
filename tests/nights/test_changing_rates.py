"""Nights on a synthetic log whose click rates change, against the true rates."""

import shutil

import numpy as np
import pandas as pd
import pytest
from project import Project

from gme_pipeline.jobs.days import shift_day
from gme_pipeline.jobs.state import replay

pytestmark = pytest.mark.slow
DAYS = [shift_day("2024-03-01", day) for day in range(7)]
TRAINED, LAST = DAYS[2], DAYS[-1]
OLD = [f"old{number}" for number in range(40)]
NEW = [f"new{number}" for number in range(300)]
RATES = {"high": 0.3, "low": 0.1}
FALL = 2 / 3  # of every rate, from the day after the training on
# On the last day, two old ads' IDs go to creatives like the twins. One new ad has a storm, and is later a hit.
REUSED, TWINS, STORMY = OLD[:4:2], ["twin0", "twin1"], NEW[1]


def catalog_of(day):
    brands = pd.Series(["high", "low"] * 170, OLD + NEW)
    if day == LAST:
        brands = pd.concat([brands.drop(REUSED), pd.Series("low", REUSED + TWINS)])
    return brands.rename_axis("ad").rename("brand")


def log_of(day):
    random = np.random.default_rng(DAYS.index(day))
    old = [ad for ad in OLD if day != LAST or ad not in REUSED]
    ads = np.concatenate([np.repeat(old, 300), np.repeat(NEW, 20), np.repeat(STORMY, 150 * (day > TRAINED))])
    rate = catalog_of(day)[ads].map(RATES).to_numpy() * (FALL if day > TRAINED else 1)
    rate = np.where((ads == STORMY) & (day > TRAINED), 0.4, rate)
    times = pd.Timestamp(day) + pd.to_timedelta(random.integers(86_400, size=len(ads)), "s")
    log = pd.DataFrame({"ad": ads, "ts": times, "click": 1 * (random.random(len(ads)) < rate), "rate": rate})
    return pd.concat([log, log[:400].assign(ad=STORMY, click=1)]) if day == TRAINED else log


@pytest.fixture(scope="module")
def nights(spark, tmp_path_factory):
    """The project after its last night, and the table `current` after its first."""
    ads = {"path": "ads/{ds}.csv", "attributes": {"brand": "category"}}
    project = Project(tmp_path_factory.mktemp("rates"), ads=ads, split={"threshold": 700}, model={"generator": "gme-r"})
    for day in DAYS:
        project.write(f"logs/{day}.csv", log_of(day).to_csv(index=False))
        project.write(f"ads/{day}.csv", catalog_of(day).to_csv())
    project.run(TRAINED)
    first = project.current()
    project.run(LAST, accept_unusual=True)
    return project, first


def test_old_and_new_ads_both_follow_a_fall_by_a_third(nights):
    project, _ = nights
    assert project.manifest(LAST, "train").model_version[:10] == TRAINED
    scored = project.folder / "scored.parquet"
    project.gme("predict", "--date", LAST, "--input", project.folder / f"logs/{LAST}.csv", "--output", scored)
    rows = pd.read_parquet(scored).astype({"rate": float})
    rows["current"] = rows.ad.map(project.current().click_rate)
    means = rows.groupby(rows.ad.str[:3])[["probability", "current", "rate"]].mean()
    np.testing.assert_allclose(means.div(means.rate, axis=0), np.ones((2, 3)), atol=0.05)


def test_a_storm_spoils_only_its_own_day(nights):
    project, first = nights
    assert first.click_rate[STORMY] < 0.15
    assert project.current().click_rate[STORMY] > 0.25


def test_a_reused_id_starts_like_an_identical_new_ad(nights):
    project, first = nights
    assert first.click_rate[REUSED].min() > 0.25
    rates = project.current().click_rate
    assert [*rates[REUSED]] == pytest.approx([*rates[TWINS]], rel=0.1)


def test_a_corrected_day_from_before_the_checkpoint_is_learned_anew(nights, tmp_path):
    project, _ = nights
    ad = NEW[3]
    log = log_of(DAYS[1])
    project = Project(shutil.copytree(project.folder, tmp_path / "copy"), project.given)
    before = project.current().click_rate
    project.write(f"logs/{DAYS[1]}.csv", pd.concat([log, log[:600].assign(ad=ad, click=0)]).to_csv(index=False))
    project.run(LAST, accept_unusual=True)
    change = project.current().click_rate / before
    assert change[ad] < 0.7 and change.median() == pytest.approx(1, abs=0.03)


@pytest.mark.long
def test_a_new_model_learns_early_days_as_totals_and_remembers_a_reused_id(nights, tmp_path, monkeypatch):
    project, _ = nights
    project = Project(shutil.copytree(project.folder, tmp_path / "copy"), project.given)
    before = project.current().click_rate
    project.gme("prune", "--keep-days", 1)
    day = shift_day(LAST, 1)
    project.write(
        f"logs/{day}.csv", log_of(LAST).assign(ts=lambda log: log.ts + pd.Timedelta(days=1)).to_csv(index=False)
    )
    project.write(f"ads/{day}.csv", catalog_of(LAST).to_csv())
    monkeypatch.setattr(replay, "REPLAYED_DAYS", 2)
    project.run(day, accept_unusual=True, retrain=True)
    rates = project.current().click_rate
    assert rates[REUSED].max() < 0.12 and rates[STORMY] > 0.25
    assert (rates / before).median() == pytest.approx(1, abs=0.1)
