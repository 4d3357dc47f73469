"""Checks that what a night loads resembles what the log usually holds."""

from collections.abc import Iterable
from typing import NamedTuple

from gme_pipeline.jobs.gates.daily import counts_of, describe_spikes, traffic_since
from gme_pipeline.jobs.gates.hourly import click_limits, is_steady, missing_hours
from gme_pipeline.jobs.gates.limit import Limit
from gme_pipeline.jobs.gates.traffic import VOLUME, Traffic, day_limits
from gme_pipeline.jobs.gates.usual import size_limits
from gme_pipeline.jobs.runtime.draft import Draft
from gme_pipeline.jobs.runtime.night import Night
from gme_pipeline.jobs.steps.ingest.stored import files_of_days
from gme_pipeline.jobs.warehouse.accepted import read_accepted
from gme_pipeline.jobs.warehouse.day_files import DayFile, as_of
from gme_pipeline.jobs.warehouse.ledger import Hours
from gme_pipeline.schemas.tables import ADS, IMPRESSIONS

MOST_NAMED = 10  # the most broken limits of other days that a message names; any one of them stops the night
LATE_ROWS_FACTOR = 1.1  # a few late rows move a day's metric by less than this factor


class LogDays(NamedTuple):
    """The log's daily counts, and its totals by day and hour."""

    counts: list[DayFile]
    hours: dict[str, Hours]


def check_days(
    night: Night, draft: Draft, before: LogDays, after: LogDays, labels: list[DayFile], changed: set[str]
) -> None:
    """Check the traffic of the night's own day, of the changed days, and of the days that no night has checked.

    `before` is the log as it is stored. `after` and `labels` are as they will be after the commit. `changed` has the
    days whose rows differ.

    A broken limit stops the night, unless an operator has accepted it. For a day other than the night's own it may be
    only a warning: in the history that the first load brings, or if this load has not made that day worse.
    """
    # Only labels that arrived on their own day count, so that all days have waited equally long for theirs.
    labels = [day_file for day_file in labels if day_file.is_on_time]
    ds = night.ds
    settings = night.settings
    manifests = night.manifests
    begun_nights = {*manifests.nights()}

    def latest_ingested(nights: Iterable[str]) -> str | None:
        exists = night.warehouse.storage.exists
        return next((day for day in sorted(nights, reverse=True) if exists(manifests.path(day, "ingest"))), None)

    previous_night = latest_ingested(day for day in begun_nights if day < ds)
    newest_night = latest_ingested(day for day in begun_nights if day > ds) or ds

    def has_failed(day: str) -> bool:
        return day in begun_nights and manifests.failure(day) is not None

    # A day that was stored ahead of its night is checked by that night. If that night is skipped, the next one does it.
    earlier_days = {day_file.day for day_file in after.counts if day_file.day < ds}
    if previous_night:
        skipped_days = {day for day in earlier_days if day > previous_night}
    else:
        skipped_days = {day for day in earlier_days if has_failed(day)}
    due_days = {day for day in changed if day <= newest_night}
    other_days = sorted((due_days - {ds}) | skipped_days, reverse=True)
    # A change to another day may have arrived after this night, so it shows only as of the newest one.
    as_of_night = newest_night if changed - {ds} else ds
    checked_days = {ds, *other_days}
    first_day = min(checked_days)
    counts = counts_of(night.warehouse, as_of(after.counts + labels, as_of_night))
    traffic_by_day, spikes = traffic_since(counts, settings, first_day)
    spikes = [spike for spike in spikes if spike.day in checked_days]
    if spikes:
        draft.findings.warn(f"A spike of clicks hit {describe_spikes(spikes)}. No model learns from those rows.")
    accepted = read_accepted(night.warehouse)

    def hour_limits(log: LogDays, day: str) -> list[Limit]:
        """Return the day's broken hourly limits. Empty hours count only in a log whose hourly volume is steady."""
        gaps = missing_hours(log.hours, day, settings) if is_steady(log.hours, day) else []
        return gaps + click_limits(log.hours, day, settings)

    def broken_limits(traffic: dict[str, Traffic], log: LogDays, day: str) -> list[Limit]:
        limits = [limit.of_day(day) for limit in day_limits(traffic, day, settings.gates)] + hour_limits(log, day)
        return [limit for limit in limits if not limit.holds and limit.name not in accepted]

    broken = [(day, limit) for day in other_days for limit in broken_limits(traffic_by_day, after, day)]
    stored_traffic: dict[str, Traffic] = {}  # as it was before this load
    if broken:
        day_files = before.counts + files_of_days(labels, {day_file.day for day_file in before.counts})
        stored_traffic, _ = traffic_since(
            counts_of(night.warehouse, as_of(day_files, as_of_night)), settings, first_day
        )
    refused: list[Limit] = []
    tolerated: list[Limit] = []
    for day, limit in broken:
        if not before.counts:  # the first load, which brings the log's history
            is_tolerated = not has_failed(day)
        elif day in skipped_days:
            is_tolerated = False
        elif day in stored_traffic:
            with_stored_hours = LogDays(counts=[], hours=after.hours | {day: before.hours.get(day, {})})
            with_stored_traffic = traffic_by_day | {day: stored_traffic[day]}
            broken_before = broken_limits(with_stored_traffic, with_stored_hours, day)
            is_tolerated = _is_no_worse(limit, broken_before)
        else:  # the first few rows of a day that earlier nights went without
            has_too_few_rows = limit.name.startswith(VOLUME) and limit.is_too_low
            is_tolerated = has_too_few_rows and not has_failed(day)
        if is_tolerated:
            tolerated.append(limit)
        else:
            refused.append(limit)
    if tolerated:
        figures = "; ".join(f"{limit.name}: {limit.finding}" for limit in tolerated[:MOST_NAMED])
        draft.findings.warn(f"Earlier days are unusual in {len(tolerated):,} figures, and were taken in. {figures}.")
    if not is_steady(after.hours, ds):  # in a steady log, a gap is a broken limit instead
        for gap in missing_hours(after.hours, ds, settings):
            draft.findings.warn(f"The log has no {gap.name}.")
    own_limits = day_limits({day: traffic for day, traffic in traffic_by_day.items() if day <= ds}, ds, settings.gates)
    own_limits = [limit for limit in own_limits if limit.of_day(ds).name not in accepted]
    own_limits += [limit for limit in hour_limits(after, ds) if limit.name not in accepted]
    draft.gate.require(IMPRESSIONS, *own_limits, *refused[:MOST_NAMED])


def check_catalog(night: Night, draft: Draft, files: list[str]) -> None:
    """Check the catalog's size, and the share of ads that lack each attribute, against earlier nights."""
    attributes = night.settings.ads.attributes
    gates = night.settings.gates
    total = draft.findings.rows[ADS.name]
    if night.settings.ads.path:
        earlier_sizes = [manifest.rows[ADS.name] for manifest in draft.gate.earlier if manifest.settings["ads"]["path"]]
        draft.gate.require(ADS, *size_limits("ads in the catalog", total, earlier_sizes, gates))
    staged = draft.gate.staged(ADS.with_fields(attributes), files)
    non_null_counts = staged.aggregate(*(f"count({staged.quoted(name)})" for name in attributes)) if attributes else ()
    for name, count in zip(attributes, non_null_counts, strict=True):
        max_rise = gates.max_missing_attribute_jump
        draft.gate.require_usual_share(ADS, f"share of ads without {name}", total - count, total, max_rise)


def _is_no_worse(broken: Limit, before: list[Limit]) -> bool:
    """Tell whether the stored day, which an earlier night admitted, was already as far outside this limit.

    `before` has the limits that the stored day broke. Any gap in its hours excuses a gap now, because late rows may cut
    one in two.
    """
    gap_prefix = f"{VOLUME} from"  # a gap's limit is named like "impressions from 02:00 to 05:00 of DAY"
    if broken.name.startswith(gap_prefix):
        return any(limit.name.startswith(gap_prefix) for limit in before)
    earlier_values = [limit.observed for limit in before if limit.name == broken.name]
    if broken.is_too_low:
        return any(value <= broken.observed * LATE_ROWS_FACTOR for value in earlier_values)
    return any(value * LATE_ROWS_FACTOR >= broken.observed for value in earlier_values)
