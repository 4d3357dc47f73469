"""Spark expressions that parse a cell's text as an ID, a time, a label or a feature.

A cell is one field of one row. Throughout, `column` is the source column's name for messages, and `kind` is its Spark
type in the file. `decimal` is the file's decimal mark, `EITHER`, `LIKELY_COMMA`, or None if nothing is known of it.
"""

import re
from dataclasses import dataclass, replace
from datetime import datetime
from zoneinfo import ZoneInfo

from pyspark.sql import Column
from pyspark.sql import functions as F
from pyspark.sql import types as T

from gme_pipeline.jobs.sources import patterns
from gme_pipeline.jobs.sources.raw_rows import TIMES, without_padding
from gme_pipeline.schemas.sources import LONGEST_VALUE, Feature, Label, Time

LONGEST_ID = 1_000  # in characters
LONGEST_CELL = 100_000
COUNT_CEILING = 2**48  # a count or a weight must be below this
EARLIEST, LATEST = "1971-01-01", "2101-01-01"  # times outside these are placeholders
NO_NUMBER = ("na", "n/a", "nan", "null", "none", "-", "\\n")  # marks for a missing number, in lower case
CLICKED, NOT_CLICKED = r"1([.,]0+)?|t|true|y|yes", r"0([.,]0+)?|f|false|n|no"
ISO_DAY, COMPACT_DAY, HOUR = r"\d{4}[-/]\d\d?[-/]\d\d?", r"20[0-3]\d[01]\d[0-3]\d", r"[0-2]\d"
EPOCHS = {"epoch_seconds": 6, "epoch_millis": 3, "epoch_micros": 0}  # the power of ten to microseconds
EITHER = "either"  # each number may have either decimal mark
LIKELY_COMMA = "likely comma"  # no number has shown the mark, but the delimiter is a semicolon
# An array or an object as text, but neither a name such as `[EU] sale [new]` nor a GUID in braces.
NESTED = r"""(?s)^(\[(\d*|[\[{].*|[^\[\]]*[,'"][^\[\]]*)\]|\{.*[,:=].*\})$"""
NOT_A_WORD = r"[^\p{L}\p{M}\p{N}]+"


@dataclass(frozen=True)
class Parsed:
    """A parsed column, with expressions that say what is wrong with each value."""

    value: Column
    problem: Column | None = None  # why the value is unusable, which makes its row faulty
    ambiguity: Column | None = None  # why the whole file needs a setting, which stops the load
    cut: Column | None = None  # whether the value was truncated
    doubt: Column | None = None  # why it may be misread, which gives a warning


def parse_id(text: Column, column: str, kind: T.DataType) -> Parsed:
    """Check an ID. One that a spreadsheet or a float has rounded is unusable, since several IDs may round alike."""
    is_rounded = text.contains("+") & text.rlike(r"^\d([.,]\d+)?[eE]\+\d+$")
    if isinstance(kind, T.FloatType | T.DoubleType):
        significand_bits = 24 if isinstance(kind, T.FloatType) else 53
        is_rounded = F.abs(text.cast("double")) >= 2**significand_bits
    problem = (
        F.when(text.isNull(), f"column '{column}' has no ID")
        .when(_is_longer(text, LONGEST_ID), f"column '{column}' has an ID of over {LONGEST_ID:,} characters")
        .when(_is_nested(text), _describe_value(column, text, "an array or an object, where one ID is needed"))
        .when(
            is_rounded,
            _describe_value(column, text, "an ID rounded to a float or scientific notation; export it as text"),
        )
    )
    return Parsed(F.when(problem.isNull(), text), problem)


def time_in(text: Column, time: Time, kind: T.DataType, timezone: str) -> Column:
    """Return the timestamp that the text stands for, or null if it cannot be read."""
    iso = F.when(text.rlike(rf"^{ISO_DAY}(\D|$)"), _parse_iso(text, timezone))
    if isinstance(kind, TIMES):
        value = text.cast("timestamp")
    elif time.format in EPOCHS:
        value = F.coalesce(_parse_epoch(text, EPOCHS[time.format]), iso)
    elif time.format:
        value = F.try_to_timestamp(text, F.lit(time.format))
        is_year_day_month = re.match(r"y+\W?d", time.format)  # read as ISO, its day and month would be swapped
        if not is_year_day_month:
            value = F.coalesce(value, iso)
    else:
        # A number is an epoch, whose digits tell its unit: seconds, milliseconds, microseconds or nanoseconds.
        value = (
            F.when(~text.rlike(r"^\d+(\.\d+)?$"), iso)
            .when(text.rlike(f"^{COMPACT_DAY}{HOUR}$"), None)  # as likely yyyyMMddHH as an epoch
            .when(text.rlike(r"^(9\d{8}|\d{10})(\.|$)"), _parse_epoch(text, EPOCHS["epoch_seconds"]))
            .when(text.rlike(r"^(9\d{11}|\d{13})(\.|$)"), _parse_epoch(text, EPOCHS["epoch_millis"]))
            .when(text.rlike(r"^1\d{15}$"), _parse_epoch(text, EPOCHS["epoch_micros"]))
            .when(text.rlike(r"^1\d{18}$"), _parse_epoch(F.left(text, F.lit(16)), EPOCHS["epoch_micros"]))
        )
        # For speed, the usual form skips those patterns. It begins as `2024-03-04` does, and ends in Z or a digit.
        is_plain = (F.substring(text, 5, 1) == "-") & (F.substring(text, 8, 1) == "-")
        is_plain &= text.endswith("Z") | F.substring(text, -1, 1).between("0", "9")
        value = F.coalesce(F.when(is_plain, text.cast("timestamp")), value)
    return value


def parse_time(text: Column, value: Column, time: Time, setting: str) -> Parsed:
    """Check a parsed time, and say why a missing or implausible one is unusable.

    `value` must be a separate column that holds the result of `time_in`, or Spark would compute that for each use.
    `setting` names the time's setting for messages, such as `impressions.time`.
    """
    expected = f"does not fit {setting}.format" if time.format else f"needs {setting}.format to be read"
    usable = value.between(F.lit(EARLIEST).cast("timestamp"), F.lit(LATEST).cast("timestamp"))
    problem = (
        F.when(usable, F.lit(None).cast("string"))
        .when(text.isNull(), f"column '{time.origin}' has no time")
        .when(value.isNull(), _describe_value(str(time.origin), text, f"which {expected}"))
        .when(~usable, _describe_value(str(time.origin), text, "a time before 1971 or after 2100"))
    )
    return Parsed(F.when(usable, value), problem)


def parse_version(text: Column, time: Column, version: Time) -> Parsed:
    """Return a number that orders the rows of one ad or user: the text's own number, or its time in seconds.

    `time` is what `time_in` makes of the text.
    """
    value = F.unix_micros(time).cast("decimal(19,0)") / 10**6
    if not version.format:
        value = F.coalesce(text.cast("decimal(38,9)"), value)
    is_unreadable = value.isNull() & ~F.lower(text).isin(*NO_NUMBER)
    advice = "which is neither a number nor a time; give `version` a `format` or `sql`"
    return Parsed(
        value.cast("decimal(38,9)"), ambiguity=F.when(is_unreadable, _describe_value(str(version.origin), text, advice))
    )


def parse_label(text: Column, label: Label, decimal: str | None) -> Parsed:
    column = label.column or "label.sql"
    if label.at_least is not None:
        number = parse_number(text, column, decimal)
        value = (number.value >= label.at_least).cast("int")
        ambiguity = number.ambiguity
        advice = "which is not a number"
    else:
        ambiguity = None
        value = F.when(text == "0", 0).when(text == "1", 1)
        value = value.when(text.rlike(f"(?i)^({NOT_CLICKED})$"), 0).when(text.rlike(f"(?i)^({CLICKED})$"), 1)
        advice = "which is not 0/1, true/false or yes/no; for a count or rating set label.at_least"
    problem = F.when(text.isNull(), f"column '{column}' has no label").when(
        value.isNull(), _describe_value(column, text, advice)
    )
    return Parsed(value, problem, ambiguity)


def parse_number(text: Column, column: str, decimal: str | None) -> Parsed:
    """Parse a number that may have thousands separators, and either decimal mark.

    A `decimal` of `EITHER` takes whichever mark the text has. With `LIKELY_COMMA`, a point is read as a decimal mark,
    but noted as a doubt where it might mark thousands.
    """
    # The first pattern fits numbers such as `1.234,5`, and the second `1,234.5`.
    comma_text = F.when(text.rlike(r"^[-+]?(\d*|[1-9]\d{0,2}([. ]\d{3})+)(,\d+)?([eE][-+]?\d+)?$"), text)
    point_text = F.when(text.rlike(r"^[-+]?(\d*|[1-9]\d{0,2}([, ]\d{3})+)(\.\d*)?([eE][-+]?\d+)?$"), text)
    # `translate` deletes the characters that it has no replacement for, which are the thousands separators.
    by_comma = F.translate(comma_text, ",. ", ".").cast("double")
    by_point = F.translate(point_text, ", ", "").cast("double")
    if decimal == ",":
        value = F.coalesce(by_comma, by_point)
    elif decimal == EITHER:
        value = F.coalesce(F.when(text.contains(","), by_comma), by_point)
    else:
        value = F.coalesce(by_point, by_comma)
    value = F.when(F.abs(value) < float("inf"), value)
    ambiguity = F.when(
        text.rlike(r"^[-+]?[1-9]\d{0,2},\d{3}$"),
        _describe_value(column, text, "where the comma may mark decimals or thousands; set `decimal` to ',' or '.'"),
    )
    advice = "not a number; `sql` can strip a currency or unit"
    problem = F.when(value.isNull() & ~F.lower(text).isin(*NO_NUMBER), _describe_value(column, text, advice))
    if decimal == LIKELY_COMMA:
        finding = "whose point was read as a decimal mark; set `decimal` to ',' if it marks thousands, or else to '.'"
        doubt = F.when(text.rlike(r"^[-+]?[1-9]\d{0,2}\.\d{3}$"), _describe_value(column, text, finding))
        return Parsed(value, problem, ambiguity, doubt=doubt)
    return Parsed(value, problem, ambiguity=None if decimal else ambiguity)


def parse_count(text: Column, column: str, decimal: str | None) -> Parsed:
    """Parse a count of impressions or clicks, where a blank is 0.

    If the decimal mark is unknown, it is taken to be a comma in a file delimited by semicolons, and otherwise a point.
    Taken as a point, `1,234` is over a thousand, and `1.234` is an ambiguity, since a count may also be a fraction.
    """
    mark = "," if decimal in (",", LIKELY_COMMA) else "."
    number = parse_number(F.coalesce(text, F.lit("0")), column, EITHER if decimal == EITHER else mark).value
    value = F.when((number >= 0) & (number < COUNT_CEILING), number)
    problem = F.when(value.isNull(), _describe_value(column, text, "not a number from 0 up"))
    if decimal not in (None, LIKELY_COMMA):
        return Parsed(value, problem)
    finding = f"where the '{mark}' may mark decimals or thousands; set `decimal` to ',' or '.'"
    is_ambiguous = text.rlike(rf"^[1-9]\d{{0,2}}[{mark}]\d{{3}}$")
    return Parsed(value, problem, F.when(is_ambiguous, _describe_value(column, text, finding)))


def parse_weight(text: Column, column: str, decimal: str | None) -> Parsed:
    """Parse a row's weight. A blank is 1, since loggers often weight only the rows that they sample."""
    number = parse_number(F.coalesce(text, F.lit("1")), column, decimal)
    value = F.when((number.value > 0) & (number.value < COUNT_CEILING), number.value)
    problem = F.when(value.isNull(), _describe_value(column, text, "not a weight above 0"))
    return Parsed(value, problem, number.ambiguity)


def parse_score(text: Column, column: str, decimal: str | None) -> Parsed:
    """Parse the ranker's logged probability. A blank is an impression that the ranker did not score.

    Any other value that is not a probability stops the load, so that no row is lost.
    """
    value = parse_number(text, column, decimal or EITHER).value
    is_wrong = ~F.coalesce(value.between(0, 1), F.lower(text).isin(*NO_NUMBER))
    advice = "but impressions.score must be a probability from 0 to 1; `score: {sql: ...}` can convert it"
    return Parsed(value, ambiguity=F.when(is_wrong, _describe_value(column, text, advice)))


def raise_to_clicks(impressions: Parsed, clicks: Parsed) -> Parsed:
    """Return a row's count of impressions, or its count of clicks if that is higher.

    It may be, since reports count a click in its own hour, not in its impression's.
    """
    return replace(
        impressions, value=F.when(clicks.value > impressions.value, clicks.value).otherwise(impressions.value)
    )


def parse_vector(cell: Column, is_array: bool, column: str) -> Parsed:
    """Parse a vector of floats from an array or from text.

    The text may be as JSON, NumPy or PostgreSQL write it, or numbers between bars or semicolons.
    """
    pieces = cell if is_array else F.filter(F.split(cell, r'[\s,;|"\[\]{}()]+'), lambda piece: piece != "")
    numbers = F.transform(pieces, lambda piece: piece.cast("float"))
    is_finite = F.forall(numbers, lambda number: F.coalesce(F.abs(number) < float("inf"), F.lit(False)))
    problem = F.when(~is_finite, _describe_value(column, cell.cast("string"), "not a list of finite numbers"))
    return Parsed(F.when(is_finite & (F.size(numbers) > 0), numbers), problem)


def parse_feature(
    cell: Column, is_array: bool, feature: Feature, column: str, decimal: str | None, whole_numbers: bool
) -> Parsed:
    """Parse a feature by its type. `cell` is text, or for a `list` or `vector` possibly an array of texts.

    With `whole_numbers`, a list's item `101.0` becomes `101`.
    """
    if feature.type == "vector":
        return parse_vector(cell, is_array, column)
    if feature.type == "number":
        return parse_number(cell, column, decimal)
    if feature.type == "category":
        value = F.when(F.octet_length(cell) > LONGEST_VALUE, F.left(cell, F.lit(LONGEST_VALUE)))
        return Parsed(value.otherwise(cell), cut=_is_longer(cell, LONGEST_VALUE))
    if is_array:
        pieces = cell
        cut = F.lit(False)
    else:
        text = F.left(cell, F.lit(LONGEST_CELL))
        cut = F.length(cell) > LONGEST_CELL
        pieces = _words(F.lower(text)) if feature.type == "text" else _list_values(text, feature.separator)
    if feature.type == "list":
        pieces = F.transform(pieces, lambda piece: without_padding(piece, whole_numbers))
    trimmed = F.transform(pieces, lambda piece: F.left(piece, F.lit(LONGEST_VALUE)))
    values = F.array_distinct(F.filter(trimmed, lambda piece: piece != ""))
    kept = F.when(F.size(values) > 0, F.slice(values, 1, feature.max_values))
    return Parsed(kept, cut=cut | (F.size(values) > feature.max_values))


def refuse_nested(parsed: Parsed, text: Column, column: str) -> Parsed:
    """Make the load stop at a JSON key that is nested in only some rows, as it does if all rows nest it."""
    finding = "an array or an object, where one value is needed; set the type `list`, or choose a value with `sql`"
    return replace(parsed, ambiguity=F.when(_is_nested(text), _describe_value(column, text, finding)))


def _is_nested(text: Column) -> Column:
    """Return whether the text is an array or an object written out.

    A CSV file has arrays only as text, and so has a JSON key that is an array in only some rows.
    """
    return (text.startswith("[") | text.startswith("{")) & text.rlike(NESTED)


def _is_longer(text: Column, characters: int) -> Column:
    # The length in bytes is known without a scan, so it is tested first.
    return (F.octet_length(text) > characters) & (F.length(text) > characters)


def _words(text: Column) -> Column:
    """Split a text into words. In a script without spaces, each pair of neighboring characters is a word."""
    spaced = F.split(F.regexp_replace(text, patterns.UNSPACED_RUN, " "), NOT_A_WORD)
    return F.concat(spaced, F.regexp_extract_all(text, F.lit(patterns.UNSPACED_PAIR), 1))


def _list_values(text: Column, separator: str) -> Column:
    """Split a list that is written as JSON, printed as `patterns.PRINTED_LIST` describes, or joined by `separator`."""
    inner = F.substring(text, 2, F.length(text) - 2)  # without its brackets
    found = F.regexp_extract_all(inner, F.lit(patterns.printed_value(separator)), 0)
    unquoted = F.transform(
        found, lambda item: F.when(~item.isin(*patterns.NO_VALUE), F.regexp_replace(item, patterns.QUOTED, "$2"))
    )
    printed = F.when(inner.rlike(patterns.SPACED_NUMBERS), F.split(inner, r"\s+")).otherwise(unquoted)
    return F.coalesce(
        F.when(text.startswith("["), F.from_json(text, "array<string>")),
        F.when(text.rlike(patterns.PRINTED_LIST), printed),
        F.split(text, rf"\Q{separator}\E"),
    )


def _parse_iso(text: Column, timezone: str) -> Column:
    """Parse an ISO time, in which the date may have slashes.

    The winter and summer abbreviations of `timezone` are replaced by its offsets, since abbreviations are ambiguous:
    Java would take BST for Bangladesh and AST for Alaska.
    """
    seasons = (datetime(2020, month, 1, tzinfo=ZoneInfo(timezone)) for month in (1, 7))
    own_offsets = {f"{season:%Z}": f"{season:%z}" for season in seasons if f"{season:%Z}".isalpha()}
    offsets = {"BST": "?", "AST": "?"} | own_offsets  # "?" makes the time unreadable, rather than wrong
    for name in sorted(offsets.keys() - {"UTC"}):
        text = F.replace(text, F.lit(f" {name}"), F.lit(offsets[name]))
    return F.regexp_replace(text, r"^(\d+)/(\d+)/", "$1-$2-").cast("timestamp")


def _parse_epoch(text: Column, digits_to_micros: int) -> Column:
    return F.timestamp_micros((text.cast("decimal(25,6)") * 10**digits_to_micros).cast("long"))


def _describe_value(column: str, text: Column, finding: str) -> Column:
    return F.concat(F.lit(f"column '{column}' holds '"), F.left(text, F.lit(80)), F.lit(f"', {finding}"))
