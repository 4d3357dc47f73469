"""The `ingest` step: load the impressions and any clicks, check the days, and copy the catalog and the users.

An intake is one stream's load, with its stored files before and after. Its plan's `deliveries` are the parts that it
takes in. Its plan's `selection` has the source files, and the ledger as it was before the load.
"""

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
from gme_pipeline.jobs.sources.snapshots import creation_time
from gme_pipeline.jobs.steps.ingest.checks import LogDays, check_catalog, check_days
from gme_pipeline.jobs.steps.ingest.content import with_content
from gme_pipeline.jobs.steps.ingest.corrections import record_changes
from gme_pipeline.jobs.steps.ingest.intake import StreamLoad, load_stream
from gme_pipeline.jobs.steps.ingest.labels import stage_labels
from gme_pipeline.jobs.steps.ingest.snapshots import stage_snapshot
from gme_pipeline.jobs.steps.ingest.stored import StreamFiles, stage_ledger
from gme_pipeline.jobs.warehouse.compaction import stage_compacted_files
from gme_pipeline.jobs.warehouse.day_files import DayFile, as_of, digest_of, stored_day_files
from gme_pipeline.jobs.warehouse.manifests import InputFile
from gme_pipeline.schemas.tables import ADS, LABELS, LIVENESS_COLUMNS, QUARANTINE, USERS

# A click's impression is looked for this many days past the window, to tell late clicks from unmatched ones.
FURTHER_DAYS = 14
# A row's fate is what became of it, such as kept or duplicate. `future` rows wait for a later night, `rows_cut` had a
# long value truncated, `removed` were stored until a correction, and `files_known` are copies of other files.
COUNTS = "read", *FATES, "future", "rows_cut", "removed", "files_known"
CLICK_COUNTS = "clicks", "labels", "clicks_late", "clicks_unmatched", "clicks_quarantined", "clicks_removed"


def run(night: Night, draft: Draft) -> None:
    settings = night.settings
    warehouse = night.warehouse
    impression_files, *click_files = (StreamFiles.find(warehouse, stream) for stream in streams_of(settings))
    intake = load_stream(night, draft, impression_files)
    _check_rows(night, draft, intake)
    changed_days = record_changes(night, draft, intake)
    _record_counts(draft, intake)
    clicks = load_stream(night, draft, click_files[0]) if click_files else None
    labels = _label_impressions(night, draft, intake, clicks, changed_days) if clicks else []
    intakes = [intake, clicks] if clicks else [intake]

    hours_before = hours_by_day(*(stream_intake.load.plan.selection.ledger.days for stream_intake in intakes))
    hours_after = hours_by_day(*(stream_intake.load.ledger.days for stream_intake in intakes))
    before = LogDays(impression_files.counts, hours_before)
    check_days(night, draft, before, LogDays(intake.after.counts, hours_after), labels, changed_days)

    refused = [rows for stream_intake in intakes for rows in stream_intake.refused]
    refused += _stage_catalog(night, draft, intake)
    if settings.users:
        users_table = USERS.with_fields(settings.user_features)
        _, refused_users = stage_snapshot(night, draft, users_mapping(settings), users_table)
        refused += refused_users
    if refused:
        draft.write_frame(QUARANTINE, reduce(DataFrame.unionByName, refused))
    else:
        draft.write_batches(QUARANTINE, [])

    is_newest_night = night.ds >= intake.load.plan.selection.ledger.newest_night
    if is_newest_night:
        stage_compacted_files(draft.staging, intake.after.counts + labels, night.ds, settings.logged_attributes)
    draft.findings.history = digest_of(as_of(intake.after.events + labels, night.ds))
    for stream_intake in intakes:
        stage_ledger(draft, stream_intake.before.stream, stream_intake.load.ledger)


def _record_counts(draft: Draft, intake: StreamLoad) -> None:
    """Record in the findings which files were read, and what became of their rows."""
    findings = draft.findings
    previous = draft.previous
    selection = intake.load.plan.selection
    intake.counts["files_known"] = selection.count_copies()
    has_filtered = intake.counts["filtered"] or (previous and "filtered" in previous.counts)
    names = (*COUNTS, "filtered") if has_filtered else COUNTS
    findings.counts = {name: intake.counts[name] for name in names}
    findings.inputs = [InputFile(path=file.path, bytes=file.bytes) for file in selection.to_read]
    if previous and not intake.load.plan.deliveries:  # a rerun with nothing new: keep the first run's counts
        log_paths = {content.path for content in selection.ledger.contents.values()}
        findings.counts = {name: previous.counts.get(name) or count for name, count in findings.counts.items()}
        findings.inputs = [file for file in previous.inputs if file.path in log_paths]
        findings.rows = previous.rows | findings.rows


def _label_impressions(
    night: Night, draft: Draft, log: StreamLoad, clicks: StreamLoad, changed: set[str]
) -> list[DayFile]:
    """Stage the impressions' labels, and return the day files of `labels` as they will be after the commit.

    `changed` has the days whose impressions this load changed.
    """
    assert night.settings.clicks
    counts = draft.findings.counts
    counts |= {name: draft.previous.counts.get(name, 0) if draft.previous else 0 for name in CLICK_COUNTS}
    if faulty_count := clicks.counts["quarantined"]:
        example = _refusal_example(clicks)
        draft.findings.warn(f"{faulty_count:,} clicks were quarantined, {example}")
        limit = faulty_share_limit("share of faulty clicks", faulty_count, clicks.load.rows)
        # That limit lets a few faulty rows pass at any share. But if every one of several is faulty, it must fail.
        if faulty_count == clicks.load.rows > 1:
            limit = replace(limit, maximum=MOST_FAULTY)
        draft.gate.require(QUARANTINE, limit, advice=f" They are {example}")
    click_days = record_changes(night, draft, clicks)
    counts["clicks"] += clicks.counts["kept"]
    counts["clicks_quarantined"] += faulty_count
    counts["clicks_removed"] += clicks.load.removed.total()

    # Labels are made again from the earliest of these days on.
    first_days = {shift_day(day, -night.settings.clicks.window_days - FURTHER_DAYS) for day in click_days} | changed
    requests = [intake.load.plan.selection.request for intake in (log, clicks)]
    # Files were read again if the parsing settings had changed, or if the ledger did not match the stored days.
    is_reread = any(request.remap or request.untracked for request in requests)
    if is_reread:
        first_days |= {day_file.day for day_file in log.after.events}
    if not first_days:
        return stored_day_files(night.warehouse, LABELS)
    may_lose_labels = is_reread or bool(log.load.removed or clicks.load.removed)
    new_clicks = [
        day_file
        for day_file in {*clicks.after.events} - {*clicks.before.events}
        if day_file.day not in clicks.load.removed
    ]
    labels = stage_labels(
        night, draft, log.after.events, clicks.after.events, min(first_days), may_lose_labels, new_clicks
    )
    counts["labels"] += draft.findings.rows[LABELS.name]
    return labels


def _refusal_example(intake: StreamLoad) -> str:
    """Return the end of a sentence that names one refused row's file and reason, or nothing if there is none."""
    example = reduce(DataFrame.unionByName, intake.refused).orderBy("reason").first()
    return f"such as in {example['source_file']}: {example['reason']}." if example else ""


def _stage_catalog(night: Night, draft: Draft, intake: StreamLoad) -> list[DataFrame]:
    """Stage and check the night's `ads` table, and return any rows for quarantine."""
    settings = night.settings
    table = ADS.with_fields(settings.ads.stored)

    def to_catalog_rows(ads: DataFrame) -> DataFrame:
        # The reader names any source's ID `_id`. Here `_passes` is the test `ads.active`.
        created = creation_time(settings.ads.created)
        ads = ads.withColumnRenamed("_id", "ad_id").withColumns({"_is_active": F.col("_passes"), "_created": created})
        return with_content(night, draft, ads)

    if settings.ads.path:
        active_and_created = LIVENESS_COLUMNS if settings.ads_end else ()
        table = table.with_columns(*active_and_created)
        draft.findings.counts |= {
            f"{name}_encoded": 0 for name, attribute in settings.ads.attributes.items() if attribute.encoder
        }
        files, refused = stage_snapshot(night, draft, catalog_mapping(settings), table, to_catalog_rows)
    else:  # without a catalog, the ads are those of the log, where `_shown` is each one's last impression
        ads = logged_ads(night, as_of(intake.after.counts, night.ds))
        ads = ads.where(is_recent(night, F.col("_shown"), settings.split.retire_after_days))
        files = draft.write_frame(table, ads)
        refused = []
    check_catalog(night, draft, files)
    return refused


def _check_rows(night: Night, draft: Draft, intake: StreamLoad) -> None:
    """Warn of refused rows, and fail if the night's day is empty or too many rows were quarantined."""
    log = night.settings.impressions
    gates = night.settings.gates
    counts = intake.counts
    if draft.previous and not intake.load.plan.deliveries:
        counts = Counter(draft.previous.counts)  # a rerun with nothing new is checked by the first run's counts
    refusal = ""
    if intake.refused and (counts["quarantined"] or counts["late"]):
        refusal = f"{counts['quarantined']:,} rows of the log were quarantined and {counts['late']:,} came too late, "
        refusal += _refusal_example(intake)
        draft.findings.warn(refusal)
    if counts["outdated"]:
        draft.findings.warn(f"{counts['outdated']:,} rows of the log gave way to newer versions of their keys.")
    has_own_day = any(day_file.day == night.ds for day_file in as_of(intake.after.counts, night.ds))
    if not has_own_day and not log.allow_empty_days:
        days = [day for content in intake.load.ledger.contents.values() for day in content.rows if day]
        explanation = refusal or (f"Its events run from {min(days)} to {max(days)}." if days else "")
        raise PipelineError(
            f"The log has no impressions for {night.ds} ({night.settings.timezone}) in {log.path}. {explanation} "
            "If the day really had none, set impressions.allow_empty_days."
        )
    newly_read = sum(counts[fate] for fate in FATES if fate != "read_before")
    limit_name = "share of rows quarantined"
    draft.gate.require_usual_share(
        QUARANTINE, limit_name, counts["quarantined"], newly_read, gates.max_quarantined_jump
    )
    if newly_read and not intake.before.counts:  # the first load has no usual share, so it gets a fixed limit
        draft.gate.require(
            QUARANTINE, faulty_share_limit(limit_name, counts["quarantined"], newly_read, gates.max_quarantined_jump)
        )
