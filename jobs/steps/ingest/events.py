"""Deciding, row by row, what is kept, what is a copy and what is refused."""

from pyspark.sql import Column, DataFrame, Window
from pyspark.sql import functions as F

from gme_pipeline.jobs.frames import named
from gme_pipeline.jobs.sources.reading import content_hash
from gme_pipeline.schemas.sources import Features


def event_columns(fields: Features) -> list[str]:
    return ["ad_id", "event_time", "label", "event_id", *sorted(fields)]


def judged(
    delivered: DataFrame, stored: DataFrame, fields: Features, lateness_days: int, by_arrival: bool
) -> DataFrame:
    """Adds `draw`, `_fate` (kept, duplicate, late, quarantined or read_before), and `_problem` and `_raw`.

    `delivered` has the parsed columns, `ds`, `arrived_ds`, `_too_late` and `_read_before`. `stored` has the
    warehouse's events that they may repeat. Events without an ID are copies only of stored rows that equal
    them, one for one; with `by_arrival` they never are.
    """
    columns = event_columns(fields)
    event_id, is_stored, content = F.col("event_id"), F.col("_is_stored"), F.col("_content")
    is_usable = F.col("_problem").isNull()
    stored = stored.where(event_id.isNotNull()) if by_arrival else stored
    before = stored.select(
        content_hash(columns).alias("_content"),
        "event_id",
        "event_time",
        "ad_id",
        "arrived_ds",
        F.lit(True).alias("_is_stored"),
    )
    rows = (
        delivered.withColumns({"_content": content_hash(columns), "_is_stored": F.lit(False)})
        .unionByName(before, allowMissingColumns=True)
        .withColumn("_has_id", event_id.isNotNull() & is_usable)
        .withColumn(
            "_identity",
            F.when(F.col("_has_id"), F.concat(F.lit("="), event_id)).otherwise(
                F.concat_ws(" ", content, is_usable, F.col("arrived_ds") if by_arrival else F.lit(""))
            ),
        )
        .repartition("_identity")
    )

    copies = Window.partitionBy("_identity", "_content").orderBy(is_stored.desc(), "arrived_ds", "_uri")
    stored_copies = F.sum(is_stored.cast("long")).over(copies)  # they come first, so the running sum has them
    copy = F.row_number().over(copies) - stored_copies
    is_copy = F.when(F.col("_has_id"), copy + stored_copies > 1).otherwise(copy <= stored_copies)

    # The first event to arrive under an ID owns it. Several that arrive together are all refused: then the
    # least hash (`owner`) and the greatest (`rival`) differ. An ID may be used again once the lateness has passed.
    nearby = (
        Window.partitionBy("_identity")
        .orderBy(F.unix_date(F.to_date("event_time")))
        .rangeBetween(-lateness_days, lateness_days)
    )
    owner, rival = (
        F.min(F.struct(~is_stored, "arrived_ds", order.alias("order"), "ad_id", "event_time")).over(nearby)
        for order in (content, F.bitwise_not(content))
    )
    rows = rows.withColumns({"_copy": copy, "_is_copy": is_copy, "_owner": owner, "_rival": rival})
    is_alone = (F.col("_owner.order") == content) & (F.col("_rival.order") == F.bitwise_not(content))
    other = F.when(F.col("_owner.order") == content, F.col("_rival")).otherwise(F.col("_owner"))
    conflict = F.format_string(
        "event ID '%s' also names a different event, of ad '%s' at %s",
        event_id,
        other["ad_id"],
        other["event_time"].cast("string"),
    )
    lateness = F.format_string(
        f"late: an event of %s arrived on %s, past impressions.lateness_days ({lateness_days})",
        F.col("ds"),
        F.col("arrived_ds"),
    )
    fate = (
        F.when(~is_usable, "quarantined")
        .when(F.col("_is_copy"), F.when(F.col("_read_before"), "read_before").otherwise("duplicate"))
        .when(F.col("_too_late"), "late")
        .when(F.col("_has_id") & ~is_alone, "quarantined")
        .otherwise("kept")
    )
    problem = F.coalesce("_problem", F.when(fate == "late", lateness).when(fate == "quarantined", conflict))
    return rows.where(~is_stored).select(
        *map(named, columns),
        "ds",
        "arrived_ds",
        "_uri",
        "_cut",
        F.xxhash64(content, "_copy", "arrived_ds").alias("draw"),
        fate.alias("_fate"),
        problem.alias("_problem"),
        F.coalesce("_raw", F.when(problem.isNotNull(), F.to_json(F.struct(*map(named, columns))))).alias("_raw"),
    )


def daily_counts(events: DataFrame, attributes: Features) -> DataFrame:
    return events.groupBy("ds", "arrived_ds", "ad_id").agg(
        F.count("*").alias("_impressions"),
        F.sum("label").alias("_clicks"),
        F.max("event_time").alias("event_time"),
        *latest(attributes),
    )


def latest(attributes: Features) -> list[Column]:
    """Aggregates that take each attribute's latest value; a row that lacks it does not erase it."""
    return [
        F.max(F.when(named(name).isNotNull(), F.struct("event_time", named(name).alias("value"))))["value"].alias(name)
        for name in attributes
    ]
