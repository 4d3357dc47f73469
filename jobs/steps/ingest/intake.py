"""Loading a night's share of a stream: the deduplication of `jobs/events/`, run in Spark and staged in the warehouse.

Each row that is read gets one of the `FATES`, such as kept, duplicate or late. The view `judged` has it as `_fate`.
A stream's mapping is the settings by which its files are parsed. If it has changed, the request says `remap`, and every
file is read again. A stored day is untracked if its files are not those that the ledger lists.
"""

from collections import Counter
from collections.abc import Set
from dataclasses import dataclass

from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from gme_pipeline.jobs.console import say
from gme_pipeline.jobs.errors import PipelineError
from gme_pipeline.jobs.events.engines import SparkEngine
from gme_pipeline.jobs.events.load import FATES, KEPT, NEW_ORIGINS, STANDING_ORIGINS, Load, load_rows
from gme_pipeline.jobs.events.streams import KEY_COLUMNS
from gme_pipeline.jobs.events.survey import parse_files
from gme_pipeline.jobs.frames import cast_to_table
from gme_pipeline.jobs.gates.limit import Limit
from gme_pipeline.jobs.runtime.draft import Draft
from gme_pipeline.jobs.runtime.night import Night
from gme_pipeline.jobs.steps.ingest.file_layout import file_layout_for
from gme_pipeline.jobs.steps.ingest.new_files import select_files
from gme_pipeline.jobs.steps.ingest.refusals import new_refusals, quarantine_rows, refused_earlier_tonight
from gme_pipeline.jobs.steps.ingest.stored import (
    DayChange,
    StreamFiles,
    events_in,
    files_of_days,
    origins_in,
    stage_days,
)

QUIET_MEGABYTES = 5  # a smaller load takes seconds, so it prints no progress


@dataclass
class StreamLoad:
    """One stream's load, with the stored files before and after it."""

    load: Load
    before: StreamFiles
    after: StreamFiles  # as it will be after the commit, at paths that can be read now
    counts: Counter[str]  # of the rows that were read, by what became of them
    refused: list[DataFrame]  # the night's quarantine, as far as it comes from this stream


def load_stream(night: Night, draft: Draft, stored: StreamFiles) -> StreamLoad:
    """Read the stream's new files, decide what becomes of each row, and stage the rows that are kept."""
    stream = stored.stream
    selection = select_files(night, draft, stored)
    read_bytes = sum(file.bytes for file in selection.to_read)

    def show_progress(stage: str) -> None:
        if read_bytes >= QUIET_MEGABYTES * 1e6:
            say(f"  {stage}")

    show_progress(f"reading {read_bytes / 1e6:,.0f} MB of {stream.name}")
    rows, survey = parse_files(night.spark, stream, [file.path for file in selection.to_read])
    for warning in survey.warnings:
        draft.findings.warn(warning)
    stored_types = selection.ledger.field_types
    # These features have another type in the settings than in the stored files.
    retyped = {name for name, kind in stream.field_types.items() if stored_types.get(name, kind) != kind}
    engine = SparkEngine(night.spark, stream.name)
    engine.register_frame("parsed", rows)

    def open_days(days: Set[str]) -> bool:
        """Register the views `stored` and `origins` for these days, and tell whether they have stored events."""
        events = events_in(night, stream, files_of_days(stored.events, days), retyped)
        engine.register_frame(
            "stored", events.select("draw", "ds", F.col("arrived_ds").alias("_arrived"), *KEY_COLUMNS)
        )
        engine.register_frame(
            "origins", origins_in(night, files_of_days(stored.origins, days - selection.request.untracked))
        )
        return bool(files_of_days(stored.events, days))

    show_progress("looking for copies and newer versions")
    load = load_rows(engine, selection, survey, open_days)
    counts = Counter(filtered=survey.filtered, future=load.plan.future_rows, read_before=load.plan.skipped_rows)
    counts["read"] = counts.total() + load.rows
    refused = refused_earlier_tonight(night, selection)
    intake = StreamLoad(load, before=stored, after=stored, counts=counts, refused=refused)
    _record_mapping(draft, intake, retyped)
    if load.has_rows:
        _count_fates(night, draft, intake, engine.frame("SELECT * FROM {judged}"))
        show_progress(f"storing and checking {counts['kept']:,} rows")
        _stage_load(night, draft, intake, engine, retyped)
    return intake


def _count_fates(night: Night, draft: Draft, intake: StreamLoad, classified: DataFrame) -> None:
    """Count the rows by what became of them, collect the refused ones, and require that none is unaccounted for."""
    fates = Counter[str]()
    # `_cut` is set on a row in which a long text or list was truncated.
    for fate, rows, cut_rows in classified.groupBy("_fate").agg(F.count("*"), F.count("_cut")).collect():
        fates[fate] = rows
        intake.counts["rows_cut"] += cut_rows if fate == "kept" else 0
    if fates["late"] or fates["quarantined"]:
        is_reread = any(delivery.read_before for delivery in intake.load.plan.deliveries)
        refused = new_refusals(night, intake.before.stream, classified, intake.refused if is_reread else None)
        if is_reread:  # a row that an earlier load has refused counts as read before
            newly_refused = Counter({row["_fate"]: row["count"] for row in refused.groupBy("_fate").count().collect()})
            for fate in ("late", "quarantined"):
                fates["read_before"] += fates[fate] - newly_refused[fate]
                fates[fate] = newly_refused[fate]
        intake.refused.append(quarantine_rows(refused))
    intake.counts.update(fates)
    accounted = sum(fates[fate] for fate in FATES)
    draft.gate.require(intake.before.stream.table, Limit.exactly("rows accounted for", accounted, intake.load.rows))


def _stage_load(night: Night, draft: Draft, intake: StreamLoad, engine: SparkEngine, retyped: Set[str]) -> None:
    """Stage the load's events, daily counts and origins, and require that the expected number of rows is written."""
    load = intake.load
    stored = intake.before
    table = stored.stream.table
    untracked = load.plan.selection.request.untracked
    kept = cast_to_table(engine.frame(KEPT), table, "ds")
    removed = engine.frame("SELECT draw FROM {removed}")

    def with_stored_rows(days: Set[str]) -> DayChange:
        """Return the kept rows together with the stored rows that remain on these days, which are rewritten."""
        if not days:
            return DayChange(kept, days)
        staying = events_in(night, stored.stream, files_of_days(stored.events, days), retyped).join(
            removed, "draw", "anti"
        )
        return DayChange(kept.unionByName(cast_to_table(staying, table, "ds")), days)

    origins = engine.frame(NEW_ORIGINS)
    if rewritten := load.rewritten_origins:  # a day that loses origins is written anew, with those that remain
        origins = origins.unionByName(engine.frame(STANDING_ORIGINS).where(F.col("ds").isin(*rewritten)))
    cores = night.spark.sparkContext.defaultParallelism
    intake.after = stage_days(
        draft,
        stored,
        load.plan.number,
        events=with_stored_rows({*load.removed}),
        counted=with_stored_rows({*load.removed} | untracked),
        origins=DayChange(origins, rewritten | untracked),
        layout=file_layout_for(load, night.settings.spark.driver_rows, cores, is_first=not stored.events),
    )
    rows_of_rewritten_days = night.warehouse.row_count(
        [day_file.path for day_file in files_of_days(stored.events, load.removed)]
    )
    expected = intake.counts["kept"] + rows_of_rewritten_days - load.removed.total()
    draft.gate.require(table, Limit.exactly("rows written", draft.findings.rows[table.name], expected))


def _record_mapping(draft: Draft, intake: StreamLoad, retyped: Set[str]) -> None:
    """Record the stream's mapping in the ledger. Warn or fail if it changed and some days cannot be read again."""
    load = intake.load
    stream = intake.before.stream
    selection = load.plan.selection
    outdated_days = set()  # the days that keep rows which were parsed with the earlier mapping
    if selection.request.remap:
        digests_of_gone_files = load.plan.contents.keys() - selection.present
        outdated_days = {day for digest in digests_of_gone_files for day in load.plan.open_parts(digest)}
        delivered_days = {delivery.day for delivery in load.plan.deliveries}
        outdated_days |= {day_file.day for day_file in intake.before.events} - delivered_days
    if outdated_days and retyped:
        raise PipelineError(
            f"'{min(retyped)}' has a new type, but the files of {len(outdated_days)} stored days are gone, "
            f"so they cannot be read again. Give the feature a new name, with `column: {min(retyped)}`."
        )
    if outdated_days:
        draft.findings.warn(
            f"The settings of `{stream.name}` changed, but files of {len(outdated_days)} days "
            f"up to {max(outdated_days)} are gone. Their rows stay as they were read, with new features missing."
        )
    earlier_types = selection.ledger.field_types if outdated_days or not selection.request.remap else {}
    load.ledger.mapping_key = stream.mapping_key()
    load.ledger.field_types = earlier_types | stream.field_types
