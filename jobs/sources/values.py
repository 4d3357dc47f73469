"""One cell's text as an ID, a time, a label or a feature."""

import re
from dataclasses import dataclass, replace
from datetime import datetime
from zoneinfo import ZoneInfo

from pyspark.sql import Column
from pyspark.sql import functions as F
from pyspark.sql import types as T

from gme_pipeline.jobs.sources import patterns
from gme_pipeline.jobs.sources.cells import TIMES, without_padding
from gme_pipeline.schemas.sources import LONGEST_VALUE, Feature, Label, Time

LONGEST_ID = 1_000
LONGEST_CELL = 100_000
EARLIEST, LATEST = "1971-01-01", "2101-01-01"  # times outside these are placeholders
NO_NUMBER = ("na", "n/a", "nan", "null", "none", "-", "\\n")
CLICKED, NOT_CLICKED = r"1([.,]0+)?|t|true|y|yes", r"0([.,]0+)?|f|false|n|no"
ISO_DAY, COMPACT_DAY, HOUR = r"\d{4}[-/]\d\d?[-/]\d\d?", r"20[0-3]\d[01]\d[0-3]\d", r"[0-2]\d"
EPOCHS = {"epoch_seconds": 6, "epoch_millis": 3, "epoch_micros": 0}  # the digits that each lacks
EITHER, LIKELY_COMMA = "either", "likely comma"
# An array or an object as text, but neither a name such as `[EU] sale [new]` nor a GUID in braces.
NESTED = r"""(?s)^(\[(\d*|[\[{].*|[^\[\]]*[,'"][^\[\]]*)\]|\{.*[,:=].*\})$"""
NOT_A_WORD = r"[^\p{L}\p{M}\p{N}]+"


@dataclass(frozen=True)
class Parsed:
    value: Column
    problem: Column | None = None  # why the value is unusable
    ambiguity: Column | None = None  # why the whole file needs a setting
    cut: Column | None = None
    doubt: Column | None = None  # why it may be misread


def parse_id(text: Column, column: str, kind: T.DataType) -> Parsed:
    is_rounded = text.contains("+") & text.rlike(r"^\d([.,]\d+)?[eE]\+\d+$")
    if isinstance(kind, T.FloatType | T.DoubleType):
        is_rounded = F.abs(text.cast("double")) >= 2 ** (24 if isinstance(kind, T.FloatType) else 53)
    problem = (
        F.when(text.isNull(), f"column '{column}' has no ID")
        .when(_is_longer(text, LONGEST_ID), f"column '{column}' has an ID of over {LONGEST_ID:,} characters")
        .when(_is_nested(text), _about(column, text, "an array or an object, where one ID is needed"))
        .when(is_rounded, _about(column, text, "an ID rounded to a float or scientific notation; export it as text"))
    )
    return Parsed(F.when(problem.isNull(), text), problem)


def time_in(text: Column, time: Time, kind: T.DataType, timezone: str) -> Column:
    iso = F.when(text.rlike(rf"^{ISO_DAY}(\D|$)"), _iso(text, timezone))
    if isinstance(kind, TIMES):
        value = text.cast("timestamp")
    elif time.format in EPOCHS:
        value = F.coalesce(_epoch(text, EPOCHS[time.format]), iso)
    elif time.format:
        value = F.try_to_timestamp(text, F.lit(time.format))
        if not re.match(r"y+\W?d", time.format):  # or else ISO would swap the day and the month
            value = F.coalesce(value, iso)
    else:
        value = (
            F.when(~text.rlike(r"^\d+(\.\d+)?$"), iso)
            .when(text.rlike(f"^{COMPACT_DAY}{HOUR}$"), None)  # as likely yyyyMMddHH as an epoch
            .when(text.rlike(r"^(9\d{8}|\d{10})(\.|$)"), _epoch(text, 6))
            .when(text.rlike(r"^(9\d{11}|\d{13})(\.|$)"), _epoch(text, 3))
            .when(text.rlike(r"^1\d{15}$"), _epoch(text, 0))
            .when(text.rlike(r"^1\d{18}$"), _epoch(F.left(text, F.lit(16)), 0))
        )
        # The usual form, without a zone's name, needs none of those patterns.
        is_plain = (F.substring(text, 5, 1) == "-") & (F.substring(text, 8, 1) == "-")
        is_plain &= text.endswith("Z") | F.substring(text, -1, 1).between("0", "9")
        value = F.coalesce(F.when(is_plain, text.cast("timestamp")), value)
    return value


def parse_time(text: Column, value: Column, time: Time, setting: str) -> Parsed:
    """`value` is a column of its own that holds `time_in`, or else Spark would compute that for each use."""
    expected = f"does not fit {setting}.format" if time.format else f"needs {setting}.format to be read"
    usable = value.between(F.lit(EARLIEST).cast("timestamp"), F.lit(LATEST).cast("timestamp"))
    problem = (
        F.when(usable, F.lit(None).cast("string"))
        .when(text.isNull(), f"column '{time.origin}' has no time")
        .when(value.isNull(), _about(str(time.origin), text, f"which {expected}"))
        .when(~usable, _about(str(time.origin), text, "a time before 1971 or after 2100"))
    )
    return Parsed(F.when(usable, value), problem)


def parse_version(text: Column, time: Column, version: Time) -> Parsed:
    """Return a number by which versions sort. `time` is what `time_in` makes of the text."""
    value = F.unix_micros(time).cast("decimal(19,0)") / 10**6
    if not version.format:
        value = F.coalesce(text.cast("decimal(38,9)"), value)
    is_unread = value.isNull() & ~F.lower(text).isin(*NO_NUMBER)
    advice = "which is neither a number nor a time; give `version` a `format` or `sql`"
    return Parsed(value.cast("decimal(38,9)"), ambiguity=F.when(is_unread, _about(str(version.origin), text, advice)))


def parse_label(text: Column, label: Label, decimal: str | None) -> Parsed:
    column = label.column or "label.sql"
    if label.at_least is not None:
        number = parse_number(text, column, decimal)
        value, ambiguity = (number.value >= label.at_least).cast("int"), number.ambiguity
        advice = "which is not a number"
    else:
        ambiguity = None
        value = F.when(text == "0", 0).when(text == "1", 1)
        value = value.when(text.rlike(f"(?i)^({NOT_CLICKED})$"), 0).when(text.rlike(f"(?i)^({CLICKED})$"), 1)
        advice = "which is not 0/1, true/false or yes/no; for a count or rating set label.at_least"
    problem = F.when(text.isNull(), f"column '{column}' has no label").when(
        value.isNull(), _about(column, text, advice)
    )
    return Parsed(value, problem, ambiguity)


def parse_number(text: Column, column: str, decimal: str | None) -> Parsed:
    """A `decimal` of `EITHER` takes whichever mark the text has; one of `LIKELY_COMMA` takes a point with doubt."""
    comma = F.when(text.rlike(r"^[-+]?(\d*|[1-9]\d{0,2}([. ]\d{3})+)(,\d+)?([eE][-+]?\d+)?$"), text)
    point = F.when(text.rlike(r"^[-+]?(\d*|[1-9]\d{0,2}([, ]\d{3})+)(\.\d*)?([eE][-+]?\d+)?$"), text)
    by_comma = F.translate(comma, ",. ", ".").cast("double")
    by_point = F.translate(point, ", ", "").cast("double")
    by_mark = {",": by_comma, EITHER: F.when(text.contains(","), by_comma)}.get(decimal or "")
    value = F.coalesce(by_point, by_comma) if by_mark is None else F.coalesce(by_mark, by_point)
    value = F.when(F.abs(value) < float("inf"), value)
    open_to_both = F.when(
        text.rlike(r"^[-+]?[1-9]\d{0,2},\d{3}$"),
        _about(column, text, "where the comma may mark decimals or thousands; set `decimal` to ',' or '.'"),
    )
    advice = "not a number; `sql` can strip a currency or unit"
    problem = F.when(value.isNull() & ~F.lower(text).isin(*NO_NUMBER), _about(column, text, advice))
    if decimal == LIKELY_COMMA:
        finding = "whose point was read as a decimal mark; set `decimal` to ',' if it marks thousands, or else to '.'"
        doubt = F.when(text.rlike(r"^[-+]?[1-9]\d{0,2}\.\d{3}$"), _about(column, text, finding))
        return Parsed(value, problem, open_to_both, doubt=doubt)
    return Parsed(value, problem, None if decimal else open_to_both)


def parse_count(text: Column, column: str, decimal: str | None) -> Parsed:
    """A blank is 0. Unless the decimal mark is known, `1,234` in a file with commas counts thousands.

    So does `1.234` in a file with semicolons. With the other mark, either may be a fraction, which is an ambiguity.
    """
    mark = "," if decimal in (",", LIKELY_COMMA) else "."
    number = parse_number(F.coalesce(text, F.lit("0")), column, EITHER if decimal == EITHER else mark).value
    value = F.when((number >= 0) & (number < 2**48), number)
    problem = F.when(value.isNull(), _about(column, text, "not a number from 0 up"))
    if decimal not in (None, LIKELY_COMMA):
        return Parsed(value, problem)
    finding = f"where the '{mark}' may mark decimals or thousands; set `decimal` to ',' or '.'"
    is_open = text.rlike(rf"^[1-9]\d{{0,2}}[{mark}]\d{{3}}$")
    return Parsed(value, problem, F.when(is_open, _about(column, text, finding)))


def parse_weight(text: Column, column: str, decimal: str | None) -> Parsed:
    """A blank is 1, since loggers often weight only the rows that they sample."""
    number = parse_number(F.coalesce(text, F.lit("1")), column, decimal)
    value = F.when((number.value > 0) & (number.value < 2**48), number.value)
    return Parsed(value, F.when(value.isNull(), _about(column, text, "not a weight above 0")), number.ambiguity)


def parse_score(text: Column, column: str, decimal: str | None) -> Parsed:
    """A blank is an impression that the ranker did not score. Any other value stops the load, so no row is lost."""
    value = parse_number(text, column, decimal or EITHER).value
    is_wrong = ~F.coalesce(value.between(0, 1), F.lower(text).isin(*NO_NUMBER))
    advice = "but impressions.score must be a probability from 0 to 1; `score: {sql: ...}` can convert it"
    return Parsed(value, ambiguity=F.when(is_wrong, _about(column, text, advice)))


def covering_clicks(impressions: Parsed, clicks: Parsed) -> Parsed:
    """Raise a row's impressions to its clicks. Reports count a click in its own hour, not in its impression's."""
    return replace(
        impressions, value=F.when(clicks.value > impressions.value, clicks.value).otherwise(impressions.value)
    )


def parse_vector(cell: Column, is_array: bool, column: str) -> Parsed:
    """An array, or its text as JSON, NumPy and PostgreSQL write it, or numbers between bars or semicolons."""
    pieces = cell if is_array else F.filter(F.split(cell, r'[\s,;|"\[\]{}()]+'), lambda piece: piece != "")
    numbers = F.transform(pieces, lambda piece: piece.cast("float"))
    is_sound = F.forall(numbers, lambda number: F.coalesce(F.abs(number) < float("inf"), F.lit(False)))
    problem = F.when(~is_sound, _about(column, cell.cast("string"), "not a list of finite numbers"))
    return Parsed(F.when(is_sound & (F.size(numbers) > 0), numbers), problem)


def parse_feature(
    cell: Column, is_array: bool, feature: Feature, column: str, decimal: str | None, whole_numbers: bool
) -> Parsed:
    """`cell` is text, or for a `list` or `vector` perhaps an array of texts."""
    if feature.type == "vector":
        return parse_vector(cell, is_array, column)
    if feature.type == "number":
        return parse_number(cell, column, decimal)
    if feature.type == "category":
        value = F.when(F.octet_length(cell) > LONGEST_VALUE, F.left(cell, F.lit(LONGEST_VALUE)))
        return Parsed(value.otherwise(cell), cut=_is_longer(cell, LONGEST_VALUE))
    if is_array:
        pieces, cut = cell, F.lit(False)
    else:
        text, cut = F.left(cell, F.lit(LONGEST_CELL)), F.length(cell) > LONGEST_CELL
        pieces = _words(F.lower(text)) if feature.type == "text" else _list_values(text, feature.separator)
    if feature.type == "list":
        pieces = F.transform(pieces, lambda piece: without_padding(piece, whole_numbers))
    trimmed = F.transform(pieces, lambda piece: F.left(piece, F.lit(LONGEST_VALUE)))
    values = F.array_distinct(F.filter(trimmed, lambda piece: piece != ""))
    kept = F.when(F.size(values) > 0, F.slice(values, 1, feature.max_values))
    return Parsed(kept, cut=cut | (F.size(values) > feature.max_values))


def refusing_nested(parsed: Parsed, text: Column, column: str) -> Parsed:
    """Stop at a JSON key that is nested in only some rows, as one that is nested in all of them does."""
    finding = "an array or an object, where one value is needed; set the type `list`, or choose a value with `sql`"
    return replace(parsed, ambiguity=F.when(_is_nested(text), _about(column, text, finding)))


def _is_nested(text: Column) -> Column:
    """A CSV file has arrays only as text, and so has a JSON key that is an array in only some rows."""
    return (text.startswith("[") | text.startswith("{")) & text.rlike(NESTED)


def _is_longer(text: Column, characters: int) -> Column:
    return (F.octet_length(text) > characters) & (F.length(text) > characters)  # bytes need no counting


def _words(text: Column) -> Column:
    spaced = F.split(F.regexp_replace(text, patterns.UNSPACED_RUN, " "), NOT_A_WORD)
    return F.concat(spaced, F.regexp_extract_all(text, F.lit(patterns.UNSPACED_PAIR), 1))


def _list_values(text: Column, separator: str) -> Column:
    inner = F.substring(text, 2, F.length(text) - 2)
    found = F.regexp_extract_all(inner, F.lit(patterns.printed_value(separator)), 0)
    unquoted = F.transform(
        found, lambda x: F.when(~x.isin(*patterns.NO_VALUE), F.regexp_replace(x, patterns.QUOTED, "$2"))
    )
    printed = F.when(inner.rlike(patterns.SPACED_NUMBERS), F.split(inner, r"\s+")).otherwise(unquoted)
    return F.coalesce(
        F.when(text.startswith("["), F.from_json(text, "array<string>")),
        F.when(text.rlike(patterns.PRINTED_LIST), printed),
        F.split(text, rf"\Q{separator}\E"),
    )


def _iso(text: Column, timezone: str) -> Column:
    """A zone's short name is the `timezone`'s own, if it has it. Java takes BST for Bangladesh and AST for Alaska."""
    seasons = (datetime(2020, month, 1, tzinfo=ZoneInfo(timezone)) for month in (1, 7))
    offsets = {"BST": "?", "AST": "?"} | {f"{each:%Z}": f"{each:%z}" for each in seasons if f"{each:%Z}".isalpha()}
    for name in sorted(offsets.keys() - {"UTC"}):
        text = F.replace(text, F.lit(f" {name}"), F.lit(offsets[name]))
    return F.regexp_replace(text, r"^(\d+)/(\d+)/", "$1-$2-").cast("timestamp")


def _epoch(text: Column, digits_to_micros: int) -> Column:
    return F.timestamp_micros((text.cast("decimal(25,6)") * 10**digits_to_micros).cast("long"))


def _about(column: str, text: Column, finding: str) -> Column:
    return F.concat(F.lit(f"column '{column}' holds '"), F.left(text, F.lit(80)), F.lit(f"', {finding}"))
