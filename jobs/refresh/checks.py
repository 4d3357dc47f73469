"""Checking the hours and days since the night against the night's own limits.

Every refresh checks all of them again, so a window that was refused stays refused until it is corrected or accepted.
"""

from datetime import datetime, timedelta
from typing import NamedTuple

import pyarrow.dataset as pads

from gme_pipeline.jobs.events.engines import DuckEngine
from gme_pipeline.jobs.events.labels import join_clicks
from gme_pipeline.jobs.gates.changes import change_limits
from gme_pipeline.jobs.gates.daily import counts_of, traffic_since
from gme_pipeline.jobs.gates.hourly import click_limits, count_hours, hours_by_day, missing_hours
from gme_pipeline.jobs.gates.limit import Limit
from gme_pipeline.jobs.gates.traffic import day_limits
from gme_pipeline.jobs.refresh.inbox import Arrivals, micros
from gme_pipeline.jobs.runtime.draft import Draft
from gme_pipeline.jobs.runtime.night import Night
from gme_pipeline.jobs.warehouse import duck
from gme_pipeline.jobs.warehouse.accepted import read_accepted
from gme_pipeline.jobs.warehouse.ledger import StoredDay
from gme_pipeline.jobs.warehouse.slices import as_of, stored_slices
from gme_pipeline.schemas.tables import DAILY_COUNTS, LABELS

HOUR = timedelta(hours=1)
WHOLE_DAY_HOURS = 25  # enough for the day on which the clocks go back
COUNTS = "SELECT ad_id, round(sum(%s))::BIGINT, round(sum(%s))::BIGINT, ds FROM {events} GROUP BY ad_id, ds"
# As at night, only the labels that came on their impression's own day count.
SAME_DAY_LABELS = """
SELECT ad_id, 0, count(*), e.ds FROM {labels} l JOIN {events} e USING (ad_id, event_id, event_time)
WHERE l.arrived_ds = e.ds GROUP BY ad_id, e.ds
"""


class TrafficVerdict(NamedTuple):
    """The broken limits on single hours, and those on each whole day."""

    hours: list[Limit]
    days: dict[str, list[Limit]]


def recount_hours(arrivals: Arrivals, since: datetime | None, now: datetime) -> list[Limit]:
    """Bring the inbox's hourly counts up to `now`. Return the broken limits on what corrections took from a day."""
    night = arrivals.night
    ledger = arrivals.inbox.ledger
    settings = night.settings
    midnight = settings.end_of_day(night.ds)
    starts = [file.first for file in arrivals.inbox.events if file.name in arrivals.new_files]
    start = 0 if arrivals.has_lost_rows else min([micros(since or midnight), *starts])
    unchanged_hours = max(timedelta(microseconds=start - micros(midnight)) // HOUR, 0)
    first_hour = midnight + unchanged_hours * HOUR
    first = settings.day_and_hour(first_hour)
    counted = count_hours(arrivals.rows(first_hour, now), settings)
    before = ledger.days
    ledger.days = dict(before)
    for day in counted.keys() | {day for day in before if day >= first[0]}:
        stored_hours = before.get(day, StoredDay()).hours
        unchanged = {hour: counts for hour, counts in stored_hours.items() if (day, hour) < first}
        ledger.days[day] = StoredDay.from_hours(unchanged | counted.get(day, {}))
    days = [day for day in before if day > night.ds and arrivals.has_lost_rows]
    limits = (
        limit
        for day in days
        for limit in change_limits(arrivals.stream.name, day, before, ledger.days[day], settings.gates)
    )
    return [limit for limit in limits if limit.seen < (limit.minimum or 0)]


def check_traffic(night: Night, draft: Draft, streams: list[Arrivals], passed: dict[str, int]) -> TrafficVerdict:
    """Return the limits that the traffic since the night breaks, except those that the user has accepted.

    `passed` has the size of each whole day that met its limits, so that not every refresh checks it. It is updated.
    """
    settings = night.settings
    hours = hours_by_day(*(arrivals.inbox.ledger.days for arrivals in streams))
    last_day, last_hour = settings.day_and_hour(min(arrivals.inbox.watermark for arrivals in streams))
    accepted = read_accepted(night.warehouse)
    verdict = TrafficVerdict([], {})
    for day in sorted(day for day in hours if day > night.ds):
        failure = night.manifests.failure(day)
        is_refused = bool(failure and failure.step == "ingest")
        ingested = night.manifests.get(day, "ingest")
        if ingested and not is_refused and ingested.started_at >= settings.end_of_day(day):
            continue
        if day < last_day:
            complete_hours = WHOLE_DAY_HOURS
        elif day == last_day:
            complete_hours = last_hour
        else:
            complete_hours = 0
        # Labels that come with their impressions can be checked in an hour that is not over.
        limits = click_limits(hours, day, settings, complete_hours if settings.clicks else WHOLE_DAY_HOURS)
        verdict.hours.extend(limit for limit in limits if limit.name not in accepted)
        # Nothing wrong is learned from an hour that is missing, so it holds up only its night.
        for limit in missing_hours(hours, day, settings, complete_hours):
            draft.findings.warn(f"The log has no {limit.name}.")
        size = round(sum(hour.impressions + hour.clicks for hour in hours[day].values()))
        if (day < last_day or is_refused) and passed.get(day) != size:
            broken = [
                limit for limit in _day_limits(night, streams, day) if not limit.holds and limit.name not in accepted
            ]
            if broken:
                verdict.days[day] = broken
            elif day < last_day:
                passed[day] = size
    return verdict


def _day_limits(night: Night, streams: list[Arrivals], day: str) -> list[Limit]:
    """Return the limits that a night would put on the traffic of `day`, with the inbox's events counted in."""
    settings = night.settings
    log, *clicks = streams
    until = settings.end_of_day(day)
    query = COUNTS % (("_impressions", "_clicks") if settings.impressions.totals else ("1", "label"))
    with duck.connect() as connection:
        engine = DuckEngine(connection, "day")
        engine.register("events", log.rows(until=until))
        if settings.clicks:
            engine.register("all_clicks", clicks[0].rows(until=until))
            engine.define("clicks", "SELECT event_id, click_time, ds AS arrived_ds FROM {all_clicks}")
            engine.define("shown", "SELECT *, ds AS arrived_ds FROM {events}")
            join_clicks(engine, settings.clicks.window_days)
            query += f" UNION ALL {SAME_DAY_LABELS}"
        recent = engine.relation(query).to_arrow_table()
    slices = stored_slices(night.warehouse, DAILY_COUNTS)
    slices += [part for part in stored_slices(night.warehouse, LABELS) if settings.clicks and part.arrived == part.day]
    stored = counts_of(night.warehouse, as_of(slices, night.ds))
    recent = recent.rename_columns(stored.schema.names).cast(stored.schema)
    traffic, _ = traffic_since(pads.dataset([stored, pads.dataset(recent)]), settings, day)
    limits = day_limits(traffic, day, settings.gates)
    return [limit.of_day(day) for limit in limits]
