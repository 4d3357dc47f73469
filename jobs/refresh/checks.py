"""Checking the hours and days since the night against the night's own limits.

A broken limit fails the whole refresh. Every refresh checks all hours and days again, so they keep failing until the
log is corrected or an operator accepts the failure.

An `Arrivals` holds one stream's inbox. `streams` has that of the impressions, and then that of the clicks if they come
in files of their own. A watermark is the time up to which a stream is complete.
"""

from datetime import datetime, timedelta
from typing import NamedTuple

import pyarrow.dataset as pads

from gme_pipeline.jobs.days import WHOLE_DAY_HOURS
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
from gme_pipeline.jobs.warehouse.day_files import as_of, stored_day_files
from gme_pipeline.jobs.warehouse.ledger import StoredDay
from gme_pipeline.schemas.tables import DAILY_COUNTS, LABELS

HOUR = timedelta(hours=1)
# The inbox's events as rows of `daily_counts`. The parameters are a row's impressions and its clicks.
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
    """Bring the inbox's hourly counts up to `now`, and return the limits broken by days that lost too many events.

    `since` is the time of the last refresh, if any. Only the hours from then, or from the earliest new event if that
    is earlier, are counted again. All are if a revised file has removed or replaced a stored event.
    """
    night = arrivals.night
    ledger = arrivals.inbox.ledger
    settings = night.settings
    midnight = night.end_of_day
    new_file_starts = [file.first for file in arrivals.inbox.events if file.name in arrivals.new_files]
    changed_from_micros = 0 if arrivals.has_lost_rows else min([micros(since or midnight), *new_file_starts])
    unchanged_hours = max(timedelta(microseconds=changed_from_micros - micros(midnight)) // HOUR, 0)
    recount_from = midnight + unchanged_hours * HOUR
    first_day, first_hour = settings.day_and_hour(recount_from)
    counted = count_hours(arrivals.rows(recount_from, now), settings)
    before = ledger.days
    ledger.days = dict(before)
    for day in counted.keys() | {day for day in before if day >= first_day}:
        stored_hours = before.get(day, StoredDay()).hours
        unchanged = {hour: counts for hour, counts in stored_hours.items() if (day, hour) < (first_day, first_hour)}
        ledger.days[day] = StoredDay.from_hours(unchanged | counted.get(day, {}))
    days = [day for day in before if day > night.ds and arrivals.has_lost_rows]
    limits = (
        limit
        for day in days
        for limit in change_limits(arrivals.stream.name, day, before, ledger.days[day], settings.gates)
    )
    # Only the floors apply, since a day that is still coming in may grow by any amount.
    return [limit for limit in limits if limit.is_too_low]


def check_traffic(night: Night, draft: Draft, streams: list[Arrivals], passed: dict[str, int]) -> TrafficVerdict:
    """Return the limits that the traffic since the night breaks, except those that the user has accepted.

    `passed` has the impressions plus clicks of each whole day that met its limits, and is updated. Such a day's limits
    are checked again only if that sum changes.
    """
    settings = night.settings
    hours = hours_by_day(*(arrivals.inbox.ledger.days for arrivals in streams))
    watermark = min(arrivals.inbox.watermark for arrivals in streams)
    last_day, last_hour = settings.day_and_hour(watermark)
    accepted = read_accepted(night.warehouse)
    verdict = TrafficVerdict(hours=[], days={})
    for day in sorted(day for day in hours if day > night.ds):
        failure = night.manifests.failure(day)
        ingest_failed = bool(failure and failure.step == "ingest")
        ingested = night.manifests.get(day, "ingest")
        if ingested and not ingest_failed and ingested.started_at >= settings.end_of_day(day):
            continue  # the whole day has passed the gates of its own night, which is not published yet
        if day < last_day:
            complete_hours = WHOLE_DAY_HOURS
        elif day == last_day:
            complete_hours = last_hour
        else:
            complete_hours = 0
        # Labels that come with their impressions can be checked in an hour that is not over.
        limits = click_limits(hours, day, settings, complete_hours if settings.clicks else WHOLE_DAY_HOURS)
        verdict.hours.extend(limit for limit in limits if limit.name not in accepted)
        # Nothing wrong is learned from an hour that is missing, so a refresh only warns of it.
        for limit in missing_hours(hours, day, settings, complete_hours):
            draft.findings.warn(f"The log has no {limit.name}.")
        size = round(sum(hour.impressions + hour.clicks for hour in hours[day].values()))
        # A day that its own night refused counts as whole, so that a refresh does not learn from it either.
        if (day < last_day or ingest_failed) and passed.get(day) != size:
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
    impressions, *clicks = streams
    until = settings.end_of_day(day)
    query = COUNTS % (("_impressions", "_clicks") if settings.impressions.totals else ("1", "label"))
    with duck.connect() as connection:
        engine = DuckEngine(connection, "day")
        engine.register("events", impressions.rows(until=until))
        if settings.clicks:
            engine.register("all_clicks", clicks[0].rows(until=until))
            engine.define("clicks", "SELECT event_id, click_time, ds AS arrived_ds FROM {all_clicks}")
            engine.define("shown", "SELECT *, ds AS arrived_ds FROM {events}")
            join_clicks(engine, settings.clicks.window_days)
            query += f" UNION ALL {SAME_DAY_LABELS}"
        recent = engine.relation(query).to_arrow_table()
    day_files = stored_day_files(night.warehouse, DAILY_COUNTS)
    day_files += [file for file in stored_day_files(night.warehouse, LABELS) if settings.clicks and file.is_on_time]
    stored = counts_of(night.warehouse, as_of(day_files, night.ds))
    recent = recent.rename_columns(stored.schema.names).cast(stored.schema)
    traffic, _ = traffic_since(pads.dataset([stored, pads.dataset(recent)]), settings, day)
    limits = day_limits(traffic, day, settings.gates)
    return [limit.of_day(day) for limit in limits]
