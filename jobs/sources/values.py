"""One cell's text as an ID, a time, a label or a feature."""

from dataclasses import dataclass

from pyspark.sql import Column
from pyspark.sql import functions as F

from gme_pipeline.schemas.sources import LONGEST_VALUE, Feature, Label, Time

LONGEST_ID = 1_000
LONGEST_CELL = 100_000
EARLIEST, LATEST = "1971-01-01", "2101-01-01"  # times outside these are placeholders
NO_NUMBER = ("na", "n/a", "nan", "null", "none", "-", "\\n")
CLICKED, NOT_CLICKED = r"1([.,]0+)?|true|yes", r"0([.,]0+)?|false|no"
ISO_DAY, COMPACT_DAY, HOUR = r"\d{4}[-/]\d\d?[-/]\d\d?", r"20[0-3]\d[01]\d[0-3]\d", r"[0-2]\d"
NOT_A_WORD = r"[^\p{L}\p{M}\p{N}]+"


@dataclass(frozen=True)
class Parsed:
    value: Column
    problem: Column | None = None  # why the value is unusable
    ambiguity: Column | None = None  # why the whole file needs a setting
    cut: Column | None = None


def parse_id(text: Column, column: str) -> Parsed:
    problem = F.when(text.isNull(), f"column '{column}' has no ID").when(
        F.length(text) > LONGEST_ID, f"column '{column}' has an ID of over {LONGEST_ID:,} characters"
    )
    return Parsed(F.when(problem.isNull(), text), problem)


def parse_time(text: Column, time: Time, setting: str) -> Parsed:
    text = F.trim(text)
    iso = F.when(text.rlike(rf"^{ISO_DAY}(\D|$)"), _iso(text))
    if time.format in ("epoch_seconds", "epoch_millis"):
        value = F.coalesce(_epoch(text, 6 if time.format == "epoch_seconds" else 3), iso)
    elif time.format:
        value = F.coalesce(F.try_to_timestamp(text, F.lit(time.format)), iso)
    else:
        value = (
            F.when(~text.rlike(r"^\d+(\.\d+)?$"), iso)
            .when(text.rlike(f"^{COMPACT_DAY}{HOUR}$"), None)  # as likely yyyyMMddHH as an epoch
            .when(text.rlike(r"^(9\d{8}|\d{10})(\.|$)"), _epoch(text, 6))
            .when(text.rlike(r"^(9\d{11}|\d{13})(\.|$)"), _epoch(text, 3))
            .when(text.rlike(r"^1\d{15}$"), _epoch(text, 0))
            .when(text.rlike(r"^1\d{18}$"), _epoch(F.left(text, F.lit(16)), 0))
        )
    expected = f"does not fit {setting}.format" if time.format else f"needs {setting}.format to be read"
    usable = value.between(F.lit(EARLIEST).cast("timestamp"), F.lit(LATEST).cast("timestamp"))
    problem = (
        F.when(text.isNull(), f"column '{time.column}' has no time")
        .when(value.isNull(), _about(time.column, text, f"which {expected}"))
        .when(~usable, _about(time.column, text, "a time before 1971 or after 2100"))
    )
    return Parsed(F.when(usable, value), problem)


def parse_label(text: Column, label: Label, decimal: str | None) -> Parsed:
    if label.at_least is not None:
        number = parse_number(text, label.column, decimal)
        value, ambiguity = (number.value >= label.at_least).cast("int"), number.ambiguity
        advice = "which is not a number"
    else:
        word, ambiguity = F.lower(F.trim(text)), None
        value = F.when(word.rlike(f"^({NOT_CLICKED})$"), 0).when(word.rlike(f"^({CLICKED})$"), 1)
        advice = "which is not 0/1, true/false or yes/no; for a count or rating set label.at_least"
    problem = F.when(text.isNull(), f"column '{label.column}' has no label").when(
        value.isNull(), _about(label.column, text, advice)
    )
    return Parsed(value, problem, ambiguity)


def parse_number(text: Column, column: str, decimal: str | None) -> Parsed:
    text = F.trim(text)
    comma = F.when(text.rlike(r"^[-+]?(\d*|[1-9]\d{0,2}([. \u00a0]\d{3})+)(,\d+)?([eE][-+]?\d+)?$"), text)
    point = F.when(text.rlike(r"^[-+]?(\d*|[1-9]\d{0,2}([, \u00a0]\d{3})+)(\.\d*)?([eE][-+]?\d+)?$"), text)
    by_comma = F.translate(comma, ",. \u00a0", ".").cast("double")
    by_point = F.translate(point, ", \u00a0", "").cast("double")
    value = F.coalesce(by_comma, by_point) if decimal == "," else F.coalesce(by_point, by_comma)
    value = F.when(F.abs(value) < float("inf"), value)
    open_to_both = F.when(
        text.rlike(r"^[-+]?[1-9]\d{0,2},\d{3}$"),
        _about(column, text, "where the comma may mark decimals or thousands; set `decimal` to ',' or '.'"),
    )
    problem = F.when(value.isNull() & ~F.lower(text).isin(*NO_NUMBER), _about(column, text, "not a number"))
    return Parsed(value, problem, None if decimal else open_to_both)


def parse_vector(cell: Column, is_array: bool, column: str) -> Parsed:
    """An array, or its text as JSON, NumPy and PostgreSQL write it, or numbers between bars or semicolons."""
    pieces = cell if is_array else F.filter(F.split(cell, r'[\s,;|"\[\]{}()]+'), lambda piece: piece != "")
    numbers = F.transform(pieces, lambda piece: piece.cast("float"))
    is_sound = F.forall(numbers, lambda number: F.coalesce(F.abs(number) < float("inf"), F.lit(False)))
    problem = F.when(~is_sound, _about(column, cell.cast("string"), "not a list of finite numbers"))
    return Parsed(F.when(is_sound & (F.size(numbers) > 0), numbers), problem)


def parse_feature(cell: Column, is_array: bool, feature: Feature, column: str, decimal: str | None) -> Parsed:
    """`cell` is text, or for a `list` or `vector` perhaps an array of texts."""
    if feature.type == "vector":
        return parse_vector(cell, is_array, column)
    if feature.type == "number":
        return parse_number(cell, column, decimal)
    if feature.type == "category":
        return Parsed(F.left(F.trim(cell), F.lit(LONGEST_VALUE)), cut=F.length(cell) > LONGEST_VALUE)
    if is_array:
        pieces, cut = cell, F.lit(False)
    else:
        text, cut = F.left(cell, F.lit(LONGEST_CELL)), F.length(cell) > LONGEST_CELL
        if feature.type == "text":
            pieces = F.split(F.lower(text), NOT_A_WORD)
        else:
            as_json = F.when(text.startswith("["), F.from_json(text, "array<string>"))
            pieces = F.coalesce(as_json, F.split(text, rf"\Q{feature.separator}\E"))
    trimmed = F.transform(pieces, lambda piece: F.left(F.trim(piece), F.lit(LONGEST_VALUE)))
    values = F.array_distinct(F.filter(trimmed, lambda piece: piece != ""))
    kept = F.when(F.size(values) > 0, F.slice(values, 1, feature.max_values))
    return Parsed(kept, cut=cut | (F.size(values) > feature.max_values))


def _iso(text: Column) -> Column:
    return F.regexp_replace(text, r"^(\d+)/(\d+)/", "$1-$2-").cast("timestamp")


def _epoch(text: Column, digits_to_micros: int) -> Column:
    return F.timestamp_micros((text.cast("decimal(25,6)") * 10**digits_to_micros).cast("long"))


def _about(column: str, text: Column, finding: str) -> Column:
    return F.concat(F.lit(f"column '{column}' holds '"), F.left(text, F.lit(80)), F.lit(f"', {finding}"))
