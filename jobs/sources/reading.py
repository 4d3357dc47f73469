"""A source's files as one typed frame, by its column mapping."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import reduce
from operator import or_
from urllib.parse import unquote

import pyarrow as pa
from pyspark.sql import Column, DataFrame, Row, SparkSession
from pyspark.sql import functions as F

from gme_pipeline.jobs.errors import PipelineError
from gme_pipeline.jobs.frames import named
from gme_pipeline.jobs.sources import values
from gme_pipeline.jobs.sources.cells import MALFORMED, Cells, decoded, open_cells
from gme_pipeline.jobs.sources.dialect import Dialect, dialect_of
from gme_pipeline.jobs.sources.values import Parsed
from gme_pipeline.schemas.settings import Settings
from gme_pipeline.schemas.sources import Feature, Features, Label, Source, Time

UNCLOSED = "a quote is never closed, so the rows after it read as one cell; mend the file named"


@dataclass(frozen=True)
class Mapping:
    """Which of a source's columns become which of ours."""

    name: str  # the settings section
    source: Source
    id: str  # the column of the ad's or user's ID, which becomes `_id`
    features: Features
    time: Time | None = None  # becomes `event_time`
    label: Label | None = None
    event_id: str | None = None
    time_is_optional: bool = field(default=False, kw_only=True)

    @property
    def number_columns(self) -> list[str]:
        columns = [each.column or name for name, each in self.features.items() if each.type == "number"]
        return columns + ([self.label.column] if self.label and self.label.at_least is not None else [])


def log_mapping(settings: Settings) -> Mapping:
    log = settings.impressions
    return Mapping("impressions", log, log.ad_id, settings.log_fields, log.time, log.label, log.event_id)


def catalog_mapping(settings: Settings) -> Mapping:
    ads = settings.ads
    id_column = ads.id or settings.impressions.ad_id
    return Mapping("ads", ads, id_column, ads.parsed, ads.created, time_is_optional=True)


def users_mapping(settings: Settings) -> Mapping:
    assert settings.users
    return Mapping("users", settings.users, settings.users.column or settings.users.id, settings.users.features)


def read_source(
    spark: SparkSession, mapping: Mapping, paths: list[str], keep_original: bool = False
) -> DataFrame | None:
    """The mapped columns, and beside them `_uri`, `_problem`, `_raw`, `_cut` and what `findings` reads.

    None when the files hold only blank lines. `keep_original` adds the columns of `Cells.original`.
    """
    by_dialect: dict[Dialect, list[str]] = defaultdict(list)
    for path in paths:
        if dialect := dialect_of(path, mapping.source, mapping.id, mapping.number_columns):
            by_dialect[dialect].append(path)
    frames = [
        _typed(open_cells(spark, mapping.source, dialect, files), mapping, keep_original)
        for dialect, files in by_dialect.items()
    ]
    return reduce(DataFrame.unionByName, frames) if frames else None


def findings() -> list[Column]:
    """Aggregates over a file's rows, for `refuse_misread`."""
    return [F.min("_ambiguity").alias("ambiguity"), F.min("_garbled").alias("garbled")]


def refuse_misread(mapping: Mapping, by_file: Iterable[Row | dict]) -> None:
    """Takes rows of `_uri` and `findings`. Stops where reading on would be a guess."""
    decodes: set[str] = set()
    for row in by_file:
        path = path_of(row["_uri"])
        if row["ambiguity"]:
            raise PipelineError(f"{path}: {row['ambiguity']} under `{mapping.name}`.")
        if row["garbled"] and path not in decodes and not path.endswith(".parquet"):
            try:  # Spark puts U+FFFD for bytes that it cannot decode, but a file may also hold that character
                with pa.transcoding_input_stream(pa.input_stream(path), mapping.source.encoding, "utf-16") as text:
                    while text.read(1 << 20):
                        pass
            except UnicodeDecodeError:
                raise PipelineError(
                    f"{path}: {row['garbled']} is not valid {mapping.source.encoding}. "
                    f"Set {mapping.name}.encoding to the file's encoding, such as cp1252 or latin-1."
                ) from None
            decodes.add(path)


def path_of(uri: str) -> str:
    return "/" + unquote(uri.removeprefix("file:")).lstrip("/")


def source_file() -> Column:
    """`path_of`, in Spark."""
    return decoded(F.regexp_replace("_uri", "^file:/+", "/")).alias("source_file")


def _typed(cells: Cells, mapping: Mapping, keep_original: bool) -> DataFrame:
    decimal = cells.dialect.decimal
    texts: list[Column] = []
    shown: dict[str, Column] = {}
    parsed: dict[str, Parsed] = {}

    def take(target: str, column: str, parse: Callable[[Column, bool], Parsed], how: Feature | None = None) -> None:
        cell = F.expr(how.sql) if how and how.sql else cells.column(column)
        text, is_array = cells.text(cell, column, as_list=bool(how and how.type in ("list", "vector")))
        alias = f"_text{len(texts)}"
        texts.append(text.alias(alias))
        shown[column] = F.col(alias)
        parsed[target] = parse(F.col(alias), is_array)

    def take_feature(name: str, how: Feature) -> None:
        column = how.column or name
        take(name, column, lambda cell, array: values.parse_feature(cell, array, how, column, decimal), how)

    take("_id", mapping.id, lambda text, _: values.parse_id(text, mapping.id))
    if time := mapping.time:
        setting = f"{mapping.name}.{'created' if mapping.time_is_optional else 'time'}"
        take("event_time", time.column, lambda text, _: values.parse_time(text, time, setting))
        if mapping.time_is_optional:
            found = parsed["event_time"]
            parsed["event_time"] = Parsed(found.value, F.when(shown[time.column].isNotNull(), found.problem))
    if label := mapping.label:
        take("label", label.column, lambda text, _: values.parse_label(text, label, decimal))
    if mapping.event_id:
        take("event_id", mapping.event_id, lambda text, _: Parsed(text))
    for name, feature in mapping.features.items():
        take_feature(name, feature)

    nothing, malformed = F.lit(None).cast("string"), F.col(MALFORMED)
    shape = "is not valid JSON" if cells.dialect.format == "json" else "has more or fewer fields than the header"
    problems = [each.problem for each in parsed.values() if each.problem is not None]
    garbled = [F.when(text.cast("string").contains("\ufffd"), f"column '{name}'") for name, text in shown.items()]
    ambiguities = [each.ambiguity for each in parsed.values() if each.ambiguity is not None]
    cuts = [each.cut for each in parsed.values() if each.cut is not None]
    as_json = F.to_json(F.struct(*(text.alias(name) for name, text in shown.items())))
    notes = {
        "_problem": F.coalesce(F.when(malformed.isNotNull(), f"the row {shape}"), *problems),
        "_is_malformed": malformed.isNotNull(),
        "_raw": F.coalesce(malformed, as_json),
        "_cut": F.coalesce(reduce(or_, cuts, F.lit(False)), F.lit(False)),
        "_ambiguity": F.when(F.col("_swallows"), UNCLOSED).when(malformed.isNull(), F.coalesce(nothing, *ambiguities)),
        "_garbled": F.coalesce(*garbled, F.when(malformed.contains("\ufffd"), "a row")),
    }
    original = cells.original() if keep_original else {}
    # Only in a log: a catalog may have so few columns that the lines of a description look like its rows.
    swallows = (cells.swallows_rows() if mapping.label else F.lit(False)).alias("_swallows")
    rows = cells.frame.select(
        "_uri", MALFORMED, swallows, *texts, *(cell.alias(name) for name, cell in original.items())
    )
    columns = {name: each.value for name, each in parsed.items()} | notes
    rows = rows.select("_uri", *original, *(column.alias(name) for name, column in columns.items()))
    return rows.withColumn("_raw", F.when(F.col("_problem").isNotNull(), F.col("_raw")))


def content_hash(names: list[str]) -> Column:
    # xxhash64 skips nulls, so without the flags ("a", null) would equal (null, "a").
    return F.xxhash64(*(part for name in names for part in (named(name).isNull(), named(name))))
