"""Spark expressions that parse a field's text as a number, a count, a weight or a logged score.

Throughout, `column` is the source column's name for messages.
`decimal` is the file's decimal mark, `EITHER`, `LIKELY_COMMA`, or None if nothing is known of it.
"""

from dataclasses import replace

from pyspark.sql import Column
from pyspark.sql import functions as F

from gme_pipeline.jobs.sources.parsed import NO_NUMBER, Parsed, describe_value

COUNT_CEILING = 2**48  # a count or a weight must be below this
EITHER = "either"  # each number may have either decimal mark
LIKELY_COMMA = "likely comma"  # no number has shown the mark, but the delimiter is a semicolon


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
        describe_value(column, text, "where the comma may mark decimals or thousands; set `decimal` to ',' or '.'"),
    )
    advice = "not a number; `sql` can strip a currency or unit"
    problem = F.when(value.isNull() & ~F.lower(text).isin(*NO_NUMBER), describe_value(column, text, advice))
    if decimal == LIKELY_COMMA:
        finding = "whose point was read as a decimal mark; set `decimal` to ',' if it marks thousands, or else to '.'"
        doubt = F.when(text.rlike(r"^[-+]?[1-9]\d{0,2}\.\d{3}$"), describe_value(column, text, finding))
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
    problem = F.when(value.isNull(), describe_value(column, text, "not a number from 0 up"))
    if decimal not in (None, LIKELY_COMMA):
        return Parsed(value, problem)
    finding = f"where the '{mark}' may mark decimals or thousands; set `decimal` to ',' or '.'"
    is_ambiguous = text.rlike(rf"^[1-9]\d{{0,2}}[{mark}]\d{{3}}$")
    return Parsed(value, problem, F.when(is_ambiguous, describe_value(column, text, finding)))


def parse_weight(text: Column, column: str, decimal: str | None) -> Parsed:
    """Parse a row's weight. A blank is 1, since loggers often weight only the rows that they sample."""
    number = parse_number(F.coalesce(text, F.lit("1")), column, decimal)
    value = F.when((number.value > 0) & (number.value < COUNT_CEILING), number.value)
    problem = F.when(value.isNull(), describe_value(column, text, "not a weight above 0"))
    return Parsed(value, problem, number.ambiguity, doubt=number.doubt)


def parse_score(text: Column, column: str, decimal: str | None) -> Parsed:
    """Parse the ranker's logged probability. A blank is an impression that the ranker did not score.

    Any other value that is not a probability stops the load, so that no row is lost.
    """
    value = parse_number(text, column, decimal or EITHER).value
    is_wrong = ~F.coalesce(value.between(0, 1), F.lower(text).isin(*NO_NUMBER))
    advice = "but impressions.score must be a probability from 0 to 1; `score: {sql: ...}` can convert it"
    return Parsed(value, ambiguity=F.when(is_wrong, describe_value(column, text, advice)))


def raise_to_clicks(impressions: Parsed, clicks: Parsed) -> Parsed:
    """Return a row's count of impressions, or its count of clicks if that is higher.

    It may be, since reports count a click in its own hour, not in its impression's.
    """
    return replace(
        impressions, value=F.when(clicks.value > impressions.value, clicks.value).otherwise(impressions.value)
    )
