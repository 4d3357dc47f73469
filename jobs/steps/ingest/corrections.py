"""Recording and gating each change to a stored day, and keeping what it replaces for `gme restore`."""

from gme_pipeline.jobs.gates.changes import change_limits
from gme_pipeline.jobs.runtime.draft import Draft
from gme_pipeline.jobs.runtime.night import Night
from gme_pipeline.jobs.steps.ingest.intake import StreamLoad
from gme_pipeline.jobs.steps.ingest.stored import StreamFiles, slices_of_days
from gme_pipeline.jobs.warehouse.ledger import StoredDay
from gme_pipeline.jobs.warehouse.slices import RECORD, REPLACED, Correction
from gme_pipeline.jobs.warehouse.staging import Staging

SHOWN_LIMITS = 6  # the most limits that are reported, the failed ones first


def record_changes(night: Night, draft: Draft, intake: StreamLoad) -> set[str]:
    """Update the ledger's days, check each change to a stored day, and return the days whose rows differ."""
    load = intake.load
    stream = intake.before.stream
    plan = load.plan
    request = plan.selection.request
    before = plan.selection.ledger.days
    differing_digests = intake.before.day_digests().items() ^ intake.after.day_digests().items()
    touched = {day for day, _ in differing_digests} | request.untracked
    intake.after.record(night.warehouse, load.ledger, touched)
    after = load.ledger.days
    # Until the ledger describes a day, its files do.
    before = intake.before.ledger_days(night.warehouse, request.untracked - before.keys()) | before
    changed = {day for day in touched if day in load.removed or _totals(before.get(day)) != _totals(after.get(day))}
    limits = [
        limit
        for day in changed & before.keys()
        for limit in change_limits(stream.name, day, before, after.get(day), night.settings.gates, not request.remap)
    ]
    limits.sort(key=lambda limit: (limit.holds, limit.name))
    draft.gate.require(stream.table, *limits[:SHOWN_LIMITS])

    for day in sorted(load.removed):
        if request.remap and day not in plan.corrected:
            continue
        replacing_parts = [
            delivery.part.key for delivery in plan.deliveries if delivery.day == day and delivery.corrects
        ]
        if day in load.superseded:
            replacing_parts = [delivery.part.key for delivery in plan.deliveries if delivery.day == day]
        # If no file has taken the rows' place, those that a restore brings back get a part that no file has.
        replacing_parts = replacing_parts or [-plan.number]
        correction = Correction(
            night=plan.selection.through,
            mapping_key=plan.selection.ledger.mapping_key,
            ledger=load.ledger.since,
            parts=dict(zip(replacing_parts, replacing_parts, strict=True)),
            stream=stream.name,
        )
        keep_replaced(draft.staging, intake.before, day, correction)
        intake.counts["removed"] += load.removed[day]
        draft.findings.warn(
            f"A correction removed or changed {load.removed[day]:,} stored {stream.name} of {day}. "
            f"`gme restore --date {day}` brings them back."
        )
    for path in plan.left_behind:
        draft.findings.warn(f"{path} no longer has some days that it had. Their stored {stream.name} stay.")
    return changed


def keep_replaced(staging: Staging, stored: StreamFiles, day: str, correction: Correction) -> None:
    """Stage a copy of the day's stored events, with the correction's record, for `gme restore`.

    The day's folders are numbered in the order of its corrections, to impressions and clicks alike.
    """
    warehouse = staging.warehouse
    partition = warehouse.partition(REPLACED, day)
    names = warehouse.storage.names(partition) + warehouse.storage.names(staging.staged(partition))
    number = max((int(name.removeprefix("load-")) for name in names), default=0) + 1
    folder = staging.stage(f"{partition}/load-{number:08}")
    for part in slices_of_days(stored.events, [day]):
        warehouse.storage.copy(part.path, f"{folder}/{stored.stream.name}/{part.name}")
    warehouse.storage.write_text(f"{folder}/{RECORD}", correction.model_dump_json())


def _totals(day: StoredDay | None) -> tuple[int, int]:
    return (day.impressions, day.clicks) if day else (0, 0)
