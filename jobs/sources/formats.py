"""The Spark readers for each file format. Files that share a dialect are opened together."""

from collections import Counter

import pyarrow as pa
from pyspark.sql import Column, DataFrame, DataFrameReader, SparkSession
from pyspark.sql import functions as F
from pyspark.sql import types as T

from gme_pipeline.jobs.frames import literal_paths, quoted_column
from gme_pipeline.jobs.sources.dialect import Dialect, fold_name
from gme_pipeline.jobs.sources.raw_rows import MALFORMED, UNIT_SEPARATOR, RawRows
from gme_pipeline.jobs.sources.transcoding import ORIGINAL
from gme_pipeline.schemas.sources import Source

CASE_SENSITIVE = "spark.sql.caseSensitive"


def open_raw_rows(spark: SparkSession, source: Source, dialect: Dialect, files: dict[str, str]) -> RawRows:
    """Open files of one dialect as unparsed rows.

    `files` maps each file's path to the path that Spark reads for it, which may be a link or a transcoded copy.
    """
    reader = spark.read.options(recursiveFileLookup=True, columnNameOfCorruptRecord=MALFORMED)
    paths = literal_paths(files.values())
    names = [fold_name(name) for name in dialect.columns]
    ambiguous_names = {name for name in names if names.count(name) > 1}
    if dialect.format == "csv":
        frame = _read_csv(reader, source, dialect, paths)
    elif dialect.format == "json":
        encoding = None if dialect.encoding == "utf-8" else dialect.encoding
        reader = reader.options(primitivesAsString=True, encoding=encoding)
        schema = _drop_ambiguous_fields(_json_schema(spark, reader, paths), ambiguous_names)
        frame = reader.json(paths, schema).select("*", *_file_position_columns())
    else:
        frame = reader.load(paths, dialect.format).select("*", *_file_position_columns())
        frame = _convert_nanosecond_times(frame, dialect)
    if dialect.is_copy:
        # A copy's path contains the original's, which is the one that rows must report.
        original = percent_decode(F.regexp_extract("_uri", ORIGINAL, 1))
        with_bucket_scheme = F.regexp_replace(original, "^/(s3|gs|az)%3A/", "$1://")
        frame = frame.withColumn("_uri", F.regexp_replace(with_bucket_scheme, "^/", "file:/"))
    if MALFORMED not in frame.columns:
        frame = frame.withColumn(MALFORMED, F.lit(None).cast("string"))
    # A Hive-style folder, `key=value`, gives a column. Its value is escaped twice: by its writer, and in the URI.
    for key in {*dialect.folder_keys}:
        if fold_name(key) not in map(fold_name, frame.columns):
            value = percent_decode(F.regexp_extract(percent_decode(F.col("_uri")), rf".*/\Q{key}\E=([^/]*)/", 1))
            frame = frame.withColumn(key, F.nullif(value, F.lit("__HIVE_DEFAULT_PARTITION__")))
    return RawRows(frame, source, dialect, next(iter(files)), ambiguous_names)


def percent_decode(text: Column) -> Column:
    """Decode percent escapes, keeping `+` as it is. Text that cannot be decoded is returned unchanged."""
    return F.coalesce(F.try_url_decode(F.replace(text, F.lit("+"), F.lit("%2B"))), text)


def _read_csv(reader: DataFrameReader, source: Source, dialect: Dialect, paths: list[str]) -> DataFrame:
    """Read every field as text. A column whose name is blank or repeated is named by its position."""
    seen: set[str] = set()
    names = []
    for position, name in enumerate(dialect.columns):
        names.append(name if name and fold_name(name) not in seen else f"_c{position}")
        seen.add(fold_name(name))
    frame = reader.csv(
        paths,
        schema=T.StructType([T.StructField(name, T.StringType()) for name in (*names, MALFORMED)]),
        sep=dialect.delimiter.replace("\\", "\\\\"),
        escape=dialect.escape,
        quote="" if source.quoted is False else '"',
        encoding=dialect.encoding,
        multiLine=True,
        lineSep=dialect.line_end,
        ignoreLeadingWhiteSpace=True,
        ignoreTrailingWhiteSpace=True,
    ).select("*", *_file_position_columns())
    # Drop blank rows, titles and headers. Testing the first cell spares most rows the full comparison.
    cells = [F.nullif(F.trim(quoted_column(name)), F.lit("")) for name in names]
    blank_row = ()
    not_data = {UNIT_SEPARATOR.join(filter(None, row[: len(names)])) for row in (blank_row, *dialect.top_rows)}
    first_cells = {"", *(row[0] for row in dialect.top_rows)}
    byte_order_mark = F.lit("\ufeff")  # `replace` deletes it, as it is given no replacement
    is_suspect = cells[0].isNull() | F.replace(cells[0], byte_order_mark).isin(*first_cells)
    joined = F.replace(F.concat_ws(UNIT_SEPARATOR, *cells), byte_order_mark)
    return frame.where(~(is_suspect & joined.isin(*not_data)))


def _json_schema(spark: SparkSession, reader: DataFrameReader, paths: list[str]) -> T.StructType:
    previous = spark.conf.get(CASE_SENSITIVE) or "false"
    spark.conf.set(CASE_SENSITIVE, "true")  # or else two keys that differ in case only are an error
    try:
        return reader.json(paths).schema
    finally:
        spark.conf.set(CASE_SENSITIVE, previous)


def _drop_ambiguous_fields(fields: T.StructType, ambiguous_names: set[str]) -> T.StructType:
    """Drop the fields, at any depth, whose names differ only in case or spacing. Record them in `ambiguous_names`."""

    def drop_nested(kind: T.DataType) -> T.DataType:
        if isinstance(kind, T.ArrayType):
            return T.ArrayType(drop_nested(kind.elementType))
        return _drop_ambiguous_fields(kind, ambiguous_names) if isinstance(kind, T.StructType) else kind

    counts = Counter(map(fold_name, fields.names))
    ambiguous_names |= {name for name, count in counts.items() if count > 1}
    unique = [field for field in fields if counts[fold_name(field.name)] == 1]
    return T.StructType([T.StructField(field.name, drop_nested(field.dataType)) for field in unique])


def _convert_nanosecond_times(frame: DataFrame, dialect: Dialect) -> DataFrame:
    """Convert nanosecond timestamps, which Spark reads as plain integers, to Spark's timestamps."""
    for field in dialect.schema or ():
        if pa.types.is_timestamp(field.type) and isinstance(frame.schema[field.name].dataType, T.LongType):
            nanos = quoted_column(field.name)
            micros = (nanos - nanos % 1000).cast("decimal(19,0)") / 1000
            time = F.timestamp_micros(micros.cast("long"))
            # A time without a zone is stored as if it were UTC, so undo the cast's shift to the session's zone.
            wall_clock = F.convert_timezone(F.current_timezone(), F.lit("UTC"), time.cast("timestamp_ntz"))
            frame = frame.withColumn(field.name, time if field.type.tz else wall_clock)
    return frame


def _file_position_columns() -> list[Column]:
    """Return `_uri`, which names a row's file, and `_block`, the byte at which Spark's split of that file begins."""
    return [F.col("_metadata.file_path").alias("_uri"), F.col("_metadata.file_block_start").alias("_block")]
