"""The limits on the days that a night changes, and on the catalog. Counts are stored by hand, so no Spark starts."""

import re
from datetime import date

import pandas as pd
import pyarrow as pa
import pytest
from project import DAYS, Project

from gme_pipeline.jobs.cli.demo.synthetic import AdServer, Size
from gme_pipeline.jobs.days import shift_day
from gme_pipeline.jobs.errors import GateFailed
from gme_pipeline.jobs.gates.traffic import Count, Traffic, traffic_limits
from gme_pipeline.jobs.gates.usual import share_limit, size_limits
from gme_pipeline.jobs.runtime import runner
from gme_pipeline.jobs.runtime.step_list import STEPS, Flags
from gme_pipeline.jobs.steps.ingest.checks import LogDays, check_days
from gme_pipeline.jobs.warehouse.day_files import DayFile
from gme_pipeline.schemas.sections import Gates
from gme_pipeline.schemas.tables import DAILY_COUNTS

SERVER = AdServer(date.fromisoformat(DAYS[-1]), Size(7, 4000, first_ads=100, daily_ads=10, users=200))
LOG = {str(day): rows[["ad_id", "click"]] for day, rows in SERVER.days()}
FIFTH, SIXTH = DAYS[4:6]
TOTALS = pd.concat(LOG[day] for day in DAYS[:5]).ad_id.value_counts()
FAULTS = {
    "no clicks": (lambda rows: rows.assign(click=0), "click rate"),
    "inverted": (lambda rows: rows.assign(click=1 - rows.click), "click rate"),
    "doubled rate": (lambda rows: rows.assign(click=rows.click | rows.click.shift(fill_value=0)), "click rate"),
    "tenfold": (lambda rows: pd.concat([rows] * 10), "impressions"),
    "a fifth": (lambda rows: rows[:800], "impressions"),
    "new ads": (lambda rows: rows.assign(click=rows.click * (rows.ad_id.map(TOTALS) > 120)), "click rate of new ads"),
}


@pytest.fixture
def ingest(tmp_path, monkeypatch):
    """Runs a night's `ingest` as only the judging of these days' rows, which it stores if they pass."""
    project, stored = Project(tmp_path, split={"threshold": 120}), {}

    def run(ds, days, **flags):
        def judge(night, draft):
            counts = dict(stored)
            for day, rows in days.items():
                table = rows.groupby("ad_id", as_index=False).click.agg(_impressions="size", _clicks="sum")
                name = f"arrived-{day}-load-1-part-0.parquet"
                path = f"{draft.staging.stage(night.warehouse.partition(DAILY_COUNTS.name, day))}/{name}"
                night.warehouse.write(DAILY_COUNTS.only(*table.columns), path, [pa.table(table)])
                counts[day] = DayFile(day, name, path)
            check_days(night, draft, LogDays([*stored.values()], {}), LogDays([*counts.values()], {}), [], {*days})
            for day in days:
                name = counts[day].name
                stored[day] = DayFile(day, name, f"{night.warehouse.partition(DAILY_COUNTS.name, day)}/{name}")

        monkeypatch.setattr("gme_pipeline.jobs.steps.ingest.step.run", judge)
        return runner.run_step(project.night(ds), STEPS[0], Flags(**flags))

    return run


def through(last, **changes):
    return {day: LOG[day] for day in DAYS if day <= last} | changes


def test_ordinary_days_pass_without_a_word(ingest):
    assert [ingest(day, {day: LOG[day]}).warnings for day in DAYS[:5]] == [[]] * 5


@pytest.mark.parametrize("fault", FAULTS)
def test_a_spoiled_day_is_refused_and_so_is_the_next_night_until_it_is_accepted(ingest, fault):
    spoil, figure = FAULTS[fault]
    ingest(DAYS[3], through(DAYS[3]))
    with pytest.raises(GateFailed, match=rf"\({figure}: "):
        ingest(FIFTH, {FIFTH: spoil(LOG[FIFTH])})
    both = {FIFTH: spoil(LOG[FIFTH]), SIXTH: LOG[SIXTH]}
    with pytest.raises(GateFailed, match=rf"\({figure} on {FIFTH}: .*--accept-unusual"):
        ingest(SIXTH, both)
    assert "An operator accepted" in ingest(SIXTH, both, accept_unusual=True).warnings[-1]


def test_a_first_load_warns_of_its_history_unless_that_days_night_failed(ingest, tmp_path):
    days = through(SIXTH, **{FIFTH: LOG[FIFTH].assign(click=0)})
    with pytest.raises(GateFailed):
        ingest(FIFTH, {day: rows for day, rows in days.items() if day <= FIFTH})
    with pytest.raises(GateFailed, match=f"click rate on {FIFTH}"):
        ingest(SIXTH, days)
    (tmp_path / f"warehouse/manifests/ds={FIFTH}/failure.json").unlink()
    assert f"click rate on {FIFTH}: 0, usually" in ingest(SIXTH, days).warnings[0]


def test_a_day_stored_ahead_of_its_night_is_judged_by_the_night_that_passes_over_it(ingest):
    assert ingest(DAYS[3], through(SIXTH, **{FIFTH: LOG[FIFTH].assign(click=0)})).warnings == []
    with pytest.raises(GateFailed, match=f"click rate on {FIFTH}"):
        ingest(SIXTH, {})


@pytest.mark.parametrize("day", [DAYS[0], SIXTH], ids=["the log's first", "after the night"])
def test_a_backfill_judges_a_corrected_day(ingest, day):
    ingest(SIXTH, through(SIXTH))
    with pytest.raises(GateFailed, match=f"click rate on {day}"):
        ingest(FIFTH, {day: LOG[day].assign(click=1 - LOG[day].click)})


def test_a_first_night_may_have_no_rows(ingest):
    assert ingest(DAYS[0], {}).gates == []


def test_late_rows_of_an_accepted_day_need_no_second_acceptance(ingest):
    ingest(FIFTH, through(FIFTH, **{FIFTH: LOG[FIFTH][:100]}), accept_unusual=True)
    assert "were taken in" in ingest(SIXTH, {FIFTH: LOG[FIFTH][:102], SIXTH: LOG[SIXTH]}).warnings[0]


def test_a_storm_on_one_ad_is_named_and_does_not_stop_the_night(ingest):
    storm = pd.DataFrame({"ad_id": ["ad-00120"] * 3000, "click": 1})
    [warning] = ingest(FIFTH, through(FIFTH, **{FIFTH: pd.concat([LOG[FIFTH], storm])})).warnings
    assert re.search(rf"hit ad-00120 \(3,0.. clicks in 3,... impressions on {FIFTH}\)\. ", warning)


@pytest.mark.long
def test_two_thousand_changed_days_are_judged_with_a_handful_of_expectations(ingest):
    days = {
        shift_day(SIXTH, -back): LOG[SIXTH][:2000].assign(click=0 if back % 50 == 9 else LOG[SIXTH].click)
        for back in range(2000)
    }
    manifest = ingest(SIXTH, days)
    assert len(manifest.gates) <= 4 and "were taken in" in manifest.warnings[0]


def broken(today, earlier, **settings):
    return [limit.name for limit in traffic_limits(today, earlier, Gates(**settings)) if not limit.holds]


def test_limits_are_as_wide_as_the_log_varies_and_one_bad_day_does_not_widen_them():
    steady, wild = [Traffic(10_000, 500)] * 4, [Traffic(10_000, clicks) for clicks in (300, 800, 400, 650)]
    assert broken(Traffic(10_000, 1000), wild) == []
    assert broken(Traffic(10_000, 1000), [*steady[1:], Traffic(10_000, 0)]) == ["click rate"]
    assert broken(Traffic(10_000, 5600), [Traffic(10_000, 4400)] * 3) == ["click rate"]


def test_shuffled_labels_keep_the_rate_but_not_which_ads_do_well():
    def day(better):
        return Traffic(10_000, 600, better=Count(5000, better), worse=Count(5000, 600 - better))

    assert broken(day(300), [day(430), day(440), day(450)]) == ["click odds of the better ads over the worse"]
    assert broken(day(410), [day(430), day(440), day(450)]) == []


def test_a_floor_that_was_set_is_the_only_floor():
    usual, poor = [Traffic(10_000, 500, Count(5000, 250))] * 3, Traffic(1500, 15, Count(1000, 10))
    assert broken(poor, usual) == ["impressions", "click rate", "click rate of new ads"]
    assert broken(poor, usual, min_volume_ratio=0.1, min_click_rate_ratio=0.1) == []
    assert broken(Traffic(120_000, 6000), usual, min_volume_ratio=0.01) == []


@pytest.mark.parametrize(("size", "holds"), [(0, False), (70, False), (150, True), (1500, False)])
def test_the_catalogs_size_is_held_to_last_nights(size, holds):
    assert [limit.holds for limit in size_limits("ads", size, [120, 130, 140], Gates())] == [holds]


def test_no_share_limit_exceeds_one():
    assert share_limit("gone", 1000, 1000, usual=0.8, jump=0.25).maximum == pytest.approx(0.9)
    assert share_limit("gone", 5, 5, usual=0.1, jump=0.25).maximum == 1
    assert share_limit("gone", 1000, 1000, usual=0.8, jump=1).holds
