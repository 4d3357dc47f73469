"""Changes to stored days: how large they may be, and keeping what they replace for `gme restore`."""

from statistics import median

from gme_pipeline.jobs.days import shifted
from gme_pipeline.jobs.gates.limit import Limit
from gme_pipeline.jobs.gates.usual import FEWEST_CASES, LOOK_BACK
from gme_pipeline.jobs.runtime.draft import Draft
from gme_pipeline.jobs.runtime.night import Night
from gme_pipeline.jobs.steps.ingest.intake import Intake
from gme_pipeline.jobs.steps.ingest.selection import Selection
from gme_pipeline.jobs.steps.ingest.stored import Stored, of_days
from gme_pipeline.jobs.warehouse.history import RECORD, REPLACED, Correction
from gme_pipeline.jobs.warehouse.ledger import StoredDay
from gme_pipeline.jobs.warehouse.staging import Staging
from gme_pipeline.schemas.tables import IMPRESSIONS

SHOWN_LIMITS = 6  # the failed ones first
MOST_GROWTH = 1.5  # a day that was read twice has grown by 2
USUAL_MARGIN = 1.25  # but a day that came in part may grow to about the size of its neighbors


def settle_days(night: Night, draft: Draft, selection: Selection, stored: Stored, intake: Intake) -> set[str]:
    """Counts, gates and records every change to a stored day. Returns the days whose rows differ."""
    load, before, request = intake.load, selection.ledger.days, selection.request
    touched = {day for day, _ in stored.listings().items() ^ intake.stored.listings().items()} | {*request.untracked}
    after = intake.stored.described(night.warehouse, touched)
    load.ledger.days = {day: each for day, each in before.items() if day not in touched} | after
    # Until the ledger describes a day, its counts do.
    before = stored.described(night.warehouse, request.untracked.keys() - before.keys()) | before
    changed = {day for day in touched if day in intake.removed or _totals(before.get(day)) != _totals(after.get(day))}
    most_removed = night.settings.gates.max_removed_share
    limits = [
        _change_limits(day, before, after.get(day), most_removed, not request.remap) for day in changed & {*before}
    ]
    furthest = sorted((limit for pair in limits for limit in pair), key=lambda limit: (_holds(limit), limit.name))
    draft.gate.require(IMPRESSIONS, *furthest[:SHOWN_LIMITS])

    for day in sorted(intake.removed.keys() & (load.corrected if request.remap else intake.removed.keys())):
        parts = {
            each.part.key: each.part.key
            for each in load.deliveries
            if each.day == day and each.part.key in load.successors
        }
        heir = next(iter(parts), None)
        parts |= {key: heir or key for key, of_day in load.replaced.items() if of_day == day and key not in parts}
        correction = Correction(
            night=selection.through, mapping_key=selection.ledger.mapping_key, ledger=load.ledger.since, parts=parts
        )
        keep_replaced(draft.staging, stored, day, load.ledger.loads, correction)
        draft.findings.counts["removed"] += intake.removed[day]
        draft.findings.warn(
            f"A correction removed or changed {intake.removed[day]:,} stored impressions of {day}. "
            f"`gme restore --date {day}` brings them back."
        )
    for path in load.left_behind:
        draft.findings.warn(f"{path} no longer has some days that it had. Their stored impressions stay.")
    return changed


def keep_replaced(staging: Staging, stored: Stored, day: str, load: int, correction: Correction) -> None:
    warehouse = staging.warehouse
    folder = staging.stage(f"{warehouse.partition(REPLACED, day)}/load-{load:08}")
    for name, slices in (("impressions", stored.impressions), ("origins", stored.origins)):
        for each in of_days(slices, [day]):
            warehouse.storage.copy(each.path, f"{folder}/{name}/{each.name}")
    warehouse.storage.write_text(f"{folder}/{RECORD}", correction.model_dump_json())


def _change_limits(
    day: str, before: dict[str, StoredDay], now: StoredDay | None, most_removed: float, same_labels: bool
) -> list[Limit]:
    """For a day that was stored already. They are `usual` limits, which an operator may accept."""
    was, impressions, clicks = before[day], now.impressions if now else 0, now.clicks if now else 0
    nearby = (before.get(shifted(day, days)) for days in range(-LOOK_BACK // 2, LOOK_BACK // 2 + 1))
    most = max(MOST_GROWTH * was.impressions, USUAL_MARGIN * median(each.impressions for each in nearby if each))

    def fewest(count: int) -> float:
        return max(count - max(most_removed * count, FEWEST_CASES), 0)

    least = max(fewest(was.impressions), min(was.impressions, most_removed < 1))
    limits = [Limit(f"impressions stored for {day}", impressions, least, most + FEWEST_CASES, usual=was.impressions)]
    return limits + [Limit(f"clicks stored for {day}", clicks, fewest(was.clicks), usual=was.clicks)] * same_labels


def _totals(day: StoredDay | None) -> tuple[int, int]:
    return (day.impressions, day.clicks) if day else (0, 0)


def _holds(limit: Limit) -> bool:
    return (limit.minimum or 0) <= limit.seen <= (limit.maximum or limit.seen)
