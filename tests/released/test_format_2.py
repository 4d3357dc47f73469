"""A warehouse of format 2 opens whole, serves the same, and goes on."""

from functools import partial

import numpy as np
import pandas as pd
import pytest
from archives import assert_every_table_opens, assert_same_predictions, assert_same_vectors, impressions_by_day, unpack
from record import CORRECTED, CUT_ROWS, DAILY_ROWS, DAYS, LAST_NIGHT, NEXT_REFRESH, REFRESHES, TODAY

from gme_pipeline.jobs.api import load_embedder, read_current

STORED = [DAILY_ROWS - CUT_ROWS * (day == CORRECTED) for day in DAYS]


@pytest.fixture
def released(spark, tmp_path):
    return partial(unpack, 2, folder=tmp_path)


def history_of(project):
    files = (project.warehouse / "feature_store/history").rglob("*.parquet")
    return {file: file.read_bytes() for file in files}


def assert_feast_serves_current(project):
    from feast import FeatureStore

    current = project.current()
    feast = FeatureStore(repo_path=str(project.warehouse / "feature_store/feast"))
    online = feast.get_online_features(["current:click_rate"], [{"ad_id": ad} for ad in current.index]).to_df()
    assert online.set_index("ad_id").click_rate.to_dict() == current.click_rate.to_dict()


@pytest.mark.parametrize("name", ["ours", pytest.param("own-ranker", marks=pytest.mark.slow)])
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
    np.testing.assert_allclose(project.current().click_rate, refreshed.click_rate, rtol=0.02)
    check_feast(project)

    project.gme("run", "--date", TODAY)
    assert_same_vectors(project.published(TODAY), pd.read_parquet(expected / f"{name}-next.parquet"), atol=0.02)
    assert project.published()[: len(served)] == served
    assert history_of(project).items() > history.items()
    assert impressions_by_day(project) == STORED
    check_feast(project)


@pytest.mark.slow
def test_its_correction_can_be_restored(released):
    project = released("ours")
    assert impressions_by_day(project) == STORED[:-1]
    project.gme("restore", "--date", CORRECTED)
    original = pd.read_csv(project.folder / "expected/uncorrected.csv", dtype=str)
    assert {event for (event,) in project.rows("impressions", CORRECTED, "event_id")} == {*original.impression_id}
