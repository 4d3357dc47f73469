"""Counting ads' impressions and clicks in Spark, and describing the ads from those counts."""

from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F

from gme_pipeline.jobs.days import shift_day
from gme_pipeline.jobs.frames import day_of, quoted_column
from gme_pipeline.jobs.runtime.night import Night
from gme_pipeline.jobs.warehouse.day_files import DayFile
from gme_pipeline.schemas.sources import Features


def with_counts(events: DataFrame) -> DataFrame:
    """Give every row whole numbers of `_impressions` and `_clicks`.

    A fractional weight is rounded up or down by the row's draw, so that sums stay right on average.
    """
    counts = {"_impressions": F.lit(1), "_clicks": F.col("label")}
    if "_impressions" in events.columns:
        uniform = F.pmod(F.xxhash64("draw"), F.lit(2**16)) / 2**16
        counts = {name: F.coalesce(F.floor(F.col(name) + uniform), default) for name, default in counts.items()}
    return events.withColumns(counts)


def rounded_sum(events: DataFrame, name: str, *group: str) -> Column:
    """Return the aggregate that sums the column `name`, which is `_impressions` or `_clicks`.

    A sum of fractional weights is rounded up or down by a hash of the `group` columns, so that it is right on average.
    Without a `group` it is rounded to the nearest number.
    """
    unweighted_count = F.col("label") if name == "_clicks" else F.lit(1)
    if name not in events.columns:
        return F.sum(unweighted_count).alias(name)
    uniform = F.pmod(F.xxhash64(*group), F.lit(2**16)) / 2**16 if group else F.lit(0.5)
    rounded = F.floor(F.sum(F.coalesce(F.col(name), unweighted_count)) + uniform)
    minimum = 1 if name == "_impressions" else 0
    return F.greatest(rounded, F.lit(minimum)).alias(name)


def daily_counts(events: DataFrame, attributes: Features) -> DataFrame:
    """Return the rows of the table `daily_counts`: each ad's totals by day, and by the night on which they arrived."""
    return events.groupBy("ds", "arrived_ds", "ad_id").agg(
        rounded_sum(events, "_impressions", "ds", "ad_id"),
        rounded_sum(events, "_clicks", "ds", "ad_id"),
        F.max("event_time").alias("event_time"),
        *latest(attributes),
    )


def split_ads(counts: DataFrame, known: DataFrame, threshold: int) -> DataFrame:
    """Return each ad's impressions, clicks and status, which is old above `threshold` impressions and else new.

    `counts` has the daily counts that matter, and `known` the `ad_id` of ads that exist even without any.
    """
    never_shown = known.select("ad_id", F.lit(0).alias("_impressions"), F.lit(0).alias("_clicks"))
    totals = (
        counts.select(*never_shown.columns)
        .unionByName(never_shown)
        .groupBy("ad_id")
        .agg(F.sum("_impressions").alias("impressions"), F.sum("_clicks").alias("clicks"))
    )
    return totals.withColumn("status", F.when(F.col("impressions") > threshold, "old").otherwise("new"))


def logged_ads(night: Night, day_files: list[DayFile]) -> DataFrame:
    """Return the ads of these daily counts, with their attributes and when they were last `_shown`.

    This takes the place of a catalog where there is none.
    """
    attributes = night.settings.logged_attributes
    counts = night.counts(day_files, attributes)
    return counts.groupBy("ad_id").agg(F.max("event_time").alias("_shown"), *latest(attributes))


def is_recent(night: Night, time: Column, days: int | None) -> Column:
    """Return the condition that `time` is within the last `days` days, the night's own included.

    An unknown time counts as recent, and so does any time if `days` is unset.
    """
    return F.coalesce(day_of(time) > shift_day(night.ds, -days), F.lit(True)) if days else F.lit(True)


def latest(attributes: Features) -> list[Column]:
    """Return aggregates that take each attribute's latest value. A row that lacks the value does not erase it."""
    aggregates = []
    for name in attributes:
        column = quoted_column(name)
        # Structs compare by their first field, so the greatest is the latest.
        timed_value = F.when(column.isNotNull(), F.struct("event_time", column.alias("value")))
        aggregates.append(F.max(timed_value)["value"].alias(name))
    return aggregates
