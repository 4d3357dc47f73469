"""Files of one dialect as a Spark frame whose cells can be had as text, whatever the format."""

import difflib
from dataclasses import dataclass
from functools import reduce
from operator import or_

import pyarrow as pa
from pyspark.errors import AnalysisException
from pyspark.sql import Column, DataFrame, DataFrameReader, SparkSession
from pyspark.sql import functions as F
from pyspark.sql import types as T

from gme_pipeline.jobs.errors import PipelineError, one_line
from gme_pipeline.jobs.frames import literal_paths, named
from gme_pipeline.jobs.sources.dialect import Dialect, plain
from gme_pipeline.schemas.sources import Source

MALFORMED = "_malformed"
DEEPEST_NESTING = 8


@dataclass(frozen=True)
class Cells:
    frame: DataFrame  # the source's columns, `_uri`, `_block`, and MALFORMED with the text of a ragged row
    dialect: Dialect
    path: str  # the first of the files, for messages

    @property
    def own_fields(self) -> list[T.StructField]:
        return [field for field in self.frame.schema if field.name not in ("_uri", "_block", MALFORMED)]

    def original(self) -> dict[str, Column]:
        """The row as the file has it, and a key that sorts one file's rows into their order."""
        return {
            "_original": F.struct(*(named(field.name).alias(field.name) for field in self.own_fields)),
            "_position": F.struct("_block", F.monotonically_increasing_id()),
        }

    def swallows_rows(self) -> Column:
        """Whether a quote that was never closed has made one cell of the rows after it."""
        if self.dialect.format != "csv":
            return F.lit(False)
        columns, mark = self.frame.columns[: len(self.dialect.columns)], self.dialect.delimiter
        cell = rf"(?:(?!\Q{mark}\E).)*+"
        three_rows = rf"(?:\r?\n{cell}(?:\Q{mark}\E{cell}){{{len(columns) - 1}}}){{3}}"
        text = F.coalesce(F.col(MALFORMED), named(columns[-1]))
        return text.contains("\n") & text.rlike(three_rows)

    def column(self, name: str) -> Column:
        """Case and stray spaces do not count. A name with dots is a nested column, unless one has that name."""
        fields, whole = self.frame.schema, self._match(self.frame.schema, name)
        parts = [whole] if whole else name.split(".")
        if len(parts) > DEEPEST_NESTING:
            raise PipelineError(f"'{name}' is nested more than {DEEPEST_NESTING} deep.")
        found: list[str] = []
        for part in parts:
            if not (match := self._match(fields, part)):
                raise self._missing(name)
            found.append(match)
            inner = fields[match].dataType
            inner = inner.elementType if isinstance(inner, T.ArrayType) else inner
            fields = inner if isinstance(inner, T.StructType) else T.StructType()
        return reduce(Column.getField, found[1:], named(found[0]))

    def text(self, cell: Column, name: str, as_list: bool = False) -> tuple[Column, bool]:
        """The cell as text, null when blank; or as an array of texts, which the flag then says."""
        try:
            kind = self.frame.select(cell).schema[0].dataType
        except AnalysisException as error:
            raise PipelineError(f"{self.path}: the sql of '{name}' fails: {one_line(error)}") from None
        element = kind.elementType if isinstance(kind, T.ArrayType) else kind
        if isinstance(element, T.StructType | T.MapType | T.ArrayType):
            raise PipelineError(
                f"{self.path}: column '{name}' is a {kind.simpleString()}. "
                f"Name a field of it with `column: {name}.field`, or use `sql`."
            )
        if isinstance(kind, T.ArrayType):
            texts = F.transform(cell, lambda value: _as_text(value, element))
            if as_list:
                return texts, True
            text = F.array_join(texts, " ")
        else:
            text = _as_text(cell, kind)
        return F.when(F.trim(text) != "", text), False

    def _match(self, fields: T.StructType, name: str) -> str | None:
        matches = [each for each in fields.names if plain(each) == plain(name)]
        if len(matches) > 1 or (matches and sum(plain(c) == plain(name) for c in self.dialect.columns) > 1):
            raise PipelineError(f"{self.path} has more than one column named '{name}'.")
        return matches[0] if matches else None

    def _missing(self, name: str) -> PipelineError:
        names = [field.name for field in self.own_fields]
        nearest = difflib.get_close_matches(name, names, n=1)
        advice = f"Did you mean '{nearest[0]}'?" if nearest else f"It has: {', '.join(names[:30])[:500]}."
        if self.dialect.format == "csv" and not nearest:
            advice += " For another separator set `delimiter`; for a file without a header, `columns`."
        if "\ufffd" in "".join(names):
            advice = "Its header is in another encoding: set `encoding`."
        return PipelineError(f"{self.path} has no column '{name}'. {advice}")


def open_cells(spark: SparkSession, source: Source, dialect: Dialect, paths: list[str]) -> Cells:
    reader = spark.read.options(recursiveFileLookup=True, columnNameOfCorruptRecord=MALFORMED)
    if dialect.format == "csv":
        frame = _csv(reader, source, dialect, paths)
    elif dialect.format == "json":
        encoding = None if source.encoding == "utf-8" else source.encoding
        frame = reader.json(literal_paths(paths), primitivesAsString=True, encoding=encoding)
        frame = frame.select("*", *_origin())
    else:
        frame = _with_nanoseconds(reader.parquet(*literal_paths(paths)).select("*", *_origin()), dialect)
    if MALFORMED not in frame.columns:
        frame = frame.withColumn(MALFORMED, F.lit(None).cast("string"))
    for key in {*dialect.folder_keys}:
        if plain(key) not in map(plain, frame.columns):
            value = decoded(F.regexp_extract(decoded(F.col("_uri")), rf".*/\Q{key}\E=([^/]*)/", 1))
            frame = frame.withColumn(key, F.nullif(value, F.lit("__HIVE_DEFAULT_PARTITION__")))
    return Cells(frame, dialect, paths[0])


def decoded(text: Column) -> Column:
    return F.coalesce(F.try_url_decode(F.replace(text, F.lit("+"), F.lit("%2B"))), text)


def _csv(reader: DataFrameReader, source: Source, dialect: Dialect, paths: list[str]) -> DataFrame:
    seen: set[str] = set()
    names = []
    for at, name in enumerate(dialect.columns):
        names.append(name if name and plain(name) not in seen else f"_c{at}")
        seen.add(plain(name))
    frame = reader.csv(
        literal_paths(paths),
        schema=T.StructType([T.StructField(name, T.StringType()) for name in (*names, MALFORMED)]),
        sep=dialect.delimiter.replace("\\", "\\\\"),
        escape=dialect.escape,
        encoding=source.encoding,
        multiLine=True,
        lineSep=dialect.line_end,
        ignoreLeadingWhiteSpace=True,
        ignoreTrailingWhiteSpace=True,
    ).select("*", *_origin())
    cells = [F.nullif(F.trim(named(name)), F.lit("")) for name in names]
    not_data = {"\x1f".join(filter(None, row[: len(names)])) for row in ((), *dialect.top_rows)}
    first_cells = {row[0] for row in dialect.top_rows if row[0]}
    suspect = reduce(or_, [cells[0].isNull(), *(cells[0].endswith(cell) for cell in first_cells)])
    joined = F.replace(F.concat_ws("\x1f", *cells), F.lit("\ufeff"))
    return frame.where(~(suspect & joined.isin(*not_data)))


def _with_nanoseconds(frame: DataFrame, dialect: Dialect) -> DataFrame:
    """Spark reads these times as plain integers."""
    for field in dialect.schema or ():
        if pa.types.is_timestamp(field.type) and isinstance(frame.schema[field.name].dataType, T.LongType):
            micros = (named(field.name) - named(field.name) % 1000).cast("decimal(19,0)") / 1000
            time = F.timestamp_micros(micros.cast("long"))
            wall_clock = F.convert_timezone(F.current_timezone(), F.lit("UTC"), time.cast("timestamp_ntz"))
            frame = frame.withColumn(field.name, time if field.type.tz else wall_clock)
    return frame


def _origin() -> list[Column]:
    return [F.col("_metadata.file_path").alias("_uri"), F.col("_metadata.file_block_start").alias("_block")]


def _as_text(value: Column, kind: T.DataType) -> Column:
    if isinstance(kind, T.FloatType | T.DoubleType):
        # pandas turns integers into floats as soon as one is missing: 7.0 is still 7.
        spelled = value.cast("string")
        large = F.regexp_replace(spelled.cast("decimal(38,6)").cast("string"), r"\.?0+$", "")
        whole_or_large = (value == F.rint(value)) | (F.abs(value) >= 1e7)
        return F.when(~F.isnan(value), F.coalesce(F.when(whole_or_large, large), spelled))
    if isinstance(kind, T.TimestampType):
        return F.date_format(value, "yyyy-MM-dd HH:mm:ss.SSSSSSXXX")
    return value.cast("string")
