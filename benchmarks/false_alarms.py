"""How many nights and hourly refreshes of real logs the traffic gates would stop: `false_alarms.py DATA`.

DATA holds ml-1m/, kuairand/ and upworthy/. Their counts go through the functions that `ingest` and `refresh` call,
with the default settings. Every day and hour is taken in, as if each stop had been accepted.
"""

import sys
from bisect import bisect_right
from collections import Counter
from dataclasses import replace
from pathlib import Path

import duckdb
import pyarrow.dataset as pads

from gme_pipeline.jobs.days import shift_day
from gme_pipeline.jobs.gates.daily import click_spikes_in, traffic_by_day
from gme_pipeline.jobs.gates.hourly import click_limits, count_hours, is_steady, missing_hours
from gme_pipeline.jobs.gates.traffic import Count, Traffic, day_limits
from gme_pipeline.jobs.gates.usual import BASELINE_DAYS, size_limits
from gme_pipeline.schemas.sections import Gates, SplitSettings
from gme_pipeline.schemas.settings import Settings

RATINGS = "read_csv($data || '/ml-1m/ratings.dat', delim='::', names=['user', 'movie', 'rating', 'second'])"
LOGS = {
    "MovieLens-1M": f"SELECT movie, make_timestamp(second * 1000000), rating >= 4 FROM {RATINGS}",
    "KuaiRand": "SELECT video_id, time, is_click FROM read_parquet($data || '/kuairand/log.parquet')",
    "Upworthy": "SELECT ad_id, time, click FROM read_parquet($data || '/upworthy/log.parquet')",
}
GATES = Gates()
SETTINGS = Settings.model_validate({"impressions": {"path": "log", "ad_id": "ad", "time": "time", "label": "click"}})


def each_part(day: Traffic, change) -> Traffic:
    parts = {name: Count(*change(getattr(day, name))) for name in ("new", "better", "worse")}
    return Traffic(*change(day), **parts)


FAULTS = {
    "inverted labels": lambda day: each_part(day, lambda x: (x.impressions, x.impressions - x.clicks)),
    "doubled clicks": lambda day: each_part(day, lambda x: (x.impressions, min(2 * x.clicks, x.impressions))),
    "ten times the rows": lambda day: each_part(day, lambda x: (10 * x.impressions, 10 * x.clicks)),
    "no clicks on new ads": lambda day: replace(
        day, clicks=day.clicks - day.new.clicks, new=Count(day.new.impressions)
    ),
}


def replay(name: str, query: str, data: Path) -> None:
    counts = duckdb.sql(
        "SELECT time::DATE::TEXT AS day, ad::TEXT ad_id, count(*) _impressions, sum(click::INT)::BIGINT _clicks "
        f"FROM ({query}) log(ad, time, click) GROUP BY ALL",
        params={"data": str(data)},
    ).to_arrow_table()
    rows = duckdb.sql(
        "SELECT ad::TEXT ad_id, make_timestamp(epoch_us(time)) event_time, click::INT AS label "
        f"FROM ({query}) log(ad, time, click)",
        params={"data": str(data)},
    ).to_arrow_table()
    hours = count_hours(rows, SETTINGS)
    spikes = click_spikes_in(pads.dataset(counts), SETTINGS)
    days = traffic_by_day(pads.dataset(counts), spikes, SplitSettings().threshold)
    # None has a catalog with a history, so an ad is in it from its first impression.
    births = sorted(counts.group_by("ad_id").aggregate([("day", "min")])["day_min"].to_pylist())
    stopped, refreshes, causes, caught = 0, 0, Counter[str](), Counter[str]()
    for day in days:
        sizes = [size for back in range(BASELINE_DAYS, -1, -1) if (size := bisect_right(births, shift_day(day, -back)))]
        so_far = {other: days[other] for other in days if other <= day}
        limits = [*day_limits(so_far, day, GATES), *size_limits("ads in the catalog", sizes[-1], sizes[:-1], GATES)]
        broken = {limit.name for limit in limits if not limit.holds}
        rates, gaps = click_limits(hours, day, SETTINGS), missing_hours(hours, day, SETTINGS) * is_steady(hours, day)
        broken |= {f"{limit.name.partition(' from')[0]} of an hour" for limit in rates + gaps}
        stopped += bool(broken)
        refreshes += len(rates)
        causes.update(broken)
        for fault, spoil in FAULTS.items():
            caught[fault] += not all(x.holds for x in day_limits(so_far | {day: spoil(days[day])}, day, GATES))
    print(f"{name}: {len(days):,} nights, {len(spikes)} spikes named")
    print(f"  nights stopped: {stopped} ({stopped / len(days):.1%}) {dict(causes)}")
    print(f"  hourly refreshes stopped: {refreshes} of {24 * len(days):,} ({refreshes / 24 / len(days):.2%})")
    print("  stopped when spoiled:", ", ".join(f"{fault} {caught[fault] / len(days):.0%}" for fault in FAULTS))


if __name__ == "__main__":
    for log in LOGS.items():
        replay(*log, Path(sys.argv[1]))
