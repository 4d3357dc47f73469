"""What was served is never rewritten, and a night drops nothing that was being served."""

import json
from datetime import UTC, datetime

import pandas as pd
import pytest
from day import NIGHT, at, between
from project import THIRD

from gme_pipeline.jobs.errors import PipelineError
from gme_pipeline.jobs.warehouse.history import History


def history_of(project):
    rows = pd.read_parquet(project.warehouse / "feature_store/history").drop(columns=["ds", "embedding"])
    return rows.sort_values(["as_of", "ad_id"], ignore_index=True)


def test_publishing_after_refreshes_keeps_their_ads_their_counts_and_their_history(day):
    day.drop("morning.csv", between(0, 6))
    served, earlier = day.refresh(6), history_of(day)
    assert len(served) > len(day.rows("ad_split", NIGHT))
    for _ in range(2):
        day.run(NIGHT, "publish")
        assert day.current().impressions.equals(served.impressions)
        assert day.current().click_rate.to_numpy() == pytest.approx(served.click_rate, abs=1e-6)
    history = history_of(day)
    pd.testing.assert_frame_equal(history[: len(earlier)], earlier)
    assert len(history) == len(earlier) + 2 * len(served) and (history.as_of[len(earlier) :] > at(6)).all()
    assert day.refresh(7).impressions.sum() == served.impressions.sum()


def test_an_ad_that_a_halted_rerun_has_ingested_still_gets_its_vector(day):
    day.list_ads(ad=["missed"], campaign=["<b>1"], created=[at(-5)])
    day.run(NIGHT, "ingest")
    assert "missed" in day.refresh(1).index


def test_a_live_store_dates_rows_by_the_clock_and_retires_the_ads_that_leave(copy, monkeypatch):
    monkeypatch.setattr("gme_pipeline.jobs.warehouse.history.PAST_AFTER", pd.Timedelta(days=50_000))
    before, start = copy.current(), datetime.now(UTC)
    copy.gme("rollback", "--date", THIRD)
    monkeypatch.undo()
    history = history_of(copy)
    added = history[history.as_of >= start].set_index("ad_id")
    assert added.click_rate.dropna().equals(copy.current().click_rate)
    assert {*added.index[added.source == "retired"]} == {*before.index} - {*copy.current().index} != set()

    # Having gone live, it never dates a row in the past again.
    start = datetime.now(UTC)
    copy.gme("rollback", "--date", THIRD, "--undo")
    assert history_of(copy).as_of[len(history) :].min() >= start


def test_a_new_attribute_is_null_in_the_earlier_rows(copy):
    warehouse = copy.night(THIRD).warehouse
    earlier = history_of(copy)
    path = copy.warehouse / f"states/ds={THIRD}/snapshot.json"
    snapshot = json.loads(path.read_text())
    snapshot["attributes"][0] = "sales region"
    path.write_text(json.dumps(snapshot))
    copy.run(THIRD, "publish")
    history = history_of(copy)
    pd.testing.assert_frame_equal(history[: len(earlier)][earlier.columns], earlier)
    assert history.effect_sales_region.notna().equals(pd.Series(history.index >= len(earlier)))
    assert "effect_sales_region" in copy.current() and "effect_brand" not in copy.current()
    assert "effect_brand" in History(warehouse).declaration().arrow_schema.names


def test_a_feast_repository_that_does_not_fit_is_refused(copy):
    from feast import Entity, FeatureStore, FeatureView, FileSource

    with pytest.raises(PipelineError, match=r"has no feature_store\.yaml"):
        copy.change(feast={"repo": "repo"}).run(THIRD, "publish")
    copy.write(
        "repo/feature_store.yaml", "{project: shop, registry: r.db, provider: local, online_store: {path: o.db}}"
    )
    with pytest.raises(PipelineError, match=r"the project of feast\.repo is 'shop'"):
        copy.change(feast={"project": "other"}).run(THIRD, "publish")
    ad = Entity(name="ad", join_keys=["ad_id"])
    source = FileSource(path=str(next(copy.warehouse.glob("vectors/*/*.parquet"))), timestamp_field="event_timestamp")
    FeatureStore(str(copy.folder / "repo")).apply([ad, FeatureView(name="current", entities=[ad], source=source)])
    with pytest.raises(PipelineError, match="a view of its own that is named 'current'"):
        copy.change(feast={"project": "shop"}).run(THIRD, "publish")
