"""Choosing impressions. Rows that are totals stay so until only the chosen impressions are written out."""

import numpy as np
from pyspark.sql import Column, DataFrame, Window
from pyspark.sql import functions as F

from gme_pipeline.jobs.features.counts import with_counts
from gme_pipeline.jobs.features.delay_curve import STEPS_PER_DOUBLING, hours_at
from gme_pipeline.jobs.features.delays import delay_of
from gme_pipeline.jobs.features.shown import labels_of
from gme_pipeline.jobs.frames import day_of
from gme_pipeline.jobs.gates.daily import ClickSpike, spike_table
from gme_pipeline.jobs.runtime.night import Night
from gme_pipeline.jobs.warehouse.history import Slice, paths_of
from gme_pipeline.schemas.tables import IMPRESSIONS, LABELS

RIPENESS_SEED, ROUNDING_SEED = -1, -2  # which no model.seed can equal


def impressions_in(night: Night, slices: list[Slice]) -> DataFrame:
    """With their labels as of the night. A young impression without one is kept only as often as it is sure."""
    settings = night.settings
    rows = night.frame(IMPRESSIONS.with_fields(settings.row_fields | settings.impressions.totals), paths_of(slices))
    if not (delay := delay_of(night)):
        return with_counts(rows) if settings.impressions.totals else rows
    labels = night.frame(LABELS.only("event_id", "event_time", "_clicks"), paths_of(labels_of(night, slices)))
    rows = rows.join(labels, ["event_id", "event_time"], "left")
    rows = rows.withColumn("label", F.coalesce(F.col("_clicks").cast("int"), "label"))
    minutes = (F.lit(settings.end_of_day(night.ds).timestamp()) - F.unix_seconds("event_time")) / 60
    step = F.round(STEPS_PER_DOUBLING * F.log2(F.greatest(minutes, F.lit(1)))).cast("int")
    weight = F.coalesce(F.get(F.lit(delay.weight(hours_at(np.arange(len(delay.shares)))).tolist()), step), F.lit(1))
    return rows.where((F.col("label") == 1) | (_chance("draw", RIPENESS_SEED) < weight)).drop("_clicks")


def without_spikes(night: Night, rows: DataFrame, storms: list[ClickSpike]) -> DataFrame:
    """Leave out each ad's impressions or counts of the day on which a storm of clicks hit it."""
    if not storms:
        return rows
    hit = night.spark.createDataFrame(spike_table(storms)).toDF("_day", "ad_id")
    by_day = rows.withColumn("_day", day_of("event_time"))
    return by_day.join(F.broadcast(hit), ["_day", "ad_id"], "left_anti").drop("_day")


def cap_rows_per_ad(rows: DataFrame, rows_per_ad: int) -> DataFrame:
    """A uniform sample of each ad's impressions. Capping a sample of single ones plus new ones equals capping all."""
    by_ad = Window.partitionBy("ad_id")
    if "_impressions" not in rows.columns:
        place = F.row_number().over(by_ad.orderBy("draw"))
        return rows.withColumn("_place", place).where(F.col("_place") <= rows_per_ad).drop("_place")
    # Evenly spaced picks along the ad's impressions, so that both their number and their click rate are right.
    rows, total = _by_label(rows), F.sum("_count").over(by_ad)
    end = F.sum("_count").over(by_ad.orderBy("label", "draw").rowsBetween(Window.unboundedPreceding, 0))
    offset = F.pmod(F.xxhash64("ad_id"), total)

    def picks(position: Column) -> Column:
        return F.floor((position * F.least(total, F.lit(rows_per_ad)) + offset) / total)

    return _written_out(rows.withColumn("_count", picks(end) - picks(end - F.col("_count"))))


def downsample(rows: DataFrame, share: float, negative_rate: float, seed: int) -> DataFrame:
    """Keeps this `share` of the clicks, and `negative_rate` times that of the other impressions."""
    if "_impressions" not in rows.columns:
        return rows.where((F.col("label") == 1) | by_chance("draw", negative_rate, seed))
    kept = F.col("_count") * F.when(F.col("label") == 1, share).otherwise(share * negative_rate)
    return _written_out(_by_label(rows).withColumn("_count", F.floor(kept + _chance("draw", ROUNDING_SEED))))


def by_chance(column: str, share: float, seed: int) -> Column:
    """True for this share of the column's values."""
    return _chance(column, seed) < share


def _chance(column: str, seed: int) -> Column:
    return F.pmod(F.xxhash64(column, F.lit(seed)), F.lit(2**32)) / 2**32


def _by_label(totals: DataFrame) -> DataFrame:
    count = F.when(F.col("label") == 1, F.col("_clicks")).otherwise(F.col("_impressions") - F.col("_clicks"))
    rows = totals.withColumn("label", F.explode(F.lit([0, 1])))
    return rows.withColumns({"_count": count, "draw": F.xxhash64("draw", "label")}).drop("_impressions", "_clicks")


def _written_out(rows: DataFrame) -> DataFrame:
    each = rows.where("_count > 0").withColumn("_count", F.explode(F.sequence(F.lit(1), "_count")))
    return each.withColumn("draw", F.xxhash64("draw", "_count")).drop("_count")
