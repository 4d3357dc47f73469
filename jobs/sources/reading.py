"""A source's files as one typed frame, by its column mapping."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import reduce

from py4j.protocol import Py4JJavaError
from pyspark.errors import PySparkException
from pyspark.sql import Column, DataFrame, SparkSession
from pyspark.sql import functions as F
from pyspark.sql import types as T

from gme_pipeline.jobs.errors import PipelineError
from gme_pipeline.jobs.frames import named
from gme_pipeline.jobs.sources import values
from gme_pipeline.jobs.sources.cells import MALFORMED, TIMES, Cells, NoColumn, Text, as_text
from gme_pipeline.jobs.sources.conditions import with_sql
from gme_pipeline.jobs.sources.dialect import Dialect, dialect_of
from gme_pipeline.jobs.sources.erased import without_erased
from gme_pipeline.jobs.sources.formats import open_cells
from gme_pipeline.jobs.sources.mapping import Mapping
from gme_pipeline.jobs.sources.stand_ins import for_spark
from gme_pipeline.jobs.sources.values import Parsed
from gme_pipeline.schemas.sources import Feature

SECOND_HEADER = "a second header differs from the first; split the file there, or set `columns`"


def read_source(
    spark: SparkSession, mapping: Mapping, paths: list[str], keep_original: bool = False
) -> DataFrame | None:
    """The mapped columns, and beside them `_uri`, `_passes`, `_problem`, `_raw`, `_cut` and what `findings` reads.

    None when the files hold only blank lines. `keep_original` adds the columns of `Cells.original`.
    """
    _require_time_format(spark, mapping)
    groups = [open_cells(spark, mapping.source, *group) for group in by_dialect(mapping, paths).items()]
    lacking = [_keys_lacking(cells, mapping) for cells in groups]
    frames = [_typed(cells, mapping, keep_original, absent) for cells, absent in zip(groups, lacking, strict=True)]
    if not frames:
        return None
    rows = reduce(DataFrame.unionByName, frames)
    if mapping.forgotten:
        rows = without_erased(rows, mapping.forgotten)
    if nowhere := set.intersection(*lacking):
        return rows.withColumn("_doubt", F.lit(f"no row has the key of '{min(nowhere)}', which is a feature"))
    return rows


def by_dialect(mapping: Mapping, paths: Sequence[str]) -> dict[Dialect, dict[str, str]]:
    """Each file, with the one that Spark reads for it."""
    source, groups = mapping.source, defaultdict[Dialect, dict[str, str]](dict)
    top_rows = defaultdict[Dialect, set[tuple[str, ...]]](set)
    found = {path: dialect_of(path, source, mapping.columns, mapping.number_columns) for path in paths}
    with_commas = {each.delimiter for each in found.values() if each and each.decimal == ","}
    for path, dialect in found.items():
        if dialect:
            if dialect.format == "csv" and not dialect.decimal and dialect.delimiter in with_commas:
                dialect = replace(dialect, decimal=",")
            readable, dialect = for_spark(path, source, dialect, mapping.shared_folder)
            untitled = replace(dialect, top_rows=())  # or each file with a title of its own would be a query
            groups[untitled][path] = readable
            top_rows[untitled].update(dialect.top_rows)
    return {replace(each, top_rows=tuple(sorted(top_rows[each]))): files for each, files in groups.items()}


def content_hash(names: list[str]) -> Column:
    # xxhash64 skips nulls, so without the flags ("a", null) would equal (null, "a").
    return F.xxhash64(*(part for name in names for part in (named(name).isNull(), named(name))))


def _time_setting(mapping: Mapping) -> str:
    return f"{mapping.name}.{'created' if mapping.time_is_optional else 'time'}"


def _require_time_format(spark: SparkSession, mapping: Mapping) -> None:
    if mapping.time and (pattern := mapping.time.format) and pattern not in values.EPOCHS:
        try:
            spark.sql("SELECT try_to_timestamp('', :pattern)", {"pattern": pattern}).collect()
        except (PySparkException, Py4JJavaError):
            raise PipelineError(
                f"{_time_setting(mapping)}.format '{pattern}' is neither a Spark pattern, such as "
                f"'dd/MM/yyyy HH:mm', nor one of {', '.join(values.EPOCHS)}."
            ) from None


def _keys_lacking(cells: Cells, mapping: Mapping) -> set[str]:
    """JSON writers leave out a key whose value is missing, so a whole file may lack it."""
    lacking = set()
    for name, how in mapping.features.items() if cells.dialect.format == "json" else ():
        try:
            if not how.sql:
                cells.column(how.column or name)
        except NoColumn:
            lacking.add(name)
    return lacking


def _decimal(dialect: Dialect, kind: T.DataType) -> str | None:
    if isinstance(kind, T.NumericType):
        return "."
    if dialect.format == "json" and dialect.decimal == ",":  # whose own numbers have points all the same
        return values.EITHER
    return dialect.decimal or (values.LIKELY_COMMA if dialect.delimiter == ";" else None)


def _typed(cells: Cells, mapping: Mapping, keep_original: bool, absent: set[str]) -> DataFrame:
    texts: list[Column] = []
    times: list[Column] = []
    shown: dict[str, Column] = {}
    written: list[str] = []  # as text, which may be in another encoding
    parsed: dict[str, Parsed] = {}
    original, dialect = cells.original() if keep_original else {}, cells.dialect

    def take(
        target: str, column: str, parse: Callable[[Text], Parsed], cell: Column | None = None, as_list: bool = False
    ) -> None:
        text = cells.text(cells.column(column) if cell is None else cell, column, as_list)
        texts.append(text.cell.alias(alias := f"_text{len(texts)}"))
        shown[column] = F.col(alias)
        written.append(column)
        parsed[target] = parse(text._replace(cell=F.col(alias)))

    def take_feature(name: str, how: Feature) -> None:
        def parse(text: Text) -> Parsed:
            if name in ("_impressions", "_clicks") and mapping.has_weights:
                return values.parse_weight(text.cell, how.column or name, _decimal(dialect, text.kind))
            if name in ("_impressions", "_clicks"):
                return values.parse_count(text.cell, how.column or "label.sql", _decimal(dialect, text.kind))
            return values.parse_feature(text.cell, text.is_array, how, how.column or name, _decimal(dialect, text.kind))

        cell = F.expr(how.sql) if how.sql else F.lit(None).cast("string") if name in absent else None
        take(name, how.column or name, parse, cell, how.type in ("list", "vector"))

    take("_id", mapping.id, lambda x: values.parse_id(x.cell, mapping.id, x.kind))
    if time := mapping.time:
        setting, zone = _time_setting(mapping), cells.frame.sparkSession.conf.get("spark.sql.session.timeZone") or "UTC"

        def parse_time(text: Text) -> Parsed:
            times.append(values.time_in(text.cell, time, text.kind, zone).alias("_time"))
            return values.parse_time(text.cell, F.col("_time"), time, setting)

        typed = cells.column(time.column)
        may_be_null = any(text[:1].isdigit() for text in mapping.source.nulls)
        if isinstance(kind := cells.text(typed, time.column).kind, TIMES) and not may_be_null:
            texts.append(typed.alias("_typed"))  # which becomes text only for a message
            times.append(F.col("_typed").cast("timestamp").alias("_time"))
            shown[time.column] = as_text(F.col("_typed"), kind)
            parsed["event_time"] = values.parse_time(shown[time.column], F.col("_time"), time, setting)
        else:
            take("event_time", time.column, parse_time)
        if mapping.time_is_optional:
            found = parsed["event_time"]
            parsed["event_time"] = Parsed(found.value, F.when(shown[time.column].isNotNull(), found.problem))
    if label := mapping.label:
        if label.sql:
            cells = with_sql(cells, "_label", label.sql, "impressions.label.sql")
        cell = F.col("_label") if label.sql else None
        take(
            "label",
            label.column or "label",
            lambda x: values.parse_label(x.cell, label, _decimal(dialect, x.kind)),
            cell,
        )
    if mapping.event_id:
        take("event_id", mapping.event_id, lambda x: Parsed(x.cell))
    for name, feature in mapping.features.items():
        take_feature(name, feature)

    passes = counts = F.lit(True)
    if mapping.has_totals:
        parsed["label"] = values.label_of_totals(*(parsed[name].value for name in ("_impressions", "_clicks")))
        counts = F.coalesce(F.col("_impressions") + F.col("_clicks") > 0, F.lit(True)) | F.col("_problem").isNotNull()
    elif mapping.has_weights:
        parsed["_clicks"] = Parsed(parsed["_impressions"].value * parsed["label"].value)
    elif mapping.name == "impressions" and mapping.time and not mapping.label:
        parsed["label"] = Parsed(F.lit(0))  # until a click comes
    if mapping.where:
        cells = with_sql(cells, "_where", mapping.where, f"the condition under `{mapping.name}`")
        passes = F.coalesce(F.col("_where").cast("boolean"), F.lit(False)) | F.col(MALFORMED).isNotNull()
    marks = passes.alias("_passes"), cells.is_another_header().alias("_is_header")
    rows = cells.frame.select("_uri", MALFORMED, *marks, *texts, *(cell.alias(name) for name, cell in original.items()))
    columns = {name: each.value for name, each in parsed.items()} | _notes(dialect, parsed, shown, written)
    rows = rows.select("*", *times)
    rows = rows.select("_uri", "_passes", *original, *(column.alias(name) for name, column in columns.items()))
    raw = F.when(F.col("_problem").isNotNull(), F.col("_raw"))
    return rows.withColumns({"_raw": raw, "_passes": F.col("_passes") & counts})


def _notes(
    dialect: Dialect, parsed: dict[str, Parsed], shown: dict[str, Column], written: list[str]
) -> dict[str, Column]:
    def all_of(note: str) -> list[Column]:
        return [found for each in parsed.values() if (found := getattr(each, note)) is not None]

    nothing, malformed = F.lit(None).cast("string"), F.col(MALFORMED)
    shape = "is not valid JSON" if dialect.format == "json" else "has more or fewer fields than the header"
    garbled = [F.when(shown[name].cast("string").contains("\ufffd"), f"column '{name}'") for name in written]
    cut = (F.when(each.cut, name) for name, each in parsed.items() if each.cut is not None)
    is_whole = malformed.isNull() & F.col("_passes")
    return {
        "_problem": F.coalesce(F.when(malformed.isNotNull(), f"the row {shape}"), *all_of("problem")),
        "_is_malformed": malformed.isNotNull(),
        "_raw": F.coalesce(malformed, F.to_json(F.struct(*(text.alias(name) for name, text in shown.items())))),
        "_cut": F.coalesce(nothing, *cut),  # the first feature that was
        "_ambiguity": F.when(F.col("_is_header"), SECOND_HEADER).when(
            is_whole, F.coalesce(nothing, *all_of("ambiguity"))
        ),
        "_garbled": F.coalesce(*garbled, F.when(malformed.contains("\ufffd"), "a row")),
        "_doubt": F.coalesce(nothing, *all_of("doubt")),
    }
