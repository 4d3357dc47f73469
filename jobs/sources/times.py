"""Spark expressions that parse a field's text as a time. `kind` is the column's Spark type in the file."""

import re
from datetime import datetime
from zoneinfo import ZoneInfo

from pyspark.sql import Column
from pyspark.sql import functions as F
from pyspark.sql import types as T

from gme_pipeline.jobs.sources.parsed import NO_NUMBER, Parsed, describe_value
from gme_pipeline.jobs.sources.raw_rows import TIMES
from gme_pipeline.schemas.sources import Time

EARLIEST, LATEST = "1971-01-01", "2101-01-01"  # times outside these are placeholders
ISO_DAY, COMPACT_DAY, HOUR = r"\d{4}[-/]\d\d?[-/]\d\d?", r"20[0-3]\d[01]\d[0-3]\d", r"[0-2]\d"
EPOCHS = {"epoch_seconds": 6, "epoch_millis": 3, "epoch_micros": 0}  # the power of ten to microseconds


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
        .when(value.isNull(), describe_value(str(time.origin), text, f"which {expected}"))
        .when(~usable, describe_value(str(time.origin), text, "a time before 1971 or after 2100"))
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
        value.cast("decimal(38,9)"), ambiguity=F.when(is_unreadable, describe_value(str(version.origin), text, advice))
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
