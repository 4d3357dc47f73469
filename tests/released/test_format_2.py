"""A warehouse of format 2 opens whole, serves the same, and goes on."""

import shutil
from collections import Counter
from functools import partial

import pandas as pd
import pyarrow.parquet as pq
import pytest
from archives import (
    assert_every_table_opens,
    assert_has_retrained,
    assert_same_predictions,
    assert_scores_as_it_did,
    impressions_by_day,
    unpack,
)
from deltalake import DeltaTable
from record import CORRECTED, CUT_ROWS, DAILY_ROWS, DAYS, LAST_NIGHT, NEXT_REFRESH, REFRESHES, TODAY

from gme_pipeline.jobs.api import load_embedder, read_current
from gme_pipeline.jobs.migrations import migrate
from gme_pipeline.jobs.state.serving import Served
from gme_pipeline.jobs.warehouse.storage import Disk

STORED = [DAILY_ROWS - CUT_ROWS * (day == CORRECTED) for day in DAYS]


@pytest.fixture
def released(spark, tmp_path):
    return partial(unpack, 2, folder=tmp_path)


def history_of(project):
    """Its rows, in the columns that format 2 had."""
    columns = ["ad_id", "embedding", "click_rate", "click_rate_sd", "source", "impressions", "model_version", "as_of"]
    return Counter(map(repr, pq.read_table(project.warehouse / "feature_store/history", columns=columns).to_pylist()))


def assert_feast_serves_current(project):
    from feast import FeatureStore

    current = project.current()
    feast = FeatureStore(repo_path=str(project.warehouse / "feature_store/feast"))
    online = feast.get_online_features(["current:click_rate"], [{"ad_id": ad} for ad in current.index]).to_df()
    assert online.set_index("ad_id").click_rate.to_dict() == current.click_rate.to_dict()


@pytest.mark.slow
@pytest.mark.parametrize("name", ["ours", "own-ranker"])
def test_it_opens_whole_predicts_the_same_and_goes_on_with_a_refresh_and_a_night(released, name):
    project = released(name)
    expected = project.folder / "expected"
    served, history = project.published(), history_of(project)
    check_feast = assert_feast_serves_current if name == "ours" else lambda _: None
    assert_every_table_opens(project)
    check_feast(project)
    assert read_current(project.warehouse).to_pandas().as_of.max() == pd.Timestamp(REFRESHES[-1], tz="UTC")
    assert served[-1]["model_version"] in project.gme("explain", served[-1]["ad_id"])
    assert load_embedder(project.settings).model_version == served[-1]["model_version"]
    assert_same_predictions(project, f"expected/{name}-by-night.parquet", "--date", LAST_NIGHT)
    assert_same_predictions(project, f"expected/{name}-by-current.parquet", "--current")

    project.gme("refresh", "--as-of", NEXT_REFRESH)
    refreshed = pd.read_parquet(expected / f"{name}-refreshed.parquet").set_index("ad_id").sort_index()
    assert project.current().impressions.to_dict() == refreshed.impressions.to_dict()
    # From here on another learner moves the rates, so they agree with that release's only within their uncertainty.
    assert ((project.current().click_rate - refreshed.click_rate).abs() < refreshed.click_rate_sd).all()
    check_feast(project)

    assert_scores_as_it_did(project, LAST_NIGHT, moved_numbers=1 if name == "ours" else len(served[0]["embedding"]))
    project.gme("run", "--date", TODAY)
    assert_has_retrained(project, TODAY)
    rates = project.current().click_rate
    assert rates.corr(refreshed.click_rate) > 0.8
    assert rates.mean() == pytest.approx(refreshed.click_rate.mean(), rel=0.2)
    assert project.published()[: len(served)] == served
    assert history_of(project) > history
    assert impressions_by_day(project) == STORED
    check_feast(project)


@pytest.mark.slow
def test_its_correction_can_be_restored(released):
    project = released("ours")
    assert impressions_by_day(project) == STORED[:-1]
    project.gme("restore", "--date", CORRECTED)
    original = pd.read_csv(project.folder / "expected/uncorrected.csv", dtype=str)
    assert {event for (event,) in project.rows("impressions", CORRECTED, "event_id")} == {*original.impression_id}


def test_a_migration_that_is_killed_at_any_change_can_be_run_again(released, monkeypatch):
    project, scenes = released("ours"), []
    before, history = project.current(), history_of(project)

    def watched(method):
        def call(*arguments):
            scenes.append(shutil.copytree(project.warehouse, project.folder / f"killed-{len(scenes)}"))
            return method(*arguments)

        return call

    with monkeypatch.context() as patch:
        for name in ("install", "delete"):
            patch.setattr(Disk, name, watched(getattr(Disk, name)))
        migrate(project.settings)
    assert len(scenes) > 5
    for scene in scenes:
        project.change(warehouse=scene.name).warehouse = scene
        migrate(project.settings)
        assert DeltaTable(scene / "feature_store/weights").to_pandas().weight.tolist() == [0]
        served = Served.by_current(project.night(LAST_NIGHT))
        assert served.online.weights.keys.size > 100
        pd.testing.assert_frame_equal(project.current()[before.columns], before)
        assert history_of(project) >= history
