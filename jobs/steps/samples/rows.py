"""Sampling impressions.

A log's rows are single impressions, or totals, which stand for several and have `_impressions` and `_clicks`. Totals
stay so until the end, when only the chosen impressions are expanded to a row each.
"""

import numpy as np
from pyspark.sql import Column, DataFrame, Window
from pyspark.sql import functions as F

from gme_pipeline.jobs.features.counts import with_counts
from gme_pipeline.jobs.features.delay_curve import hours_at, step_sql
from gme_pipeline.jobs.features.delays import delay_of
from gme_pipeline.jobs.features.joins import of_ads
from gme_pipeline.jobs.features.shown import labels_of
from gme_pipeline.jobs.frames import day_of
from gme_pipeline.jobs.gates.daily import ClickSpike, spike_table
from gme_pipeline.jobs.runtime.night import Night
from gme_pipeline.jobs.warehouse.day_files import DayFile, paths_of
from gme_pipeline.schemas.tables import IMPRESSIONS, LABELS

# These seeds are negative, so that no model.seed can equal them.
DELAY_SEED = -1
ROUNDING_SEED = -2


def impressions_in(night: Night, day_files: list[DayFile]) -> DataFrame:
    """Return the impressions of these day files, with their labels as of the night.

    To correct for delayed feedback, a recent impression without a label is kept only with the probability that
    `Delay.weight` gives for its age.
    """
    settings = night.settings
    rows = night.frame(IMPRESSIONS.with_fields(settings.row_fields | settings.impressions.totals), paths_of(day_files))
    delay = delay_of(night)
    if not delay:
        return with_counts(rows) if settings.impressions.totals else rows
    labels = night.frame(LABELS.only("event_id", "event_time", "_clicks"), paths_of(labels_of(night, day_files)))
    rows = rows.join(labels, ["event_id", "event_time"], "left")
    rows = rows.withColumn("label", F.coalesce(F.col("_clicks").cast("int"), "label"))
    age_minutes = f"({int(night.end_of_day.timestamp())} - unix_seconds(event_time)) / 60"
    # The delay curve is tabulated by age in logarithmic steps. An impression that is past its last step weighs 1.
    age_step = F.round(F.expr(step_sql(age_minutes))).cast("int")
    weight_by_step = delay.weight(hours_at(np.arange(len(delay.shares)))).tolist()
    weight = F.coalesce(F.get(F.lit(weight_by_step), age_step), F.lit(1))
    return rows.where((F.col("label") == 1) | (_uniform_hash("draw", DELAY_SEED) < weight)).drop("_clicks")


def without_spikes(night: Night, rows: DataFrame, spikes: list[ClickSpike]) -> DataFrame:
    """Leave out each ad's impressions or counts of any day on which it had a click spike."""
    if not spikes:
        return rows
    spiked = night.spark.createDataFrame(spike_table(spikes)).toDF("_day", "ad_id")
    by_day = rows.withColumn("_day", day_of("event_time"))
    return by_day.join(F.broadcast(spiked), ["_day", "ad_id"], "left_anti").drop("_day")


def capped_rows(night: Night, rows: DataFrame, ads: DataFrame) -> DataFrame:
    """Return a uniform sample of at most `model.rows_per_ad` impressions of each of the `ads`.

    `ads` have their number of `impressions`. Of single impressions, those with the lowest draws are kept. So capping an
    earlier sample plus the new rows gives the same as capping all rows.
    """
    rows_per_ad = night.settings.model.rows_per_ad
    if "_impressions" in rows.columns:
        return cap_totals(of_ads(night, rows, ads), rows_per_ad)
    # Most ads are under the cap, and their rows need no sort.
    is_over = F.col("impressions") > rows_per_ad
    place = F.row_number().over(Window.partitionBy("ad_id").orderBy("draw"))
    numbered = of_ads(night, rows, ads.where(is_over)).withColumn("_place", place)
    capped = numbered.where(F.col("_place") <= rows_per_ad).drop("_place")
    return of_ads(night, rows, ads.where(~is_over)).union(capped)


def cap_totals(totals: DataFrame, rows_per_ad: int) -> DataFrame:
    """Return at most `rows_per_ad` single impressions of each ad, by systematic sampling of its totals.

    An ad's impressions are lined up, the non-clicks first, and picked at even distances from a pseudo-random start.
    That gives the exact number of picks, and keeps the ad's click rate.
    """
    rows = _split_by_label(totals)
    by_ad = Window.partitionBy("ad_id")
    ad_total = F.sum("_count").over(by_ad)
    running_total = F.sum("_count").over(by_ad.orderBy("label", "draw").rowsBetween(Window.unboundedPreceding, 0))
    offset = F.pmod(F.xxhash64("ad_id"), ad_total)

    def picks_up_to(position: Column) -> Column:
        return F.floor((position * F.least(ad_total, F.lit(rows_per_ad)) + offset) / ad_total)

    picks_in_row = picks_up_to(running_total) - picks_up_to(running_total - F.col("_count"))
    return _expand_counts(rows.withColumn("_count", picks_in_row))


def downsample(rows: DataFrame, share: float, negative_rate: float, seed: int) -> DataFrame:
    """Keep this `share` of the clicks, and `negative_rate` times that share of the other impressions.

    `share` applies only to rows that are totals. Of single impressions, every click is kept.
    """
    if "_impressions" not in rows.columns:
        return rows.where((F.col("label") == 1) | by_chance("draw", negative_rate, seed))
    kept = F.col("_count") * F.when(F.col("label") == 1, share).otherwise(share * negative_rate)
    rounded = F.floor(kept + _uniform_hash("draw", ROUNDING_SEED))  # stochastic rounding, which is right on average
    return _expand_counts(_split_by_label(rows).withColumn("_count", rounded))


def by_chance(column: str, share: float, seed: int) -> Column:
    """Return a condition that is true for a pseudo-random `share` of the column's values."""
    return _uniform_hash(column, seed) < share


def _uniform_hash(column: str, seed: int) -> Column:
    """Return a number in [0, 1) that is fixed by the column's value and the seed."""
    return F.pmod(F.xxhash64(column, F.lit(seed)), F.lit(2**32)) / 2**32


def _split_by_label(totals: DataFrame) -> DataFrame:
    """Split each row of totals into one for its clicks and one for its non-clicks, each with its `_count`."""
    count = F.when(F.col("label") == 1, F.col("_clicks")).otherwise(F.col("_impressions") - F.col("_clicks"))
    rows = totals.withColumn("label", F.explode(F.lit([0, 1])))
    return rows.withColumns({"_count": count, "draw": F.xxhash64("draw", "label")}).drop("_impressions", "_clicks")


def _expand_counts(rows: DataFrame) -> DataFrame:
    """Repeat each row `_count` times, and give each copy its own `draw`."""
    copies = rows.where("_count > 0").withColumn("_count", F.explode(F.sequence(F.lit(1), "_count")))
    return copies.withColumn("draw", F.xxhash64("draw", "_count")).drop("_count")
