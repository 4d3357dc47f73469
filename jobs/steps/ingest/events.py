"""Deciding, row by row, what is kept, what is a copy and what is refused."""

from collections.abc import Iterable

from pyspark.sql import Column, DataFrame, Window
from pyspark.sql import functions as F

from gme_pipeline.jobs.features.counts import latest, rounded_sum
from gme_pipeline.jobs.frames import named
from gme_pipeline.jobs.sources.reading import content_hash
from gme_pipeline.schemas import Settings
from gme_pipeline.schemas.sources import Features, Impressions

SIFTED_ROWS = 200_000  # from here on, it pays to find the few rows that have a like, and sort only those
BROADCAST_LIKES = 500_000


def is_sifted(count: int) -> bool:
    return count >= SIFTED_ROWS


def event_columns(fields: Iterable[str]) -> list[str]:
    return ["ad_id", "event_time", "label", "event_id", *sorted(fields)]


def with_hashes(rows: DataFrame, fields: Features, comparable: Iterable[str]) -> DataFrame:
    """`_match` tells equal rows. It is `_content`, less any fields that stored rows do not have yet."""
    hashes = {"_content": content_hash(event_columns(fields)), "_match": content_hash(event_columns(comparable))}
    return rows.withColumns(hashes)


def judged(
    delivered: DataFrame, stored: DataFrame, taken: DataFrame | None, settings: Settings, load: int, count: int
) -> DataFrame:
    """Adds `draw`, `_fate` (kept, duplicate, late, quarantined or read_before), and `_problem` and `_raw`.

    `delivered` has `count` rows of the parsed columns, their hashes and the columns of their delivery. `stored` has
    each stored event once for every `_batch` that may repeat it. `taken` has the draws that a new row must not get.
    """
    log, event_id, is_stored = settings.impressions, F.col("event_id"), F.col("_is_stored")
    is_usable, has_id = F.col("_problem").isNull(), F.col("_has_id")
    identity = F.when(has_id, F.concat(F.lit("="), event_id)).otherwise(F.concat_ws(" ", "_match", is_usable))
    if log.event_id and not is_sifted(count):  # of all the days that an ID may recur in, few rows matter
        ids = F.broadcast(delivered.select(F.when(is_usable, event_id).alias("_id")))
        stored = stored.join(ids, event_id.eqNullSafe(F.col("_id")), "left_semi")
    rows = (
        delivered.withColumn("_is_stored", F.lit(False))
        .unionByName(stored.withColumn("_is_stored", F.lit(True)), allowMissingColumns=True)
        .withColumn("_has_id", event_id.isNotNull() & is_usable)
        .withColumn("_identity", identity)
    )
    rows = (_sifted if is_sifted(count) else _among_likes)(rows, taken, log, load)
    lateness = F.format_string(
        f"late: an event of %s arrived on %s, past impressions.lateness_days ({log.lateness_days})", "ds", "arrived_ds"
    )
    fate = (
        F.when(~is_usable, "quarantined")
        .when(F.col("_is_copy"), F.when(F.col("_read_before"), "read_before").otherwise("duplicate"))
        .when(F.col("_too_late"), "late")
        .when(has_id & F.col("_conflict").isNotNull(), "quarantined")
        .otherwise("kept")
    )
    problem = F.coalesce("_problem", F.when(fate == "late", lateness).when(fate == "quarantined", F.col("_conflict")))
    columns = [*map(named, event_columns(settings.log_fields))]
    return rows.where(~is_stored).select(
        *columns,
        *("ds", "arrived_ds", "draw", "_uri", "_cut", "_part", "_content"),
        is_usable.alias("_is_usable"),
        fate.alias("_fate"),
        problem.alias("_problem"),
        F.coalesce("_raw", F.when(problem.isNotNull(), F.to_json(F.struct(*columns)))).alias("_raw"),
    )


def _sifted(rows: DataFrame, taken: DataFrame | None, log: Impressions, load: int) -> DataFrame:
    """As `_among_likes`, which only the rows that have a like go through."""
    like = F.when(F.col("_has_id"), F.xxhash64("event_id")).otherwise(F.col("_match"))
    rows = rows.withColumn("_like", like)
    repeated = rows.select("_like").repartition("_like").groupBy("_like").count().where("count > 1").persist()
    has_likes = repeated.count()
    repeated = repeated.select("_like") if has_likes > BROADCAST_LIKES else F.broadcast(repeated.select("_like"))
    alone = rows.where(~F.col("_is_stored")).withColumn("_number", F.lit(1).cast("long"))
    alone = _drawn(alone.join(repeated, "_like", "left_anti") if has_likes else alone, taken, load)
    alone = alone.withColumns({"_is_copy": F.lit(False), "_conflict": F.lit(None).cast("string")})
    if not has_likes:
        return alone
    others = _among_likes(rows.join(repeated, "_like", "left_semi"), taken, log, load)
    if taken is not None:  # then `take_in` caches all
        return alone.unionByName(others, allowMissingColumns=True)
    if has_likes > BROADCAST_LIKES:  # then the join was a shuffle too
        return alone.unionByName(others, allowMissingColumns=True).hint("rebalance", "ds").persist()
    return alone.unionByName(others.hint("rebalance", "ds").persist(), allowMissingColumns=True)


def _among_likes(rows: DataFrame, taken: DataFrame | None, log: Impressions, load: int) -> DataFrame:
    """Adds `draw`, `_is_copy` and `_conflict` to all the rows of some `_identity`s."""
    is_stored, has_id = F.col("_is_stored"), F.col("_has_id")
    pool = F.when(has_id, "").otherwise(F.col("_batch").cast("string"))
    rows = rows.withColumn("_pool", pool).repartition("_identity")

    # Within a batch, the n-th of some equal rows is a copy of the n-th stored one. The rest are numbered anew,
    # and those with the same number are one event whatever their batch. With an ID, all are one event.
    equal = Window.partitionBy("_identity", "_match", "_pool")
    in_order = equal.orderBy(is_stored.desc(), "arrived_ds", "draw", "_uri")
    held, place = F.sum(is_stored.cast("int")).over(in_order), F.row_number().over(in_order)
    slot = F.when(has_id, 0).when(is_stored, place).otherwise(place - held)
    number = place - F.rank().over(equal.orderBy(is_stored.desc(), "arrived_ds")) + 1
    rows = rows.withColumns({"_slot": slot, "_held": held, "_number": F.when(has_id, 1).otherwise(number).cast("long")})
    is_new = ~has_id & (F.col("_slot") > F.col("_held"))
    event = F.when(is_new, (F.col("_slot") - F.col("_held")).cast("string")).otherwise(
        F.concat_ws("/", "_pool", "_slot")
    )
    rows = _drawn(rows.withColumn("_event", event), taken, load)
    copies = Window.partitionBy("_identity", "_match", "_event").orderBy(
        is_stored.desc(), "arrived_ds", "_part", "draw"
    )
    rows = rows.withColumns({"_is_copy": F.row_number().over(copies) > 1, "draw": F.first("draw").over(copies)})
    return rows.withColumn("_conflict", _conflict(log.lateness_days) if log.event_id else F.lit(None).cast("string"))


def _drawn(rows: DataFrame, taken: DataFrame | None, load: int) -> DataFrame:
    draw = F.xxhash64("_content", "_number", "arrived_ds", F.when(~F.col("_has_id"), F.col("_salt")))
    rows = rows.withColumn("draw", F.coalesce("draw", draw))
    if taken is None:
        return rows
    rows = rows.join(taken.select("draw", F.lit(True).alias("_taken")), "draw", "left")
    is_taken = F.col("_taken") & ~F.col("_is_stored")
    return rows.withColumn("draw", F.when(is_taken, F.xxhash64("draw", F.lit(load))).otherwise(F.col("draw")))


def _conflict(lateness_days: int) -> Column:
    """The first event to arrive under an ID owns it. Several that arrive together are all refused.

    Then the least hash (`owner`) and the greatest (`rival`) differ. Past the lateness an ID may be used again.
    """
    match, inverse = F.col("_match"), F.bitwise_not("_match")
    days = Window.partitionBy("_identity").orderBy(F.unix_date(F.to_date("event_time")))
    owner, rival = (
        F.min(F.struct(~F.col("_is_stored"), "arrived_ds", order.alias("order"), "ad_id", "event_time")).over(
            days.rangeBetween(-lateness_days, lateness_days)
        )
        for order in (match, inverse)
    )
    other = F.when(owner["order"] == match, rival).otherwise(owner)
    text = "event ID '%s' also names a different event, of ad '%s' at %s"
    message = F.format_string(text, "event_id", other["ad_id"], other["event_time"].cast("string"))
    return F.when((owner["order"] != match) | (rival["order"] != inverse), message)


def daily_counts(events: DataFrame, attributes: Features) -> DataFrame:
    return events.groupBy("ds", "arrived_ds", "ad_id").agg(
        rounded_sum(events, "_impressions", "ds", "ad_id"),
        rounded_sum(events, "_clicks", "ds", "ad_id"),
        F.max("event_time").alias("event_time"),
        *latest(attributes),
    )
