"""The `ingest` step."""

from collections import Counter
from dataclasses import replace
from functools import reduce

from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from gme_pipeline.jobs.days import shift_day
from gme_pipeline.jobs.errors import PipelineError
from gme_pipeline.jobs.events.load import FATES, MOST_FAULTY, faulty_share_limit
from gme_pipeline.jobs.events.streams import streams_of
from gme_pipeline.jobs.features.counts import is_recent, logged_ads
from gme_pipeline.jobs.gates.hourly import hours_by_day
from gme_pipeline.jobs.runtime.draft import Draft
from gme_pipeline.jobs.runtime.night import Night
from gme_pipeline.jobs.sources.mapping import catalog_mapping, users_mapping
from gme_pipeline.jobs.steps.ingest.checks import LogDays, check_catalog, check_days
from gme_pipeline.jobs.steps.ingest.content import with_content
from gme_pipeline.jobs.steps.ingest.corrections import record_changes
from gme_pipeline.jobs.steps.ingest.intake import Intake, take_in
from gme_pipeline.jobs.steps.ingest.labels import stage_labels
from gme_pipeline.jobs.steps.ingest.snapshots import stage_snapshot
from gme_pipeline.jobs.steps.ingest.stored import Stored
from gme_pipeline.jobs.warehouse.compaction import stage_compacted_files
from gme_pipeline.jobs.warehouse.history import Slice, as_of, digest_of, stored_slices
from gme_pipeline.jobs.warehouse.manifests import InputFile
from gme_pipeline.schemas.tables import ADS, LABELS, LIFE, QUARANTINE, USERS

FURTHER_DAYS = 14  # past the window, in which a click's impression is still looked for, to tell late from unmatched
COUNTS = "read", *FATES, "future", "rows_cut", "removed", "files_known"
CLICK_COUNTS = "clicks", "labels", "clicks_late", "clicks_unmatched", "clicks_quarantined", "clicks_removed"


def run(night: Night, draft: Draft) -> None:
    settings, warehouse = night.settings, night.warehouse
    log_store, *click_stores = (Stored.find(warehouse, stream) for stream in streams_of(settings))
    intake = take_in(night, draft, log_store)
    _judge_rows(night, draft, intake)
    changed = record_changes(night, draft, intake)
    _account(draft, intake)
    clicks = take_in(night, draft, click_stores[0]) if click_stores else None
    labels = _label_impressions(night, draft, intake, clicks, changed) if clicks else []
    intakes = [intake, clicks] if clicks else [intake]

    ledgers = [(each.load.plan.selection.ledger.days, each.load.ledger.days) for each in intakes]
    hours_before, hours_after = (hours_by_day(*days) for days in zip(*ledgers, strict=True))
    before = LogDays(log_store.counts, hours_before)
    check_days(night, draft, before, LogDays(intake.after.counts, hours_after), labels, changed)

    refused = [rows for each in intakes for rows in each.refused]
    refused += _stage_catalog(night, draft, intake)
    if settings.users:
        refused += stage_snapshot(night, draft, users_mapping(settings), USERS.with_fields(settings.user_features))[1]
    if refused:
        draft.write_frame(QUARANTINE, reduce(DataFrame.unionByName, refused))
    else:
        draft.write_batches(QUARANTINE, [])

    if night.ds >= intake.load.plan.selection.ledger.newest_night:
        stage_compacted_files(draft.staging, intake.after.counts + labels, night.ds, settings.logged_attributes)
    draft.findings.history = digest_of(as_of(intake.after.events + labels, night.ds))
    for each in intakes:
        target = warehouse.path(each.before.stream.ledger_file)
        warehouse.storage.write_text(draft.staging.stage(target), each.load.ledger.model_dump_json())


def _account(draft: Draft, intake: Intake) -> None:
    findings, previous = draft.findings, draft.previous
    selection = intake.load.plan.selection
    intake.counts["files_known"] = selection.count_copies()
    has_filtered = intake.counts["filtered"] or (previous and "filtered" in previous.counts)
    findings.counts = {name: intake.counts[name] for name in (*COUNTS, *["filtered"] * bool(has_filtered))}
    findings.inputs = [InputFile(path=file.path, bytes=file.bytes) for file in selection.to_read]
    if previous and not intake.load.plan.deliveries:  # a rerun with nothing new: the first run's account stands
        logs = {content.path for content in selection.ledger.contents.values()}
        findings.counts = {name: previous.counts.get(name) or count for name, count in findings.counts.items()}
        findings.inputs = [file for file in previous.inputs if file.path in logs]
        findings.rows = previous.rows | findings.rows


def _label_impressions(night: Night, draft: Draft, log: Intake, clicks: Intake, changed: set[str]) -> list[Slice]:
    """Return the slices of `labels` as they will be after the commit. The impressions of the days `changed` differ."""
    assert night.settings.clicks
    counts = draft.findings.counts
    counts |= {name: draft.previous.counts.get(name, 0) if draft.previous else 0 for name in CLICK_COUNTS}
    if faulty := clicks.counts["quarantined"]:
        example = _example_of(clicks)
        draft.findings.warn(f"{faulty:,} clicks were quarantined, {example}")
        limit = faulty_share_limit("share of faulty clicks", faulty, clicks.load.rows)
        if faulty == clicks.load.rows > 1:  # conversions may be so few that no share of them is a jump
            limit = replace(limit, maximum=MOST_FAULTY)
        draft.gate.require(QUARANTINE, limit, advice=f" They are {example}")
    click_days = record_changes(night, draft, clicks)
    counts["clicks"] += clicks.counts["kept"]
    counts["clicks_quarantined"] += faulty
    counts["clicks_removed"] += clicks.load.removed.total()

    starts = {shift_day(day, -night.settings.clicks.window_days - FURTHER_DAYS) for day in click_days} | changed
    requests = [intake.load.plan.selection.request for intake in (log, clicks)]
    if is_reread := any(request.remap or request.untracked for request in requests):
        starts |= {part.day for part in log.after.events}
    if not starts:
        return stored_slices(night.warehouse, LABELS)
    may_lose = is_reread or bool(log.load.removed or clicks.load.removed)
    added = [part for part in {*clicks.after.events} - {*clicks.before.events} if part.day not in clicks.load.removed]
    labels = stage_labels(night, draft, log.after.events, clicks.after.events, min(starts), may_lose, added)
    counts["labels"] += draft.findings.rows[LABELS.name]
    return labels


def _example_of(intake: Intake) -> str:
    example = reduce(DataFrame.unionByName, intake.refused).orderBy("reason").first()
    return f"such as in {example['source_file']}: {example['reason']}." if example else ""


def _stage_catalog(night: Night, draft: Draft, intake: Intake) -> list[DataFrame]:
    """Returns any rows for quarantine."""
    settings, table = night.settings, ADS.with_fields(night.settings.ads.stored)

    def shaped(ads: DataFrame) -> DataFrame:
        created = F.col("event_time") if settings.ads.created else F.lit(None)
        ads = ads.withColumnRenamed("_id", "ad_id").withColumns({"_is_active": F.col("_passes"), "_created": created})
        return with_content(night, draft, ads)

    if settings.ads.path:
        table = table.with_columns(*LIFE * settings.ads_end)
        draft.findings.counts |= {f"{name}_encoded": 0 for name, x in settings.ads.attributes.items() if x.encoder}
        files, refused = stage_snapshot(night, draft, catalog_mapping(settings), table, shaped)
    else:
        ads = logged_ads(night, as_of(intake.after.counts, night.ds))
        ads = ads.where(is_recent(night, F.col("_shown"), settings.split.retire_after_days))
        files, refused = draft.write_frame(table, ads), []
    check_catalog(night, draft, files)
    return refused


def _judge_rows(night: Night, draft: Draft, intake: Intake) -> None:
    log, gates, counts = night.settings.impressions, night.settings.gates, intake.counts
    if draft.previous and not intake.load.plan.deliveries:
        counts = Counter(draft.previous.counts)
    refusal = ""
    if intake.refused and (counts["quarantined"] or counts["late"]):
        refusal = f"{counts['quarantined']:,} rows of the log were quarantined and {counts['late']:,} came too late, "
        refusal += _example_of(intake)
        draft.findings.warn(refusal)
    if counts["outdated"]:
        draft.findings.warn(f"{counts['outdated']:,} rows of the log gave way to newer versions of their keys.")
    if not any(part.day == night.ds for part in as_of(intake.after.counts, night.ds)) and not log.allow_empty_days:
        days = [day for content in intake.load.ledger.contents.values() for day in content.rows if day]
        found = refusal or (f"Its events run from {min(days)} to {max(days)}." if days else "")
        raise PipelineError(
            f"The log has no impressions for {night.ds} ({night.settings.timezone}) in {log.path}. {found} "
            "If the day really had none, set impressions.allow_empty_days."
        )
    judged = sum(counts[fate] for fate in FATES if fate != "read_before")
    name = "share of rows quarantined"
    draft.gate.require_usual_share(QUARANTINE, name, counts["quarantined"], judged, gates.max_quarantined_jump)
    if judged and not intake.before.counts:
        draft.gate.require(
            QUARANTINE, faulty_share_limit(name, counts["quarantined"], judged, gates.max_quarantined_jump)
        )
