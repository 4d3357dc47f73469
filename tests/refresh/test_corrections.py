"""Corrections, refused windows and quiet sources between nights, on a synthetic log."""

import json

import numpy as np
import pandas as pd
import pytest
from day import TODAY, at, between

from gme_pipeline.jobs.api import GateFailed, PipelineError

pytestmark = pytest.mark.slow


def assert_same_rates(one, other):
    pd.testing.assert_series_equal(one.impressions, other.impressions)
    np.testing.assert_allclose(one.click_rate, other.click_rate, rtol=0.02)


def test_a_corrected_file_leaves_what_the_right_file_would_have(day, evening, tmp_path):
    right = between(0, 3)
    (other := evening.copy(tmp_path / "other")).drop("1.csv", right)
    wrong = right.assign(click=right.click | (np.arange(len(right)) % 40 == 0))
    day.drop("1.csv", pd.concat([wrong, right[-1:].assign(ad="phantom")]))
    assert "phantom" in day.refresh(3).index
    reissued = day.drop("again.csv", right)
    with pytest.raises(PipelineError, match=r"1\.csv and .*again\.csv cover the same time"):
        day.refresh(4)
    reissued.replace(day.folder / "logs/1.csv")
    assert_same_rates(day.refresh(4), other.refresh(4))
    history = pd.read_parquet(day.warehouse / "feature_store/history").sort_values("as_of")
    assert history.groupby("ad_id").click_rate.last().drop("phantom").to_dict() == day.current().click_rate.to_dict()

    day.drop("1.csv", right[:30])
    with pytest.raises(GateFailed, match=f"impressions stored for {TODAY}"):
        day.refresh(5)


def test_a_refused_hour_stays_out_of_refreshes_and_the_night_until_it_is_accepted(day):
    day.drop("1.csv", between(0, 1).eval("click = 1 - click"))
    day.drop("2.csv", between(1, 24))
    for attempt in (lambda: day.refresh(1), lambda: day.refresh(6), lambda: day.run(TODAY, "ingest")):
        with pytest.raises(GateFailed, match=f"click rate from 00:00 of {TODAY}"):
            attempt()
    assert not day.counted()
    day.refresh(6, "--accept-unusual")
    day.refresh(7)
    assert day.counted() == between(0, 7).ad.value_counts().to_dict()
    day.run(TODAY, "ingest")


def test_a_day_that_the_night_refuses_is_taken_out_again(day, evening, tmp_path):
    rows = between(0, 24)
    day.drop(
        "1.csv", rows.assign(click=rows.click | rows.click.shift(fill_value=0) | rows.click.shift(2, fill_value=0))
    )
    assert day.refresh(12).click_rate.mean() > 1.3 * evening.current().click_rate.mean()
    with pytest.raises(GateFailed, match="click rate"):
        day.run(TODAY, "ingest")
    without_events = evening.copy(tmp_path / "other").refresh(23)
    for hour in (23, 24):
        with pytest.raises(GateFailed, match=f"click rate on {TODAY}"):
            day.refresh(hour)
        assert not day.counted()
        assert_same_rates(day.current(), without_events)


def test_a_source_that_goes_quiet_is_named_once(day, webhook):
    day.change(notify={"webhook": webhook.url}, refresh={"every_minutes": 10**7}).drop("1.csv", between(0, 1))
    day.drop("ahead.csv", between(0, 1).assign(ts=at(24 * 365)))

    def status():
        return json.loads(day.gme("status", "--json", "--max-age-hours", 10**6))

    day.refresh(2)
    assert status()["quiet_sources"] == [] and day.exit_code == 0
    for hour in (5, 6):
        day.refresh(hour)
    assert status()["quiet_sources"] == ["impressions"] and day.exit_code == 1
    assert [(alert["event"], f"{TODAY} 00:5" in alert["message"]) for alert in webhook.received] == [
        ("source_quiet", True)
    ]


def test_an_ad_that_was_listed_in_a_half_written_row_gets_its_whole_attributes(day):
    campaign = day.current().attributes.a0
    name = pd.read_parquet(day.folder / "ads.parquet").campaign[0]
    catalog = (day.folder / "ads.parquet").read_bytes()
    for written in (f"cut {name}", name):
        day.write("ads.parquet", catalog)
        day.list_ads(ad=["new"], campaign=written, created=at(0.5))
        assert ([*day.refresh(1 + (written == name)).attributes.new] == [*campaign]) == (written == name)
