"""The two looks that the planner takes at the rows of new files, through Spark."""

from collections import defaultdict
from typing import NamedTuple

import pyarrow as pa
from pyspark.sql import DataFrame, Window
from pyspark.sql import functions as F

from gme_pipeline.jobs.errors import PipelineError
from gme_pipeline.jobs.frames import day_of
from gme_pipeline.jobs.runtime.night import Night
from gme_pipeline.jobs.sources.mapping import log_mapping
from gme_pipeline.jobs.sources.misreads import damage_named, findings, path_of, refuse_misread
from gme_pipeline.jobs.steps.ingest.overlap import Overlap, Question, Tally
from gme_pipeline.jobs.steps.ingest.plan import Seen
from gme_pipeline.jobs.steps.ingest.selection import NO_DAY
from gme_pipeline.jobs.warehouse.history import Slice
from gme_pipeline.schemas.tables import ORIGINS


def as_events(rows: DataFrame) -> DataFrame:
    rows = rows if "event_id" in rows.columns else rows.withColumn("event_id", F.lit(None).cast("string"))
    return rows.withColumnRenamed("_id", "ad_id").withColumn("ds", F.coalesce(day_of("event_time"), F.lit(NO_DAY)))


class Survey(NamedTuple):
    uris: dict[str, str]  # of each file, as Spark spells it
    seen: Seen
    filtered: int
    warnings: list[str]


def count_days(night: Night, rows: DataFrame) -> Survey:
    """What each file has of each day, among the rows that pass the filter. `rows` have their `_content`."""
    unread_time = F.min(F.when(F.col("_problem").rlike(r"holds '\d[\d./-]{5}.*time\.format"), F.col("_problem")))
    figures = {
        "rows": F.count("*"),
        "checksum": F.sum(F.shiftright(F.xxhash64("_content", "_raw"), 16)),
        "time": unread_time,
    }
    by_day = rows.groupBy("_uri", "ds", "_passes").agg(*(c.alias(name) for name, c in figures.items()), *findings())
    with damage_named():
        found = by_day.collect()
    warnings = refuse_misread(log_mapping(night.settings), found)
    filtered, found = sum(row["rows"] for row in found if not row["_passes"]), [row for row in found if row["_passes"]]
    seen: Seen = defaultdict(dict)
    for row in found:
        seen[path_of(row["_uri"])][row["ds"]] = row["rows"], row["checksum"]
    for row in found:
        if row["time"] and seen[path_of(row["_uri"])].keys() == {NO_DAY}:
            raise PipelineError(
                f"{path_of(row['_uri'])}: {row['time']}. Give a pattern such as 'dd/MM/yyyy HH:mm', "
                "'MM/dd/yyyy HH:mm' or 'yyMMddHH', or epoch_seconds or epoch_millis."
            )
    return Survey({path_of(row["_uri"]): row["_uri"] for row in found}, dict(seen), filtered, warnings)


def overlap_of(
    night: Night, rows: DataFrame, uris: dict[str, str], origins: list[Slice], question: Question
) -> Overlap:
    parts = {rank: part for part, rank in question.ranks.items() if part[1] in question.days}
    ranks = pa.Table.from_pylist([{"_uri": uris[path], "ds": day, "rank": n} for n, (path, day) in parts.items()])
    fresh = rows.where("_problem IS NULL").join(F.broadcast(night.spark.createDataFrame(ranks)), ["_uri", "ds"])
    stored = night.frame(ORIGINS, [each.path for each in origins if each.day in question.days])
    stored = stored.where(F.col("part").isin(*question.stored)).withColumn("rank", F.lit(0))
    both = fresh.select(F.col("_match").alias("content"), "rank").unionByName(stored, allowMissingColumns=True)
    counts = both.repartition("content").groupBy("content", "rank", "part").agg(F.count("*").alias("rows"))

    own, rank, equal = F.col("rows"), F.col("rank"), Window.partitionBy("content")
    is_edited = F.coalesce(F.col("part").isin(*question.edited), F.lit(False))
    # New rows go to the earlier versions of edited files first, and only what is left over to other files.
    room = F.sum(F.when(rank > 0, own).when(is_edited, -own).otherwise(0)).over(equal)
    shared = (
        F.when(rank > 0, F.when(rank > F.min(F.when(~is_edited, rank)).over(equal), own).otherwise(0))
        .when(is_edited, own + F.least(room, F.lit(0)))
        .otherwise(F.least(own, room))
    )
    tallies = (
        counts.withColumn("shared", F.greatest(shared, F.lit(0)))
        .groupBy("rank", "part")
        .agg(F.sum(own), F.sum(own * (own - 1) / 2).cast("long"), F.sum("shared"))
        .collect()
    )
    return Overlap(
        question,
        {parts[rank]: Tally(*figures) for rank, _, *figures in tallies if rank},
        {key: Tally(*figures) for rank, key, *figures in tallies if not rank},
    )
