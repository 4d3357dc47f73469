"""Parsing the raw rows of files of one dialect into the columns that the source's mapping names.

A `cell` is the Spark expression for one field of a row. An `origin` is where the settings take a value from: a column's
name, or SQL.
"""

from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F
from pyspark.sql import types as T

from gme_pipeline.jobs.sources import numbers, times, values
from gme_pipeline.jobs.sources.conditions import ID_PARTS, with_computed, with_sql
from gme_pipeline.jobs.sources.dialect import Dialect
from gme_pipeline.jobs.sources.erased import IS_ERASED, mark_erased
from gme_pipeline.jobs.sources.mapping import ColumnMapping
from gme_pipeline.jobs.sources.parsed import Parsed
from gme_pipeline.jobs.sources.raw_rows import MALFORMED, TIMES, IfArray, RawRows, Text, as_text
from gme_pipeline.schemas.sources import COMPUTED_USER_ID, SCORE, Sql, Time, is_text_column, origin_of

SECOND_HEADER = "a second header differs from the first; split the file there, or set `columns`"


def time_setting(mapping: ColumnMapping) -> str:
    """Return the name of the source's time setting. Only the catalog's, `ads.created`, is optional."""
    return f"{mapping.name}.{'created' if mapping.time_is_optional else 'time'}"


def _decimal_mark_for(dialect: Dialect, kind: T.DataType) -> str | None:
    """Return the `decimal` with which `numbers.py` should parse a column of the Spark type `kind`."""
    if isinstance(kind, T.NumericType):
        return "."
    if dialect.format == "json" and dialect.decimal == ",":  # JSON's native numbers still have decimal points
        return numbers.EITHER
    return dialect.decimal or (numbers.LIKELY_COMMA if dialect.delimiter == ";" else None)


class _Texts:
    """A collector of the columns that a mapping names. They get their own projection, so that each is computed once."""

    def __init__(self, raw_rows: RawRows) -> None:
        self.raw_rows = raw_rows
        self.columns: list[Column] = []
        self.times: list[Column] = []  # computed from `columns`, in a later projection
        self.by_name: dict[str, Column] = {}  # each column's text, by the user's name for the column
        self.decoded_names: list[str] = []  # of the columns that are read as text, and so may be wrongly decoded

    def find(self, origin: str | Sql, name: str, text_types: tuple[type, ...]) -> Column:
        """Return the source column that `origin` names, or a new column that computes its SQL.

        The SQL sees the columns of the Spark types `text_types` as normalized text. `name` is for messages.
        """
        if isinstance(origin, str):
            return self.raw_rows.column(origin)
        target = f"_computed{len(self.columns)}"
        self.raw_rows = with_computed(self.raw_rows, target, origin.sql, name, text_types)
        return F.col(target)

    def add(self, cell: Column, name: str, if_array: IfArray = "refuse") -> Text:
        """Add the cell's normalized text to the projection, and return a reference to it."""
        text = self.raw_rows.text(cell, name, if_array)
        self.by_name[name] = self._project(text.cell)
        self.decoded_names.append(name)
        return text._replace(cell=self.by_name[name])

    def add_id(self, origin: str | Sql) -> Text:
        return self.add(self.find(origin, str(origin), ID_PARTS), str(origin))

    def add_time(self, time: Time) -> tuple[Column, Column]:
        """Return the cell's text, and the time that it stands for."""
        name = str(time.origin)
        cell = self.find(time.origin, name, (T.StringType,))
        kind = self.raw_rows.text(cell, name).kind
        # A typed time need not go through text, unless the setting `nulls` may list a date that stands for no time.
        may_be_null = any(text[:1].isdigit() for text in self.raw_rows.source.nulls)
        if isinstance(kind, TIMES) and not may_be_null:
            cell = self._project(cell)
            self.by_name[name] = as_text(cell, kind)  # computed only for a message
            value = cell.cast("timestamp")
        else:
            zone = self.raw_rows.frame.sparkSession.conf.get("spark.sql.session.timeZone") or "UTC"
            value = times.time_in(self.add(cell, name).cell, time, kind, zone)
        alias = f"_time{len(self.times)}"
        self.times.append(value.alias(alias))
        return self.by_name[name], F.col(alias)

    def _project(self, cell: Column) -> Column:
        alias = f"_text{len(self.columns)}"
        self.columns.append(cell.alias(alias))
        return F.col(alias)


def _parse_feature(texts: _Texts, mapping: ColumnMapping, name: str, is_absent: bool) -> Parsed:
    feature = mapping.features[name]
    column = feature.column or name
    origin = origin_of(name, feature)
    text_types = ID_PARTS if name == COMPUTED_USER_ID else ()
    cell = F.lit(None).cast("string") if is_absent else texts.find(origin, name, text_types)
    feeds_text_encoder = is_text_column(name)
    is_prose = feature.type == "text" or feeds_text_encoder
    if_array: IfArray
    if feature.type in ("list", "vector"):
        if_array = "keep"
    elif is_prose:
        if_array = "join"
    else:
        if_array = "refuse"
    text = texts.add(cell, column, if_array)
    decimal = _decimal_mark_for(texts.raw_rows.dialect, text.kind)
    is_json = texts.raw_rows.dialect.format == "json"
    # The ranker's logged score, a row's weight and its totals are listed among the features, under reserved names.
    if name == SCORE:
        return numbers.parse_score(text.cell, feature.column or "score.sql", decimal)
    if name in ("_impressions", "_clicks") and mapping.has_weights:
        return numbers.parse_weight(text.cell, column, decimal)
    if name in ("_impressions", "_clicks"):
        # JSON's own numbers have decimal points.
        return numbers.parse_count(text.cell, feature.column or "label.sql", decimal or ("." if is_json else None))
    parsed = values.parse_feature(text.cell, text.is_array, feature, column, decimal, mapping.source.whole_numbers)
    if is_json and feature.type == "category" and not (feature.sql or is_prose):
        return values.refuse_nested(parsed, text.cell, column)
    return parsed


def parse_columns(raw_rows: RawRows, mapping: ColumnMapping, keep_original: bool, absent: set[str]) -> DataFrame:
    """Parse the raw rows of one dialect into the mapped columns and their diagnostics."""
    original = raw_rows.original() if keep_original else {}
    dialect = raw_rows.dialect
    texts = _Texts(raw_rows)
    text = texts.add_id(mapping.id)
    parsed = {"_id": values.parse_id(text.cell, str(mapping.id), text.kind)}
    if mapping.time:
        time_text, time = texts.add_time(mapping.time)
        parsed_time = times.parse_time(time_text, time, mapping.time, time_setting(mapping))
        is_allowed_blank = time_text.isNull() & F.lit(mapping.time_is_optional)
        parsed["event_time"] = Parsed(parsed_time.value, F.when(~is_allowed_blank, parsed_time.problem))
    if mapping.version:
        parsed["_version"] = times.parse_version(*texts.add_time(mapping.version), mapping.version)
    if label := mapping.label:
        if label.sql:
            texts.raw_rows = with_sql(texts.raw_rows, "_label", label.sql, "impressions.label.sql")
        text = texts.add(F.col("_label") if label.sql else raw_rows.column(label.column), label.column or "label")
        parsed["label"] = values.parse_label(text.cell, label, _decimal_mark_for(dialect, text.kind))
    if mapping.event_id:
        parsed["event_id"] = Parsed(texts.add_id(mapping.event_id).cell)
    for name in mapping.features:
        parsed[name] = _parse_feature(texts, mapping, name, is_absent=name in absent)

    raw_rows = texts.raw_rows
    passes = F.lit(True)
    is_counted = F.lit(True)  # false for a row of totals that are all zero
    if mapping.has_totals:
        parsed["_impressions"] = numbers.raise_to_clicks(parsed["_impressions"], parsed["_clicks"])
        parsed["label"] = Parsed((parsed["_clicks"].value > 0).cast("int"))
        has_traffic = F.coalesce(F.col("_impressions") + F.col("_clicks") > 0, F.lit(True))
        is_counted = has_traffic | F.col("_problem").isNotNull()
    elif mapping.has_weights:
        parsed["_clicks"] = Parsed(parsed["_impressions"].value * parsed["label"].value)
    elif mapping.name == "impressions" and mapping.time and not mapping.label:
        parsed["label"] = Parsed(F.lit(0))  # until a click comes
    if mapping.where:
        raw_rows = with_sql(raw_rows, "_where", mapping.where, f"the condition under `{mapping.name}`")
        # A malformed row cannot be tested. It passes, so that it is reported as faulty.
        passes = F.coalesce(F.col("_where").cast("boolean"), F.lit(False)) | F.col(MALFORMED).isNotNull()
    raw_rows = mark_erased(raw_rows, mapping.forgotten)
    flags = [(passes & ~F.col(IS_ERASED)).alias("_passes"), raw_rows.is_another_header().alias("_is_header")]
    original_columns = (cell.alias(name) for name, cell in original.items())
    rows = raw_rows.frame.select("_uri", MALFORMED, IS_ERASED, *flags, *texts.columns, *original_columns)
    columns = {name: result.value for name, result in parsed.items()}
    columns |= _diagnostic_columns(dialect, parsed, texts.by_name, texts.decoded_names)
    rows = rows.select("*", *texts.times)
    rows = rows.select("_uri", "_passes", *original, *(column.alias(name) for name, column in columns.items()))
    raw_if_faulty = F.when(F.col("_problem").isNotNull(), F.col("_raw"))
    return rows.withColumns({"_raw": raw_if_faulty, "_passes": F.col("_passes") & is_counted})


def _diagnostic_columns(
    dialect: Dialect, parsed: dict[str, Parsed], texts: dict[str, Column], decoded_names: list[str]
) -> dict[str, Column]:
    """Return the columns that say what is wrong or doubtful in each row.

    `_problem` says why a row is unusable, and `_raw` holds its text. `_ambiguity` stops the load, and `_doubt` gives a
    warning. `_garbled` says where the row has U+FFFD, the character that replaces undecodable bytes.
    """

    def collect(note: str) -> list[Column]:
        columns = (getattr(result, note) for result in parsed.values())
        return [column for column in columns if column is not None]

    null_text = F.lit(None).cast("string")  # `coalesce` needs an argument even if `collect` finds none
    malformed = F.col(MALFORMED)
    shape = "is not valid JSON" if dialect.format == "json" else "has more or fewer fields than the header"
    garbled = [F.when(texts[name].cast("string").contains("\ufffd"), f"column '{name}'") for name in decoded_names]
    cut = (F.when(result.cut, name) for name, result in parsed.items() if result.cut is not None)
    is_used = malformed.isNull() & F.col("_passes")
    ambiguity = F.when(F.col("_is_header"), SECOND_HEADER).when(is_used, F.coalesce(null_text, *collect("ambiguity")))
    if "_version" in parsed:  # the version also orders the rows of ended ads, which do not pass the filter
        ambiguity = F.coalesce(ambiguity, F.when(malformed.isNull(), parsed["_version"].ambiguity))
    return {
        "_problem": F.coalesce(F.when(malformed.isNotNull(), f"the row {shape}"), *collect("problem")),
        "_is_malformed": malformed.isNotNull(),
        "_raw": F.coalesce(malformed, F.to_json(F.struct(*(text.alias(name) for name, text in texts.items())))),
        "_cut": F.coalesce(null_text, *cut),  # the first feature that was truncated
        "_ambiguity": ambiguity,
        "_garbled": F.coalesce(*garbled, F.when(malformed.contains("\ufffd"), "a row")),
        "_doubt": F.when(~F.col(IS_ERASED), F.coalesce(null_text, *collect("doubt"))),
    }
