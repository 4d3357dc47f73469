"""Choosing impressions."""

from pyspark.sql import Column, DataFrame, Window
from pyspark.sql import functions as F


def capped(rows: DataFrame, rows_per_ad: int) -> DataFrame:
    """A uniform sample of each ad's rows. Capping a capped sample plus new rows equals capping all of them."""
    place = F.row_number().over(Window.partitionBy("ad_id").orderBy("draw"))
    return rows.withColumn("_place", place).where(F.col("_place") <= rows_per_ad).drop("_place")


def by_chance(column: str, share: float, seed: int) -> Column:
    """True for this share of the column's values."""
    return F.pmod(F.xxhash64(column, F.lit(seed)), F.lit(2**32)) < share * 2**32
