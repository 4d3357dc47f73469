"""Taking in a night's share of a stream: the rule of `jobs/events/`, run in Spark and staged in the warehouse."""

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
from gme_pipeline.jobs.steps.ingest.cutting import cutting_for
from gme_pipeline.jobs.steps.ingest.opening import select_files
from gme_pipeline.jobs.steps.ingest.refusals import new_refusals, quarantine_rows, refused_earlier_tonight
from gme_pipeline.jobs.steps.ingest.stored import DayChange, Stored, events_in, of_days, origins_in, stage_days

QUIET_MEGABYTES = 5  # less is read in seconds


@dataclass
class Intake:
    load: Load
    before: Stored
    after: Stored  # as it will be after the commit, at paths that can be read now
    counts: Counter[str]  # of the rows that were read, by what became of them
    refused: list[DataFrame]  # the night's quarantine, as far as it comes from this stream


def take_in(night: Night, draft: Draft, stored: Stored) -> Intake:
    stream = stored.stream
    selection = select_files(night, draft, stored)
    read_bytes = sum(file.bytes for file in selection.to_read)

    def show(stage: str) -> None:
        if read_bytes >= QUIET_MEGABYTES * 1e6:
            say(f"  {stage}")

    show(f"reading {read_bytes / 1e6:,.0f} MB of {stream.name}")
    rows, survey = parse_files(night.spark, stream, [file.path for file in selection.to_read])
    for warning in survey.warnings:
        draft.findings.warn(warning)
    stored_types = selection.ledger.field_types
    retyped = {name for name, kind in stream.field_types.items() if stored_types.get(name, kind) != kind}
    engine = SparkEngine(night.spark, stream.name)
    engine.register_frame("parsed", rows)

    def open_days(days: Set[str]) -> bool:
        events = events_in(night, stream, of_days(stored.events, days), retyped)
        engine.register_frame(
            "stored", events.select("draw", "ds", F.col("arrived_ds").alias("_arrived"), *KEY_COLUMNS)
        )
        engine.register_frame("origins", origins_in(night, of_days(stored.origins, days - selection.request.untracked)))
        return bool(of_days(stored.events, days))

    show("looking for copies and newer versions")
    load = load_rows(engine, selection, survey, open_days)
    counts = Counter(filtered=survey.filtered, future=load.plan.future_rows, read_before=load.plan.skipped_rows)
    counts["read"] = counts.total() + load.rows
    intake = Intake(load, stored, stored, counts, refused_earlier_tonight(night, selection))
    _note_mapping(draft, intake, retyped)
    if load.has_rows:
        _count_fates(night, draft, intake, engine.frame("SELECT * FROM {judged}"))
        show(f"storing and checking {counts['kept']:,} rows")
        _stage(night, draft, intake, engine, retyped)
    return intake


def _count_fates(night: Night, draft: Draft, intake: Intake, judged: DataFrame) -> None:
    fates = Counter[str]()
    for fate, rows, cut in judged.groupBy("_fate").agg(F.count("*"), F.count("_cut")).collect():
        fates[fate] = rows
        intake.counts["rows_cut"] += cut if fate == "kept" else 0
    if fates["late"] or fates["quarantined"]:
        is_reread = any(delivery.read_before for delivery in intake.load.plan.deliveries)
        refused = new_refusals(night, intake.before.stream, judged, intake.refused if is_reread else None)
        if is_reread:
            anew = Counter(dict(map(tuple, refused.groupBy("_fate").count().collect())))
            for fate in ("late", "quarantined"):
                fates["read_before"] += fates[fate] - anew[fate]
                fates[fate] = anew[fate]
        intake.refused.append(quarantine_rows(refused))
    intake.counts.update(fates)
    accounted = sum(fates[fate] for fate in FATES)
    draft.gate.require(intake.before.stream.table, Limit.exactly("rows accounted for", accounted, intake.load.rows))


def _stage(night: Night, draft: Draft, intake: Intake, engine: SparkEngine, retyped: Set[str]) -> None:
    load, stored = intake.load, intake.before
    table = stored.stream.table
    untracked = load.plan.selection.request.untracked
    kept = cast_to_table(engine.frame(KEPT), table, "ds")
    removed = engine.frame("SELECT draw FROM {removed}")

    def joined_by_stored(days: Set[str]) -> DayChange:
        if not days:
            return DayChange(kept, days)
        staying = events_in(night, stored.stream, of_days(stored.events, days), retyped).join(removed, "draw", "anti")
        return DayChange(kept.unionByName(cast_to_table(staying, table, "ds")), days)

    origins = engine.frame(NEW_ORIGINS)
    if rewritten := load.rewritten_origins:
        origins = origins.unionByName(engine.frame(STANDING_ORIGINS).where(F.col("ds").isin(*rewritten)))
    cores = night.spark.sparkContext.defaultParallelism
    intake.after = stage_days(
        draft,
        stored,
        load.plan.number,
        joined_by_stored({*load.removed}),
        joined_by_stored({*load.removed} | untracked),
        DayChange(origins, rewritten | untracked),
        cutting_for(load, night.settings.spark.driver_rows, cores, is_first=not stored.events),
    )
    carried = night.warehouse.row_count([part.path for part in of_days(stored.events, load.removed)])
    expected = intake.counts["kept"] + carried - load.removed.total()
    draft.gate.require(table, Limit.exactly("rows written", draft.findings.rows[table.name], expected))


def _note_mapping(draft: Draft, intake: Intake, retyped: Set[str]) -> None:
    load, stream = intake.load, intake.before.stream
    selection = load.plan.selection
    outdated = set()
    if selection.request.remap:
        gone = load.plan.contents.keys() - selection.present
        outdated = {day for digest in gone for day in load.plan.open_parts(digest)}
        outdated |= {part.day for part in intake.before.events} - {delivery.day for delivery in load.plan.deliveries}
    if outdated and retyped:
        raise PipelineError(
            f"'{min(retyped)}' has a new type, but the files of {len(outdated)} stored days are gone, so they cannot "
            f"be read again. Give the feature a new name, with `column: {min(retyped)}`."
        )
    if outdated:
        draft.findings.warn(
            f"The settings of `{stream.name}` changed, but files of {len(outdated)} days up to {max(outdated)} are "
            "gone. Their rows stay as they were read, with new features missing."
        )
    earlier_types = selection.ledger.field_types if outdated or not selection.request.remap else {}
    load.ledger.mapping_key = stream.mapping_key()
    load.ledger.field_types = earlier_types | stream.field_types
