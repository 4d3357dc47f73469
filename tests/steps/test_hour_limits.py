"""The limits on single hours, on a synthetic log."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from project import DAYS, Project

from gme_pipeline.jobs.gates.hourly import click_limits, count_hours, hours_by_day, missing_hours
from gme_pipeline.jobs.warehouse.ledger import StoredDay

LAST = DAYS[4]
DRAW, SIZE = np.random.default_rng(0), 20_000
LOG = pd.DataFrame(
    {
        "ad_id": DRAW.integers(40, size=SIZE).astype(str),
        "event_time": pd.Timestamp(DAYS[0], tz="UTC").as_unit("us")
        + pd.to_timedelta(DRAW.integers(5 * 86400, size=SIZE), "s").as_unit("us"),
        "label": (DRAW.random(SIZE) < 0.08).astype(int),
    }
)


def within(start, end):
    return ((LOG.event_time - pd.Timestamp(LAST, tz="UTC")) / pd.Timedelta(hours=1)).between(start, end, "left")


def days_of(rows, settings):
    return {day: StoredDay.from_hours(hours) for day, hours in count_hours(pa.table(rows), settings).items()}


def broken(settings, rows, clicks=None):
    days = hours_by_day(days_of(rows, settings), None if clicks is None else days_of(clicks, settings))
    return [limit.name for limit in (*missing_hours(days, LAST, settings), *click_limits(days, LAST, settings))]


@pytest.fixture
def settings(tmp_path):
    return Project(tmp_path).settings


@pytest.mark.parametrize(
    ("rows", "expected"),
    [
        (LOG, None),
        (LOG.assign(label=LOG.label | (within(3, 4) & (LOG.ad_id == "7"))), None),
        (LOG.assign(label=LOG.label ^ within(3, 4)), "click rate from 03:00"),
        (LOG.assign(label=LOG.label * ~within(5, 7)), "click rate from 05:00"),
        (LOG[~within(12, 24)], "impressions from 12:00 to 24:00"),
        (LOG[~within(9, 10)], "impressions from 09:00 to 10:00"),
    ],
)
def test_a_spoiled_or_missing_hour_is_named(settings, rows, expected):
    assert broken(settings, rows) == ([f"{expected} of {LAST}"] if expected else [])


def test_hours_without_click_files_are_named(settings):
    def clicks(rows):
        return pd.DataFrame({"click_time": rows.event_time[rows.label == 1]})

    assert broken(settings, LOG.assign(label=0), clicks(LOG)) == []
    assert broken(settings, LOG.assign(label=0), clicks(LOG[~within(13, 16)])) == [f"click rate from 13:00 of {LAST}"]


@pytest.mark.parametrize("zone", ["Asia/Kolkata", "America/Los_Angeles"])
def test_hours_are_counted_from_the_zones_midnight(tmp_path, zone):
    local = LOG.event_time.dt.tz_convert(zone)
    expected = LOG.groupby([local.dt.strftime("%F"), local.dt.hour]).label.agg(["size", "sum"])
    days = count_hours(pa.table(LOG), Project(tmp_path, timezone=zone).settings)
    found = {(day, hour): (x.impressions, x.clicks) for day, hours in days.items() for hour, x in hours.items()}
    assert found == {key: tuple(row) for key, row in expected.iterrows()}
