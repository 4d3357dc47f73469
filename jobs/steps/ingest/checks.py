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
from gme_pipeline.jobs.steps.ingest.stored import slices_of_days
from gme_pipeline.jobs.warehouse.accepted import read_accepted
from gme_pipeline.jobs.warehouse.ledger import Hours
from gme_pipeline.jobs.warehouse.slices import Slice, as_of
from gme_pipeline.schemas.tables import ADS, IMPRESSIONS

MOST_NAMED = 10  # the most broken limits of other days that a message names; any one of them stops the night
SAME_FIGURE = 1.1  # a few late rows move a figure by less than this factor


class LogDays(NamedTuple):
    """The log's daily counts, and its totals by day and hour."""

    counts: list[Slice]
    hours: dict[str, Hours]


def check_days(
    night: Night, draft: Draft, before: LogDays, after: LogDays, labels: list[Slice], changed: set[str]
) -> None:
    """Check the traffic of the night's own day, of the changed days, and of the days that no night has checked.

    `after` and `labels` are as they will be after the commit. `changed` has the days whose rows differ.
    """
    # Only labels that arrived on their own day count, so that all days have waited equally long for theirs.
    labels = [part for part in labels if part.arrived == part.day]
    ds = night.ds
    settings = night.settings
    manifests = night.manifests
    begun = {*manifests.nights()}

    def latest_ingested(nights: Iterable[str]) -> str | None:
        exists = night.warehouse.storage.exists
        return next((day for day in sorted(nights, reverse=True) if exists(manifests.path(day, "ingest"))), None)

    previous_night = latest_ingested(day for day in begun if day < ds)
    newest_night = latest_ingested(day for day in begun if day > ds) or ds

    def has_failed(day: str) -> bool:
        return day in begun and manifests.failure(day) is not None

    # A day stored ahead of its night waits for that night, or for the first one that passes over it.
    earlier_days = {part.day for part in after.counts if part.day < ds}
    if previous_night:
        passed_over = {day for day in earlier_days if day > previous_night}
    else:
        passed_over = {day for day in earlier_days if has_failed(day)}
    due_days = {day for day in changed if day <= newest_night}
    other_days = sorted((due_days - {ds}) | passed_over, reverse=True)
    horizon = newest_night if changed - {ds} else ds
    checked_days = {ds, *other_days}
    first = min(checked_days)
    days, spikes = traffic_since(counts_of(night.warehouse, as_of(after.counts + labels, horizon)), settings, first)
    spikes = [spike for spike in spikes if spike.day in checked_days]
    if spikes:
        draft.findings.warn(f"A spike of clicks hit {describe_spikes(spikes)}. No model learns from those rows.")
    accepted = read_accepted(night.warehouse)

    def hour_limits(log: LogDays, day: str) -> list[Limit]:
        gaps = missing_hours(log.hours, day, settings) if is_steady(log.hours, day) else []
        return gaps + click_limits(log.hours, day, settings)

    def broken_limits(traffic: dict[str, Traffic], log: LogDays, day: str) -> list[Limit]:
        limits = [limit.of_day(day) for limit in day_limits(traffic, day, settings.gates)] + hour_limits(log, day)
        return [limit for limit in limits if not limit.holds and limit.name not in accepted]

    broken = [(day, limit) for day in other_days for limit in broken_limits(days, after, day)]
    stored_traffic: dict[str, Traffic] = {}
    if broken:
        slices = before.counts + slices_of_days(labels, {part.day for part in before.counts})
        stored_traffic, _ = traffic_since(counts_of(night.warehouse, as_of(slices, horizon)), settings, first)
    refused: list[Limit] = []
    tolerated: list[Limit] = []
    for day, limit in broken:
        if not before.counts:
            is_tolerated = not has_failed(day)
        elif day in passed_over:
            is_tolerated = False
        elif day in stored_traffic:
            old_hours = LogDays([], after.hours | {day: before.hours.get(day, {})})
            is_tolerated = _is_no_worse(limit, broken_limits(days | {day: stored_traffic[day]}, old_hours, day))
        else:  # the first few rows of a day that earlier nights went without
            is_tolerated = limit.name.startswith(VOLUME) and limit.seen < (limit.minimum or 0) and not has_failed(day)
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
    own_limits = day_limits({day: traffic for day, traffic in days.items() if day <= ds}, ds, settings.gates)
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
    filled = staged.figures(*(f"count({staged.quoted(name)})" for name in attributes)) if attributes else ()
    for name, count in zip(attributes, filled, strict=True):
        jump = gates.max_missing_attribute_jump
        draft.gate.require_usual_share(ADS, f"share of ads without {name}", total - count, total, jump)


def _is_no_worse(broken: Limit, before: list[Limit]) -> bool:
    """Tell whether the stored day, which an earlier night admitted, was already as far outside this limit.

    Any gap in the stored day's hours excuses a gap now, because late rows may cut one in two.
    """
    if broken.name.startswith(f"{VOLUME} from"):
        return any(limit.name.startswith(f"{VOLUME} from") for limit in before)
    figures = [limit.seen for limit in before if limit.name == broken.name]
    if broken.seen < (broken.minimum or 0):
        return any(figure <= broken.seen * SAME_FIGURE for figure in figures)
    return any(figure * SAME_FIGURE >= broken.seen for figure in figures)
