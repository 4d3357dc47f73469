"""Corrections, which are loads that change a stored day: their gates, and the copy that `gme restore` needs."""

from gme_pipeline.jobs.gates.changes import change_limits
from gme_pipeline.jobs.runtime.draft import Draft
from gme_pipeline.jobs.runtime.night import Night
from gme_pipeline.jobs.steps.ingest.intake import StreamLoad
from gme_pipeline.jobs.steps.ingest.stored import StreamFiles, files_of_days
from gme_pipeline.jobs.warehouse.day_files import RECORD, REPLACED, Correction
from gme_pipeline.jobs.warehouse.ledger import StoredDay
from gme_pipeline.jobs.warehouse.staging import Staging

SHOWN_LIMITS = 6  # the most limits that are reported, the failed ones first


def record_changes(night: Night, draft: Draft, intake: StreamLoad) -> set[str]:
    """Update the ledger's days, check each change to a stored day, and return the days whose rows differ."""
    load = intake.load
    stream = intake.before.stream
    plan = load.plan
    request = plan.selection.request
    days_before = plan.selection.ledger.days
    differing_digests = intake.before.day_digests().items() ^ intake.after.day_digests().items()
    # An untracked day is one whose stored files are not those that the ledger lists.
    touched = {day for day, _ in differing_digests} | request.untracked
    intake.after.record(night.warehouse, load.ledger, touched)
    days_after = load.ledger.days
    # Until the ledger describes a day, its files do.
    days_before = intake.before.ledger_days(night.warehouse, request.untracked - days_before.keys()) | days_before
    changed = {
        day for day in touched if day in load.removed or _totals(days_before.get(day)) != _totals(days_after.get(day))
    }
    # `remap` means that the settings by which files are parsed have changed, and perhaps what counts as a click.
    same_labels = not request.remap
    gates = night.settings.gates
    limits = [
        limit
        for day in changed & days_before.keys()
        for limit in change_limits(stream.name, day, days_before, days_after.get(day), gates, same_labels)
    ]
    limits.sort(key=lambda limit: (limit.holds, limit.name))
    draft.gate.require(stream.table, *limits[:SHOWN_LIMITS])

    for day in sorted(load.removed):
        if request.remap and day not in plan.corrected:
            continue  # the new settings changed these rows, and no file did
        # A delivery is a part that this load takes in.
        replacing_parts = [
            delivery.part.key for delivery in plan.deliveries if delivery.day == day and delivery.corrects
        ]
        if day in load.superseded:  # any of them may hold the newer version of an event
            replacing_parts = [delivery.part.key for delivery in plan.deliveries if delivery.day == day]
        # A restore attributes the rows to a replacing part. Without one, they get a negative key, which no file has.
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
    folder_names = warehouse.storage.names(partition) + warehouse.storage.names(staging.staged(partition))
    number = max((int(name.removeprefix("load-")) for name in folder_names), default=0) + 1
    folder = staging.stage(f"{partition}/load-{number:08}")
    for day_file in files_of_days(stored.events, [day]):
        warehouse.storage.copy(day_file.path, f"{folder}/{stored.stream.name}/{day_file.name}")
    warehouse.storage.write_text(f"{folder}/{RECORD}", correction.model_dump_json())


def _totals(day: StoredDay | None) -> tuple[int, int]:
    return (day.impressions, day.clicks) if day else (0, 0)
