"""Whether what a night takes in is like what the log usually holds."""

from collections.abc import Iterable
from typing import NamedTuple

from gme_pipeline.jobs.gates.daily import counts_of, describe_spikes, traffic_since
from gme_pipeline.jobs.gates.hourly import click_limits, is_steady, missing_hours
from gme_pipeline.jobs.gates.limit import Limit
from gme_pipeline.jobs.gates.traffic import VOLUME, Traffic, day_limits
from gme_pipeline.jobs.gates.usual import size_limits
from gme_pipeline.jobs.runtime.draft import Draft
from gme_pipeline.jobs.runtime.night import Night
from gme_pipeline.jobs.steps.ingest.stored import of_days
from gme_pipeline.jobs.warehouse.accepted import read_accepted
from gme_pipeline.jobs.warehouse.history import Slice, as_of
from gme_pipeline.jobs.warehouse.ledger import Hours
from gme_pipeline.schemas.tables import ADS, IMPRESSIONS

MOST_NAMED = 10  # broken limits of other days; any one of them stops the night
SAME_FIGURE = 1.1  # a few late rows move a figure by less than this factor


class LogDays(NamedTuple):
    counts: list[Slice]
    hours: dict[str, Hours]


def check_days(
    night: Night, draft: Draft, before: LogDays, after: LogDays, labels: list[Slice], changed: set[str]
) -> None:
    """`after` and `labels` are as they will be after the commit. `changed` are the days that differ."""
    labels = [each for each in labels if each.arrived == each.day]  # so that all days have waited as long
    ds, settings, manifests = night.ds, night.settings, night.manifests
    begun = {*manifests.nights()}

    def latest_ingested(nights: Iterable[str]) -> str | None:
        exists = night.warehouse.storage.exists
        return next((each for each in sorted(nights, reverse=True) if exists(manifests.path(each, "ingest"))), None)

    last, newest = latest_ingested(x for x in begun if x < ds), latest_ingested(x for x in begun if x > ds) or ds

    def has_failed(day: str) -> bool:
        return day in begun and manifests.failure(day) is not None

    # A day stored ahead of its night waits for that night, or for the first one that passes over it.
    passed_over = {
        day for day in {each.day for each in after.counts} if day < ds and (day > last if last else has_failed(day))
    }
    others = sorted({day for day in changed if day <= newest} - {ds} | passed_over, reverse=True)
    horizon, first = newest if changed - {ds} else ds, min([ds, *others])
    days, storms = traffic_since(counts_of(night.warehouse, as_of(after.counts + labels, horizon)), settings, first)
    if storms := [storm for storm in storms if storm.day in {ds, *others}]:
        draft.findings.warn(f"A storm of clicks hit {describe_spikes(storms)}. No model learns from those rows.")
    accepted = read_accepted(night.warehouse)

    def hour_limits(log: LogDays, day: str) -> list[Limit]:
        gaps = missing_hours(log.hours, day, settings) if is_steady(log.hours, day) else []
        return gaps + click_limits(log.hours, day, settings)

    def broken_limits(traffic: dict[str, Traffic], log: LogDays, day: str) -> list[Limit]:
        limits = [limit.of_day(day) for limit in day_limits(traffic, day, settings.gates)] + hour_limits(log, day)
        return [limit for limit in limits if not limit.holds and limit.name not in accepted]

    broken = [(day, limit) for day in others for limit in broken_limits(days, after, day)]
    stored: dict[str, Traffic] = {}
    if broken:
        slices = before.counts + of_days(labels, {part.day for part in before.counts})
        stored, _ = traffic_since(counts_of(night.warehouse, as_of(slices, horizon)), settings, first)
    refused, noted = list[Limit](), list[Limit]()
    for day, limit in broken:
        if not before.counts:
            is_let_in = not has_failed(day)
        elif day in passed_over:
            is_let_in = False
        elif day in stored:
            old_hours = LogDays([], after.hours | {day: before.hours.get(day, {})})
            is_let_in = _is_no_worse(limit, broken_limits(days | {day: stored[day]}, old_hours, day))
        else:  # the first few rows of a day that earlier nights went without
            is_let_in = limit.name.startswith(VOLUME) and limit.seen < (limit.minimum or 0) and not has_failed(day)
        (noted if is_let_in else refused).append(limit)
    if noted:
        figures = "; ".join(f"{limit.name}: {limit.finding}" for limit in noted[:MOST_NAMED])
        draft.findings.warn(f"Earlier days are unusual in {len(noted):,} figures, and were taken in. {figures}.")
    for gap in [] if is_steady(after.hours, ds) else missing_hours(after.hours, ds, settings):
        draft.findings.warn(f"The log has no {gap.name}.")
    own = day_limits({day: traffic for day, traffic in days.items() if day <= ds}, ds, settings.gates)
    own = [limit for limit in own if limit.of_day(ds).name not in accepted]
    own += [limit for limit in hour_limits(after, ds) if limit.name not in accepted]
    draft.gate.require(IMPRESSIONS, *own, *refused[:MOST_NAMED])


def check_catalog(night: Night, draft: Draft, files: list[str]) -> None:
    attributes, gates, total = night.settings.ads.attributes, night.settings.gates, draft.findings.rows[ADS.name]
    if night.settings.ads.path:
        earlier = [each.rows[ADS.name] for each in draft.gate.earlier if each.settings["ads"]["path"]]
        draft.gate.require(ADS, *size_limits("ads in the catalog", total, earlier, gates))
    staged = draft.gate.staged(ADS.with_fields(attributes), files)
    filled = staged.figures(*(f"count({staged.quoted(name)})" for name in attributes)) if attributes else ()
    for name, count in zip(attributes, filled, strict=True):
        jump = gates.max_missing_attribute_jump
        draft.gate.require_usual_share(ADS, f"share of ads without {name}", total - count, total, jump)


def _is_no_worse(broken: Limit, before: list[Limit]) -> bool:
    """Tell whether the stored day, which some night has let in, was as far out. Late rows may cut a gap in two."""
    if broken.name.startswith(f"{VOLUME} from"):
        return any(was.name.startswith(f"{VOLUME} from") for was in before)
    figures = [was.seen for was in before if was.name == broken.name]
    if broken.seen < (broken.minimum or 0):
        return any(figure <= broken.seen * SAME_FIGURE for figure in figures)
    return any(figure * SAME_FIGURE >= broken.seen for figure in figures)
