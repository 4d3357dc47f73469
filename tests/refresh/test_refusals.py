"""What a refresh refuses, and what it lets through, on a synthetic log."""

from types import SimpleNamespace

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from day import TODAY, at, between, shown

from gme_pipeline.jobs.api import GateFailed, PipelineError
from gme_pipeline.jobs.state import advancing, record

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("spoil", "gate"),
    [
        (lambda day: day.drop("x.csv", between(0, 4).assign(click=0)), "click rate from 00:00"),
        (lambda day: day.drop("x.csv", between(0, 4).eval("click = 1 - click")), "click rate from 00:00"),
        (lambda day: day.drop("x.csv", between(0, 4).assign(click="maybe")), "share of faulty rows"),
        (lambda day: day.list_ads(ad=[*map(str, range(900))], campaign="x", created=at(1)), "ads: at most"),
    ],
)
def test_the_last_state_serves_after_a_gate_until_an_operator_accepts(day, evening, webhook, spoil, gate):
    spoil(day.change(notify={"webhook": webhook.url}))
    for hour in (4, 5):
        with pytest.raises(GateFailed, match=gate):
            day.refresh(hour)
    pd.testing.assert_frame_equal(day.current(), evening.current())
    assert [each["step"] for each in webhook.received] == ["refresh"] and gate in day.gme("status")
    assert day.refresh(5, "--accept-unusual").as_of.max() == at(5) and gate not in day.gme("status")


def test_one_surprising_ad_holds_up_no_refresh(day):
    day.drop("1.csv", pd.concat([shown("hit", 19, 19), shown("other", 2, 0)]))
    assert day.refresh(2).impressions.hit == 19


def test_vectors_that_are_not_finite_are_refused(day, monkeypatch):
    monkeypatch.setattr(record, "project_shift", lambda model, lines, *_: lines.start * np.nan)
    with pytest.raises(GateFailed, match="not finite"):
        day.refresh(4, "--accept-unusual")


@pytest.mark.long
def test_a_spike_of_clicks_moves_neither_its_ad_nor_the_siblings(day, evening, tmp_path):
    calm = evening.copy(tmp_path / "calm")
    for each in (calm, day):
        each.drop("1.csv", between(0, 4).query("ad != 'a180'"))
    day.drop("bot.csv", pd.concat([shown("a180", 3000, 3000, hour=1), shown("a160", 600, 600)]))
    stormy, expected = day.refresh(4), calm.refresh(4)
    moved = (stormy.click_rate - expected.click_rate).abs()
    assert moved.a180 < 0.02 and moved.drop("a180").max() < 0.003
    assert stormy.click_rate_sd.a160 == pytest.approx(expected.click_rate_sd.a160, rel=0.05)  # it keeps its own past
    assert "spike of clicks hit a180" in day.output


def test_a_spike_is_dated_in_the_logs_time_zone(project):
    ads = pa.table({"ad_id": [*"abcdefgh"], "shown": [3000.0] * 8, "clicked": [3000.0] + [30.0] * 7})
    state = SimpleNamespace(ads=ads, column=lambda name: ads[name].to_numpy(), as_of=at(26).to_pydatetime())
    [spike] = advancing._click_spikes(state, project.change(timezone="America/Los_Angeles").settings)
    assert (spike.ad_id, spike.day) == ("a", "2024-03-04")


@pytest.mark.parametrize(
    ("flags", "error"),
    [
        (["--as-of", "noon"], "not an ISO time"),
        (["--as-of", "2999-01-01"], "future"),
        (["--as-of", TODAY, "--every", 1], "no --as-of"),
    ],
)
def test_senseless_times_are_refused(day, flags, error):
    with pytest.raises(PipelineError, match=error):
        day.gme("refresh", *flags)
