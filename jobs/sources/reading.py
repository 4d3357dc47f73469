"""The reader that turns a source's files into one typed DataFrame, following the source's column mapping."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache, reduce
from itertools import chain
from threading import Thread

from py4j.protocol import Py4JJavaError
from pyspark.errors import PySparkException
from pyspark.sql import Column, DataFrame, SparkSession
from pyspark.sql import functions as F

from gme_pipeline.jobs.errors import PipelineError
from gme_pipeline.jobs.frames import quoted_column
from gme_pipeline.jobs.sources import times
from gme_pipeline.jobs.sources.dialect import Dialect, dialect_of
from gme_pipeline.jobs.sources.formats import open_raw_rows
from gme_pipeline.jobs.sources.mapping import ColumnMapping
from gme_pipeline.jobs.sources.parsing import parse_columns, time_setting
from gme_pipeline.jobs.sources.raw_rows import NoColumn, RawRows
from gme_pipeline.jobs.sources.transcoding import for_spark
from gme_pipeline.schemas.sources import SCORE, Time, source_column_of


def read_source(
    spark: SparkSession, mapping: ColumnMapping, paths: list[str], keep_original: bool = False
) -> DataFrame | None:
    """Read the files into the mapped columns, or return None if they hold only blank lines.

    The result also has the file's `_uri`, the diagnostic columns of `parsing.py`, and `_passes`.
    That is false for a row that fails the source's filter, is an erased user's, or has totals of zero.
    Among the diagnostic columns, `_doubt` gives a warning and rejects no row.
    `keep_original` adds the file's own columns, unparsed.
    """
    _load_case_tables(spark)
    _require_time_format(spark, mapping.time, time_setting(mapping))
    # `version` is the time or number that orders the rows of one ad or user.
    _require_time_format(spark, mapping.version, f"{mapping.name}.version")
    files_by_dialect = by_dialect(mapping, paths)
    groups = [open_raw_rows(spark, mapping.source, dialect, files) for dialect, files in files_by_dialect.items()]
    lacking = [_absent_features(raw_rows, mapping) for raw_rows in groups]
    frames = [
        parse_columns(raw_rows, mapping, keep_original, absent)
        for raw_rows, absent in zip(groups, lacking, strict=True)
    ]
    if not frames:
        return None
    rows = reduce(DataFrame.unionByName, frames)
    absent_everywhere = set.intersection(*lacking)
    if SCORE in absent_everywhere:
        groups[0].column(mapping.features[SCORE].column or "")  # raises the usual error for a missing column
    if absent_everywhere:
        return rows.withColumn("_doubt", F.lit(f"no row has the key of '{min(absent_everywhere)}', which is a feature"))
    return rows


def by_dialect(mapping: ColumnMapping, paths: Sequence[str]) -> dict[Dialect, dict[str, str]]:
    """Group the files by dialect. Each group maps a file's path to the path that Spark reads for it."""
    groups = defaultdict[Dialect, dict[str, str]](dict)
    top_rows = defaultdict[Dialect, set[tuple[str, ...]]](set)
    dialects = {path: dialect_of(path, mapping.source, mapping.columns, mapping.number_columns) for path in paths}
    decimal_comma_delimiters = {
        dialect.delimiter for dialect in dialects.values() if dialect and dialect.decimal == ","
    }
    for path, dialect in dialects.items():
        if not dialect:
            continue
        # A file whose numbers do not show its decimal mark follows the other files with its delimiter.
        if dialect.format == "csv" and not dialect.decimal and dialect.delimiter in decimal_comma_delimiters:
            dialect = replace(dialect, decimal=",")
        readable, dialect = for_spark(path, mapping, dialect)
        # `top_rows` are a file's header and any title above it. Files that differ only in those share one query.
        untitled = replace(dialect, top_rows=())
        groups[untitled][path] = readable
        top_rows[untitled].update(dialect.top_rows)
    return {replace(dialect, top_rows=tuple(sorted(top_rows[dialect]))): files for dialect, files in groups.items()}


def content_hash(names: list[str]) -> Column:
    """Return a 64-bit hash of these columns."""
    # xxhash64 skips nulls, so without the flags ("a", null) would equal (null, "a").
    flags_and_values = ((quoted_column(name).isNull(), quoted_column(name)) for name in names)
    return F.xxhash64(*chain.from_iterable(flags_and_values))


@cache
def _load_case_tables(spark: SparkSession) -> None:
    """Run the session's first `lower`, which takes seconds, on another core while the first real query is built."""

    def lower_a_letter() -> None:
        with suppress(Exception):  # the session may have ended meanwhile
            spark.sql("SELECT lower('A')").collect()

    Thread(target=lower_a_letter, daemon=True).start()


def _require_time_format(spark: SparkSession, time: Time | None, setting: str) -> None:
    """Raise an error if the time has a `format` that is not valid."""
    pattern = time.format if time else None
    if pattern and pattern not in times.EPOCHS:
        try:
            spark.sql("SELECT try_to_timestamp('', :pattern)", {"pattern": pattern}).collect()
        except (PySparkException, Py4JJavaError):
            raise PipelineError(
                f"{setting}.format '{pattern}' is neither a Spark pattern, such as "
                f"'dd/MM/yyyy HH:mm', nor one of {', '.join(times.EPOCHS)}."
            ) from None


def _absent_features(raw_rows: RawRows, mapping: ColumnMapping) -> set[str]:
    """Return the features that these files lack and are allowed to lack.

    JSON writers leave out a key whose value is missing. A log's older files may be from before its score was logged.
    """
    lacking = set()
    for name, feature in mapping.features.items():
        column = source_column_of(name, feature)
        try:
            if column is not None and (raw_rows.dialect.format == "json" or name == SCORE):
                raw_rows.column(column)
        except NoColumn:
            lacking.add(name)
    return lacking
