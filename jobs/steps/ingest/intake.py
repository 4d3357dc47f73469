"""Taking in the night's share of the log."""

from collections import Counter, defaultdict
from dataclasses import dataclass

import pyarrow as pa
from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from gme_pipeline.jobs.days import shifted
from gme_pipeline.jobs.errors import PipelineError
from gme_pipeline.jobs.frames import conformed, day_of
from gme_pipeline.jobs.gates.limit import Limit
from gme_pipeline.jobs.runtime.draft import Draft
from gme_pipeline.jobs.runtime.night import Night
from gme_pipeline.jobs.sources.reading import findings, log_mapping, path_of, read_source, refuse_misread, source_file
from gme_pipeline.jobs.steps.ingest.events import daily_counts, judged
from gme_pipeline.jobs.steps.ingest.plan import NO_DAY, Load, Plan, RowsByDay
from gme_pipeline.jobs.warehouse.history import Slice, paths_of, slice_name, stored_slices
from gme_pipeline.jobs.warehouse.manifests import InputFile
from gme_pipeline.schemas.declaration import Table
from gme_pipeline.schemas.tables import DAILY_COUNTS, IMPRESSIONS, QUARANTINE

FATES = ("kept", "duplicate", "late", "quarantined", "read_before")


@dataclass(frozen=True)
class Intake:
    load: Load
    impressions: list[Slice]  # as they will be after the commit, at paths that can be read now
    counts: list[Slice]
    refused: DataFrame  # the night's quarantine, as far as it comes from the log


def take_in(night: Night, draft: Draft, plan: Plan) -> Intake:
    settings, warehouse = night.settings, night.warehouse
    rows = read_source(night.spark, log_mapping(settings), [f.path for f in plan.to_read]) if plan.to_read else None
    rows = None if rows is None else as_events(rows)
    uris, rows_by_day = survey(night, rows) if rows is not None else ({}, {})
    load = plan.load(rows_by_day, settings.impressions.lateness_days)
    counts, refused = stored_slices(warehouse, DAILY_COUNTS), _refused_earlier_tonight(night, plan)
    _account(draft, plan, load)
    if rows is None or not load.deliveries:
        return Intake(load, plan.stored, counts, refused)

    events = _judge(night, plan, load, rows, uris)
    if any(each.path in plan.ledger.files for each in load.deliveries):
        events = _without_old_refusals(night, events, refused)
    events = events.persist()
    tally = Counter[str]()
    for fate, rows_of_fate, cut in events.groupBy("_fate").agg(F.count("*"), F.count_if("_cut")).collect():
        tally.update({fate: rows_of_fate, "rows_cut": cut if fate == "kept" else 0})
    for name in (*FATES, "rows_cut"):
        draft.findings.counts[name] += tally[name]

    kept = events.where(F.col("_fate") == "kept")
    replaced = {(each.day, each.arrived) for each in load.replaced}
    impressions = _stage(draft, IMPRESSIONS.with_fields(settings.log_fields), kept, plan.stored, replaced, load)
    counts_table = DAILY_COUNTS.with_fields(settings.logged_attributes)
    counts = _stage(draft, counts_table, daily_counts(kept, settings.logged_attributes), counts, replaced, load)
    draft.gate.require(
        IMPRESSIONS,
        Limit.exactly("rows accounted for", sum(tally[f] for f in FATES), sum(d.rows for d in load.deliveries)),
        Limit.exactly("rows written", draft.findings.rows[IMPRESSIONS.name], tally["kept"]),
    )
    tonight = events.where(F.col("_fate").isin("late", "quarantined"))
    return Intake(load, impressions, counts, refused.unionByName(quarantine_rows(tonight)))


def quarantine_rows(rows: DataFrame) -> DataFrame:
    return rows.select(source_file(), F.col("_problem").alias("reason"), F.col("_raw").alias("raw"))


def as_events(rows: DataFrame) -> DataFrame:
    rows = rows if "event_id" in rows.columns else rows.withColumn("event_id", F.lit(None).cast("string"))
    return rows.withColumnRenamed("_id", "ad_id").withColumn("ds", F.coalesce(day_of("event_time"), F.lit(NO_DAY)))


def survey(night: Night, rows: DataFrame) -> tuple[dict[str, str], RowsByDay]:
    """Each file's URI, as Spark spells it, and its count of rows by day."""
    unread_time = F.min(F.when(F.col("_problem").rlike(r"holds '\d[\d./-]{5}.*time\.format"), F.col("_problem")))
    found = rows.groupBy("_uri", "ds").agg(F.count("*").alias("rows"), unread_time.alias("time"), *findings()).collect()
    refuse_misread(log_mapping(night.settings), found)
    rows_by_day: RowsByDay = defaultdict(dict)
    for row in found:
        rows_by_day[path_of(row["_uri"])][row["ds"]] = row["rows"]
    for row in found:
        if row["time"] and rows_by_day[path_of(row["_uri"])].keys() == {NO_DAY}:
            raise PipelineError(
                f"{path_of(row['_uri'])}: {row['time']}. Give a pattern such as 'dd/MM/yyyy HH:mm', "
                "'MM/dd/yyyy HH:mm' or 'yyMMddHH', or epoch_seconds or epoch_millis."
            )
    return {path_of(row["_uri"]): row["_uri"] for row in found}, dict(rows_by_day)


def _judge(night: Night, plan: Plan, load: Load, rows: DataFrame, uris: dict[str, str]) -> DataFrame:
    log = night.settings.impressions
    deliveries = pa.Table.from_pylist(
        [
            {
                "_uri": uris[each.path],
                "ds": each.day,
                "arrived_ds": each.arrived,
                "_too_late": each.too_late,
                "_read_before": each.read_before,
            }
            for each in load.deliveries
        ]
    )
    delivered = rows.join(F.broadcast(night.spark.createDataFrame(deliveries)), ["_uri", "ds"], "inner")
    by_arrival = all(record.ds for record in load.ledger.files.values())
    reach = range(-log.lateness_days, log.lateness_days + 1) if log.event_id else [] if by_arrival else [0]
    days = {shifted(day, step) for day in {each.day for each in load.deliveries} - {NO_DAY} for step in reach}
    nearby = sorted({each.path for each in plan.stored if each.day in days} - {*paths_of(load.replaced)})
    stored = night.frame(IMPRESSIONS.with_fields(night.settings.log_fields), nearby)
    return judged(delivered, stored, night.settings.log_fields, log.lateness_days, by_arrival)


def _refused_earlier_tonight(night: Night, plan: Plan) -> DataFrame:
    """A rerun keeps what the night refused in files that it does not judge anew."""
    files = night.warehouse.files(QUARANTINE, night.ds)
    anew = {file.path for file in plan.to_read if plan.remap or not plan.unchanged(file)}
    standing = sorted(plan.ledger.files.keys() - anew) if files else []
    return night.frame(QUARANTINE, files).where(F.col("source_file").isin(standing))


def _without_old_refusals(night: Night, events: DataFrame, standing: DataFrame) -> DataFrame:
    """A file that is read again does not put the same row in quarantine twice."""
    warehouse = night.warehouse
    tonight = warehouse.partition(QUARANTINE.name, night.ds)
    others = [file for file in warehouse.parquet_files(warehouse.path(QUARANTINE.name)) if not file.startswith(tonight)]
    known = night.frame(QUARANTINE, others).unionByName(standing)
    known = known.select(F.xxhash64("source_file", "raw").alias("_refusal"), F.lit(True).alias("_known")).distinct()
    refusal = F.when(F.col("_raw").isNotNull(), F.xxhash64(source_file(), "_raw")).otherwise(F.col("draw"))
    joined = events.withColumn("_refusal", refusal).join(known, "_refusal", "left")
    return joined.withColumn("_fate", F.when(F.col("_known"), "read_before").otherwise(F.col("_fate")))


def _account(draft: Draft, plan: Plan, load: Load) -> None:
    findings, previous = draft.findings, draft.previous
    read = load.future_rows + load.skipped_rows + sum(each.rows for each in load.deliveries)
    findings.counts = {"read": read, **dict.fromkeys(FATES, 0), "future": load.future_rows, "rows_cut": 0}
    findings.counts["read_before"] = load.skipped_rows
    findings.inputs = [InputFile(path=file.path, bytes=file.bytes) for file in plan.to_read]
    if previous and not load.deliveries:  # a rerun with nothing new: the first run's account stands
        findings.counts = {name: previous.counts[name] for name in findings.counts}
        findings.inputs = [each for each in previous.inputs if each.path in plan.ledger.files]
        findings.rows = dict(previous.rows)


def _stage(
    draft: Draft,
    table: Table,
    rows: DataFrame,
    stored: list[Slice],
    replaced: set[tuple[str, str]],
    load: Load,
) -> list[Slice]:
    """Stages a whole new partition for each day that changes, and returns all of the table's slices."""
    warehouse, scratch = draft.staging.warehouse, draft.staging.scratch(table.name)
    rows = conformed(rows, table, "ds").withColumn("_arrived", F.col("arrived_ds"))
    rows.hint("rebalance", "ds", "_arrived").write.partitionBy("ds", "_arrived").parquet(scratch)

    def folder_of(day: str) -> str:
        folder = draft.staging.stage(warehouse.partition(table.name, day))
        warehouse.storage.fs.create_dir(folder)
        return folder

    added = []
    for part, file in enumerate(warehouse.parquet_files(scratch)):
        day, arrived = (folder.partition("=")[2] for folder in file.split("/")[-3:-1])
        name = slice_name(arrived, load.ledger.loads, part)
        added.append(Slice(day, name, f"{folder_of(day)}/{name}"))
        warehouse.storage.install(file, added[-1].path)
    draft.gate.audit(table, paths_of(added))
    folders = {day: folder_of(day) for day in {each.day for each in added} | {day for day, _ in replaced}}
    standing = [each for each in stored if (each.day, each.arrived) not in replaced]
    for each in standing:
        if each.day in folders:
            warehouse.storage.copy(each.path, f"{folders[each.day]}/{each.name}")
    return standing + added
