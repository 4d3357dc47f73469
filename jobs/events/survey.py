"""Parsing of a stream's files in Spark, with a summary of each file's rows by day.

The columns `_uri`, `_passes`, `_problem` and `_raw` come from `read_source`, and the keys from `Stream.with_keys`.
"""

from collections import defaultdict
from typing import NamedTuple

from pyspark import StorageLevel
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as F

from gme_pipeline.jobs.errors import PipelineError
from gme_pipeline.jobs.events.streams import NO_DAY, Stream
from gme_pipeline.jobs.frames import read_table
from gme_pipeline.jobs.sources.misreads import NOTES, misread_aggregates, name_damaged_file, path_of, refuse_misread
from gme_pipeline.jobs.sources.reading import read_source


class Summary(NamedTuple):
    """A summary of one file's rows of one day."""

    rows: int
    checksum: int  # the sum of the rows' hashes, which does not depend on their order
    first: int  # the earliest and latest times, in microseconds since 1970
    last: int
    has_keys: bool  # whether every row has a key


Seen = dict[str, dict[str, Summary]]  # by path, then by day


class Survey(NamedTuple):
    """What the first pass over a stream's files found."""

    uris: dict[str, str]  # each file's URI as Spark spells it, by path
    seen: Seen
    filtered: int  # how many rows did not pass the source's filter
    warnings: list[str]


NOTHING_SEEN = Survey({}, {}, 0, [])


def parse_files(spark: SparkSession, stream: Stream, paths: list[str]) -> tuple[DataFrame, Survey]:
    """Return the rows that pass the source's filter, with their keys. A faulty row has a `_problem` and no `_key`."""
    parsed = read_source(spark, stream.mapping(), paths) if paths else None
    if parsed is None:
        blank = dict.fromkeys(("_uri", "_problem", "_raw", "_cut"), F.lit(None).cast("string"))
        no_rows = read_table(spark, stream.table, []).drop("draw", "arrived_ds").withColumns(blank)
        return stream.with_keys(no_rows), NOTHING_SEEN
    return survey_rows(stream, parsed)


def survey_rows(stream: Stream, parsed: DataFrame) -> tuple[DataFrame, Survey]:
    """Add keys to the parsed rows and check them. Return those that pass the source's filter, with their survey."""
    rows = stream.with_keys(stream.name_columns(parsed))
    rows = rows.withColumn("_key", F.when(F.col("_problem").isNull(), F.col("_key")))
    # The rows are cached, so that a file which grows meanwhile is the same to every query.
    # A cache in memory would fill the heap with a few million rows.
    rows = rows.persist(StorageLevel.DISK_ONLY)
    # A note is the reader's remark that a row is faulty, or that its file may have been misread.
    has_note = F.coalesce("_problem", *(f"_{name}" for name in NOTES)).isNotNull()
    figures = {
        "rows": F.count("*"),
        "checksum": F.sum(F.shiftright(F.xxhash64("_content", "_raw"), 16)),  # the shift leaves room for the sum
        "first": F.coalesce(F.min("_time"), F.lit(0)),
        "last": F.coalesce(F.max("_time"), F.lit(0)),
        "has_keys": F.count_if("_has_key") == F.count("*"),
        "has_notes": F.bool_or(has_note),
    }
    aggregates = [figure.alias(name) for name, figure in figures.items()]
    with name_damaged_file():
        groups = rows.groupBy("_uri", "ds", "_passes").agg(*aggregates).collect()
    seen: Seen = defaultdict(dict)
    uris = {}
    filtered = 0
    for group in groups:
        if group["_passes"]:
            path = path_of(group["_uri"])
            uris[path] = group["_uri"]
            seen[path][group["ds"]] = Summary(*(group[name] for name in Summary._fields))
        else:
            filtered += group["rows"]
    warnings = []
    if any(group["has_notes"] for group in groups):
        warnings = _check_notes(stream, rows.where(has_note), seen)
    return rows.where("_passes"), Survey(uris, dict(seen), filtered, warnings)


def _check_notes(stream: Stream, noted_rows: DataFrame, seen: Seen) -> list[str]:
    """Raise an error if the reader's notes show that a file was misread, and otherwise return their warnings.

    This is a query of its own because Spark sorts the rows for any aggregate of text.
    """
    # This matches the message of `parse_time` for a value that looks like a date, but needs another `time.format`.
    has_unreadable_time = F.col("_passes") & F.col("_problem").rlike(r"holds '\d[\d./-]{5}.*time\.format")
    time_problem = F.min(F.when(has_unreadable_time, F.col("_problem"))).alias("time")
    by_file = noted_rows.groupBy("_uri").agg(time_problem, *misread_aggregates()).collect()
    warnings = refuse_misread(stream.mapping(), by_file)
    for notes in by_file:
        path = path_of(notes["_uri"])
        if notes["time"] and seen[path].keys() == {NO_DAY}:  # none of the file's times could be read
            raise PipelineError(
                f"{path}: {notes['time']}. Give a pattern such as 'dd/MM/yyyy HH:mm', "
                "'MM/dd/yyyy HH:mm' or 'yyMMddHH', or epoch_seconds or epoch_millis."
            )
    return warnings
