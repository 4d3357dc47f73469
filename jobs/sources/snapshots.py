"""A catalog of ads, or of users, as one row for each ID."""

from pyspark.sql import Column, DataFrame, SparkSession, Window
from pyspark.sql import functions as F

from gme_pipeline.jobs.errors import PipelineError
from gme_pipeline.jobs.frames import day_of, named
from gme_pipeline.jobs.sources.listing import SourceFile
from gme_pipeline.jobs.sources.reading import Mapping, content_hash, findings, path_of, read_source, refuse_misread


def one_row_each(rows: DataFrame, mapping: Mapping, ds: str) -> DataFrame:
    """Adds `_chosen`, true on one row of each ID that exists on `ds`, and `_repeat` on its other rows.

    The newest `created` wins, then the row with the fewest gaps; never the order of the rows.
    """
    created: Column = F.col("event_time") if mapping.time else F.lit(None).cast("timestamp")
    exists = F.col("_id").isNotNull() & ~F.col("_is_malformed") & F.coalesce(day_of(created) <= ds, F.lit(True))
    names = sorted(mapping.features)
    gaps = sum((named(name).isNull().cast("int") for name in names), F.lit(0))
    best = Window.partitionBy("_id").orderBy(exists.desc(), created.desc(), gaps, content_hash(["_id", *names]))
    is_first = F.row_number().over(best) == 1
    return rows.withColumns({"_chosen": exists & is_first, "_repeat": exists & ~is_first})


def parse_snapshot(
    spark: SparkSession, mapping: Mapping, files: list[SourceFile], ds: str
) -> tuple[DataFrame, dict[str, int], list[str]]:
    """The rows as `one_row_each` marks them, how many are repeated, quarantined and cut, and warnings."""
    rows = read_source(spark, mapping, [file.path for file in files])
    if rows is None:
        raise PipelineError(f"{files[0].path} is empty.")
    rows = one_row_each(rows, mapping, ds).persist()
    tallies = {
        "repeated": F.count_if("_repeat"),
        "quarantined": F.count("_problem"),
        "cut": F.count_if(F.col("_cut") & F.col("_chosen")),
    }
    extras = [F.min("_problem").alias("problem"), *findings()]
    if mapping.time:
        unread = F.col("_problem").contains("created.format")
        extras.append(F.when(F.count("event_time") == 0, F.min(F.when(unread, F.col("_problem")))).alias("time"))
    by_file = rows.groupBy("_uri").agg(*(c.alias(name) for name, c in tallies.items()), *extras).collect()
    refuse_misread(mapping, by_file)
    for row in by_file:
        if mapping.time and row["time"]:
            raise PipelineError(f"{path_of(row['_uri'])}: {row['time']}.")
    warnings = [
        f"{path_of(row['_uri'])} has {row['quarantined']:,} faulty rows, such as: {row['problem']}."
        for row in by_file
        if row["problem"]
    ]
    return rows, {name: sum(row[name] for row in by_file) for name in tallies}, warnings
