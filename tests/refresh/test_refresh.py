"""`gme refresh`, on a synthetic log."""

import re
import shutil

import numpy as np
import pandas as pd
import pytest
import torch
from day import ADS, LOG, NIGHT, TODAY, Day, at, between, shown, vectors
from deltalake import DeltaTable
from project import ROOT
from scipy.special import logit

from gme_pipeline.jobs.api import PipelineError, load_embedder, read_current
from gme_pipeline.jobs.models.loaded import load_model
from gme_pipeline.jobs.state import advancing, stored
from gme_pipeline.jobs.state.stored import load_online_model
from gme_pipeline.jobs.warehouse.feature_store import FeatureStore

pytestmark = pytest.mark.slow


def commits(day):
    return DeltaTable(day.warehouse / "feature_store/current").version()


def by_the_docs_join(day, ads):
    snippet = re.search(r"```python\n(import pandas.*?)```", (ROOT / "docs/serve.md").read_text(), re.DOTALL)[1]
    exec(snippet, found := {"warehouse": day.warehouse, "impressions": pd.DataFrame({"ad_id": ads, "time": at(99)})})
    return found["rows"].set_index("ad_id").click_rate.to_dict()


def test_a_night_gives_every_ad_a_gaussian_that_agrees_with_its_click_rate(evening):
    current, published = evening.current(), evening.published(NIGHT)
    assert [*current.index] == sorted(ADS.ad[ADS.created < at(0)]) and {*current.as_of} == {at(0)}
    new = current[current.source != "trained"]
    assert [(ad, list(row.embedding)) for ad, row in new.iterrows()] == [
        (x["ad_id"], x["embedding"]) for x in published
    ]
    model, random = load_model(evening.night(NIGHT), current.model_version.iloc[0]), np.random.default_rng(0)
    for ad in current[::20].itertuples():
        covariance = ad.covariance.reshape(10, 10)
        assert np.linalg.eigvalsh(covariance).min() > -1e-6
        drawn = torch.tensor(random.multivariate_normal(ad.embedding, covariance, 3000, tol=1e-4)).float()
        codes, slots = torch.tensor(ad.attributes).expand(3000, -1), torch.arange(3, 6).int()
        rates = torch.stack([model.core.predict(drawn, codes, slot.expand(3000, 1)) for slot in slots]).mean(0)
        assert (rates.mean(), rates.std()) == pytest.approx((ad.click_rate, ad.click_rate_sd), rel=0.25)
    assert len(read_current(evening.warehouse)) == len(current)


def test_ads_get_vectors_when_created_and_learn_from_their_siblings(day):
    known = [*ADS.campaign[:20:5]]
    day.list_ads(ad=[*"abcdexy"], campaign=[*known, "good", "good", "bad"], created=at(10))
    assert "a" not in day.refresh(9.9).index
    born = day.refresh(10).loc[[*"abcdexy"]]
    assert len(np.unique(vectors(born[:5]), axis=0)) == 5 and {*born.source} == {"generated"}
    assert {*day.gme("explain", "a").partition("neighbors are: ")[2].partition(".")[0].split(", ")} <= {*ADS.ad[:5]}

    day.drop("10.csv", shown("e", 200, 90, hour=10))
    before, after = commits(day), day.refresh(11)
    lift = logit(after.click_rate[born.index]) - logit(born.click_rate)
    assert min(lift.e, lift.x) > 0.5 > 0.15 > abs(lift.y) and after.click_rate_sd[[*"exy"]].is_monotonic_increasing
    assert after.click_rate.e == pytest.approx(0.45, abs=0.04) and commits(day) == before + 1
    assert [*after.source[["e", "x"]]] == ["warmed", "generated"] and after.as_of.e == at(11)
    assert "e (90 / 200)" in (said := day.gme("explain", "x")) and f"{TODAY} 11:00" in said

    history = pd.read_parquet(day.warehouse / "feature_store/history").sort_values("as_of")
    assert by_the_docs_join(day, after.index) == after.click_rate.to_dict()
    assert history.query("ad_id == 'e'").click_rate.tolist() == [born.click_rate.e, after.click_rate.e]

    # An ad that no refresh has seen starts from the same siblings, by every way in.
    day.list_ads(ad=["listed"], campaign="good", created=at(11.5))
    rows = pd.DataFrame({"ad": ["x", "listed", "given", "unknown"], "slot": 1, "campaign": [None, None, "good", None]})
    rows.to_csv(given := day.folder / "in.csv", index=False)
    day.gme("predict", "--current", "--input", given, "--output", scored := day.folder / "out.parquet")
    x, listed, described, unknown = pd.read_parquet(scored).probability
    assert listed == described == pytest.approx(x, abs=0.02) and unknown < 0.75 * x
    embedder, model = load_embedder(day.settings), load_model(day.night(NIGHT), after.model_version.x)
    inputs = embedder.vector({"campaign": "good"}), embedder.codes({"campaign": "good"}), np.array([4], np.int32)
    ranked = float(model.core.logits(*(torch.tensor(each)[None] for each in inputs)))
    assert ranked + embedder.added_logit({"slot": 1}, {"campaign": "good"}) == pytest.approx(logit(listed), abs=1e-4)


def test_an_ad_that_is_shown_before_it_is_listed_gets_its_attributes_later(day, evening, tmp_path):
    other = evening.copy(tmp_path / "other")
    for each in (other, day):
        each.drop("1.csv", shown("early", 5, 1))
    assert day.refresh(2).impressions.early == 5
    for each in (other, day):
        each.list_ads(ad=["early"], campaign=ADS.campaign[0], created=at(0.5))
    late, in_time = (each.refresh(3).loc["early"] for each in (day, other))
    assert (late.impressions, [*late.attributes]) == (5, [*in_time.attributes])
    assert late.click_rate == pytest.approx(in_time.click_rate, rel=0.05)


@pytest.mark.parametrize("event_id", [None, "id"])
def test_an_event_counts_once_and_only_when_it_has_happened(day, event_id):
    day.change(impressions={"event_id": event_id, "path": "logs/*.csv*"})
    rows = between(0, 8).assign(id=lambda rows: np.arange(len(rows)))
    rows = pd.concat([rows, rows[:3].assign(id=[-1, -2, -3])]).sort_values("ts")  # equal, yet other events

    def check(hour, until):
        day.refresh(hour)
        assert day.counted() == rows.ad[rows.ts < at(until)].value_counts().to_dict()

    first = day.drop("a.csv", rows[rows.ts < at(3)])
    check(1, 1)
    check(1, 1)
    shutil.copy(first, day.folder / "logs/copy.csv")
    check(4, 3)
    first.write_text(rows[rows.ts < at(4)].to_csv(index=False) + "a1,2024-03-04 03:5")  # it grows, in mid-line
    day.drop("b.csv.gz", rows[rows.ts.between(at(3.5), at(5), "left")])
    check(5, 5)
    first.unlink()
    day.drop("merged.csv", rows)
    check(6, 6)
    check(2, 6)
    check(9, 8)


def test_equal_rows_of_a_coarse_log_are_events_of_their_own_unless_a_file_is_a_copy(day):
    rows = between(0, 2).assign(ts=at(1))
    day.drop("shard-0.csv", rows[::2])
    day.refresh(2)
    day.drop("shard-1.csv", rows[1::2][:-9])
    day.drop("copy.csv", rows[::2])
    day.refresh(3)
    day.drop("shard-1.csv", rows[1::2])
    day.refresh(4)
    assert day.counted() == rows.ad.value_counts().to_dict()


def test_missed_refreshes_are_made_up_and_the_next_night_is_as_without_any(day, evening, tmp_path):
    def nights_files():
        found = (path for path in day.warehouse.rglob("*") if path.is_file())
        others = ("_locks", "current", "history", "feature_store/states", "feature_store/weights")
        return {path: path.read_bytes() for path in found if not any(name in str(path) for name in others)}

    once, never, before = evening.copy(tmp_path / "once"), evening.copy(tmp_path / "never"), nights_files()
    for each in (day, once, never):
        each.drop("today.csv", between(0, 24))
    for hour in (3, 6, 9, 12):
        often = day.refresh(hour)
    assert logit(often.click_rate).to_numpy() == pytest.approx(logit(once.refresh(12).click_rate), abs=0.05)
    assert nights_files() == before
    for each in (day, never):
        each.run(TODAY)
    pd.testing.assert_frame_equal(day.current(), never.current())
    with pytest.raises(PipelineError, match="has seen events from after"):
        day.refresh(23)

    refreshed = day.refresh(26)
    day.run(NIGHT, "publish")  # a backfill
    pd.testing.assert_frame_equal(day.current(), refreshed)
    day.gme("rollback", "--date", TODAY)
    pd.testing.assert_frame_equal(day.current(), evening.current())
    assert by_the_docs_join(day, day.current().index) == day.current().click_rate.to_dict()
    day.gme("rollback", "--date", NIGHT)
    with pytest.raises(LookupError):
        read_current(day.warehouse)
    with pytest.raises(PipelineError, match="No night has been published"):
        day.refresh(27)


def test_a_night_learns_what_the_same_day_as_refreshes_does(day, evening, tmp_path):
    def weights(project, ds, which):
        night = project.night(ds)
        return load_online_model(night, getattr(FeatureStore(night.warehouse).state([ds]), which)).weights

    night = evening.copy(tmp_path / "night")
    for each in (day, night):
        each.drop("today.csv", between(0, 24))
    for hour in (1, 2.5, 9, 24):
        day.refresh(hour)
    night.run(TODAY)
    refreshed, replayed = weights(day, NIGHT, "latest"), weights(night, TODAY, "night")
    assert len(replayed.keys) > len(weights(evening, NIGHT, "night").keys) + 60
    np.testing.assert_array_equal(refreshed.keys, replayed.keys)
    np.testing.assert_allclose(refreshed.posterior, replayed.posterior, atol=1e-4)


def test_history_ends_with_a_night_that_is_published_after_refreshes(day):
    day.drop("1.csv", between(0, 2))
    refreshed = day.refresh(2)
    day.run(NIGHT, "publish")
    rates = day.current().click_rate
    assert by_the_docs_join(day, rates.index) == rates.to_dict() == pytest.approx(refreshed.click_rate.to_dict())


def test_small_blocks_of_ads_and_of_keys_give_the_same_refresh(day, evening, tmp_path, monkeypatch):
    whole = evening.copy(tmp_path / "whole")
    for project in (whole, day):
        project.drop("1.csv", between(0, 4))
    expected = whole.refresh(4)
    monkeypatch.setattr("gme_pipeline.jobs.state.record.ADS_AT_ONCE", 7)
    monkeypatch.setattr("gme_pipeline.jobs.state.online_files.KEYS_AT_ONCE", 11)
    found = day.refresh(4)
    assert (found.as_of > at(0)).sum() > 7
    pd.testing.assert_frame_equal(found, expected)
    tables = [DeltaTable(project.warehouse / "feature_store/weights").to_pandas() for project in (whole, day)]
    pd.testing.assert_frame_equal(*tables)


def test_only_blocks_that_changed_are_rewritten_and_prune_drops_the_old_ones(day, monkeypatch):
    monkeypatch.setattr(stored, "ADS_PER_FILE", 20)
    monkeypatch.setattr(advancing, "LEAST_CAP_ON_MOVED", 2)
    day.run(NIGHT, "score", "publish")
    path = day.warehouse / "feature_store/current"
    before, files = day.current(), {*DeltaTable(path).file_uris()}
    day.drop("1.csv", shown("a179", 50, 25, hour=0))
    after = day.refresh(1)
    changed = after.index[after.as_of > at(0)].intersection(before.index)
    assert "a179" in changed and len(after.index[after.as_of > at(0)]) <= 12
    assert (vectors(after.loc[before.index].drop(changed)) == vectors(before.drop(changed))).all()
    assert len(files) == 9 and 0 < len(files - {*DeltaTable(path).file_uris()}) <= 3

    DeltaTable(path).alter.set_table_properties({"delta.deletedFileRetentionDuration": "interval 0 seconds"})
    day.gme("prune")
    assert len([*path.glob("*.parquet")]) == 10
    pd.testing.assert_frame_equal(day.current(), after)


@pytest.mark.long
def test_attributes_may_come_from_the_log(spark, tmp_path, evening):
    rows = LOG.merge(ADS[["ad", "campaign"]])
    day = Day(tmp_path, evening.given, ads={"path": None, "created": None}, model={"levels": False})
    day.drop("all.csv", rows)
    day.run(NIGHT)
    assert [each["embedding"] for each in day.published()] == [
        each for _, each in day.rows("warmed", NIGHT, "ad_id", "embedding")
    ]
    day.drop("twin.csv", shown("twin", 1, 0).assign(campaign=ADS.campaign[0]))
    current = day.refresh(3)
    assert [*current.attributes.twin] == [*current.attributes.a0] != [*current.attributes.a5]
