"""Whether what a night takes in is like what the log usually holds."""

from collections.abc import Iterable
from dataclasses import replace

from gme_pipeline.jobs.days import shifted
from gme_pipeline.jobs.gates.daily import Storm, counts_of, named, storms_in, traffic_by_day
from gme_pipeline.jobs.gates.limit import Limit
from gme_pipeline.jobs.gates.traffic import VOLUME, Traffic, day_limits
from gme_pipeline.jobs.gates.usual import LOOK_BACK, size_limits
from gme_pipeline.jobs.runtime.draft import Draft
from gme_pipeline.jobs.runtime.night import Night
from gme_pipeline.jobs.steps.ingest.stored import of_days
from gme_pipeline.jobs.warehouse.history import Slice, as_of, stored_slices
from gme_pipeline.schemas.tables import ADS, DAILY_COUNTS, IMPRESSIONS

MOST_NAMED = 10  # broken limits of other days; any one of them stops the night
SAME_FIGURE = 1.1  # a few late rows move a figure by less than this factor


def judge_days(
    night: Night, draft: Draft, counts: list[Slice], labels: list[Slice], changed: set[str], is_first_load: bool
) -> None:
    """`counts` and `labels` are all slices as they will be after the commit; `changed` the days that differ."""
    labels = [each for each in labels if each.arrived == each.day]  # so that all days have waited as long
    ds, gates, manifests = night.ds, night.settings.gates, night.manifests
    begun = {*manifests.nights()}

    def latest_ingested(nights: Iterable[str]) -> str | None:
        exists = night.warehouse.storage.exists
        return next((each for each in sorted(nights, reverse=True) if exists(manifests.path(each, "ingest"))), None)

    last, newest = latest_ingested(x for x in begun if x < ds), latest_ingested(x for x in begun if x > ds) or ds

    def has_failed(day: str) -> bool:
        return day in begun and manifests.failure(day) is not None

    # A day stored ahead of its night waits for that night, or for the first one that passes over it.
    passed_over = {
        day for day in {each.day for each in counts} if day < ds and (day > last if last else has_failed(day))
    }
    others = sorted({day for day in changed if day <= newest} - {ds} | passed_over, reverse=True)
    horizon, first = newest if changed - {ds} else ds, min([ds, *others])
    days, storms = _traffic(night, as_of(counts + labels, horizon), first)
    if storms := [storm for storm in storms if storm.day in {ds, *others}]:
        draft.findings.warn(f"A storm of clicks hit {named(storms)}. No model learns from those rows.")

    broken = [(day, limit) for day in others for limit in day_limits(days, day, gates) if not limit.holds]
    stored = {}
    if broken:
        before = stored_slices(night.warehouse, DAILY_COUNTS)
        before += of_days(labels, {each.day for each in before})
        stored = _traffic(night, as_of(before, horizon), first)[0]
    refused, noted = list[Limit](), list[Limit]()
    for day, limit in broken:
        if is_first_load:
            is_let_in = not has_failed(day)
        elif day in passed_over:
            is_let_in = False
        elif day in stored:
            is_let_in = _is_no_worse(limit, day_limits(days | {day: stored[day]}, day, gates))
        else:  # the first few rows of a day that earlier nights went without
            is_let_in = limit.name == VOLUME and limit.seen < (limit.minimum or 0) and not has_failed(day)
        (noted if is_let_in else refused).append(replace(limit, name=f"{limit.name} on {day}"))
    if noted:
        figures = "; ".join(f"{limit.name}: {limit.finding}" for limit in noted[:MOST_NAMED])
        draft.findings.warn(f"Earlier days are unusual in {len(noted):,} figures, and were taken in. {figures}.")
    own = day_limits({day: traffic for day, traffic in days.items() if day <= ds}, ds, gates)
    draft.gate.require(IMPRESSIONS, *own, *refused[:MOST_NAMED])


def judge_catalog(night: Night, draft: Draft, files: list[str]) -> None:
    attributes, gates, total = night.settings.ads.attributes, night.settings.gates, draft.findings.rows[ADS.name]
    if night.settings.ads.path:
        earlier = [each.rows[ADS.name] for each in draft.gate.earlier if each.settings["ads"]["path"]]
        draft.gate.require(ADS, *size_limits("ads in the catalog", total, earlier, gates))
    staged = draft.gate.staged(ADS.with_fields(attributes), files)
    filled = staged.figures(*(f"count({staged.quoted(name)})" for name in attributes)) if attributes else ()
    for name, count in zip(attributes, filled, strict=True):
        jump = gates.max_missing_attribute_jump
        draft.gate.require_usual_share(ADS, f"share of ads without {name}", total - count, total, jump)


def _traffic(night: Night, slices: list[Slice], first: str) -> tuple[dict[str, Traffic], list[Storm]]:
    """Of the days from `first` on, and of those that they are compared with."""
    counts, settings = counts_of(night.warehouse, slices), night.settings
    storms = storms_in(counts, settings.gates.max_ad_odds_ratio, bool(settings.impressions.weight))
    return traffic_by_day(counts, storms, settings.split.threshold, shifted(first, -LOOK_BACK - 1)), storms


def _is_no_worse(broken: Limit, before: list[Limit]) -> bool:
    """Whether the stored day, which some night has let in, was as far out."""
    return any(
        was.seen <= broken.seen * SAME_FIGURE
        if broken.seen < (broken.minimum or 0)
        else was.seen * SAME_FIGURE >= broken.seen
        for was in before
        if was.name == broken.name and not was.holds
    )
