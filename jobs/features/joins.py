"""The joins of impressions with ads and users, in Spark."""

from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from gme_pipeline.jobs.frames import quoted_column
from gme_pipeline.jobs.runtime.chain import finished_manifest
from gme_pipeline.jobs.runtime.night import Night
from gme_pipeline.schemas.tables import AD_SPLIT, USERS

MOST_BROADCAST_ADS = 2_000_000


def of_ads(night: Night, rows: DataFrame, ads: DataFrame) -> DataFrame:
    """Return the rows of these ads.

    Their IDs are broadcast if they are few enough. Spark cannot tell that by itself, and would shuffle all the rows.
    """
    ids = ads.select("ad_id")
    # The split's stored row count is a bound that costs nothing. It omits ended ads, so where ads end they are counted.
    most_ads = ids.count() if night.settings.ads_end else finished_manifest(night, "split").rows[AD_SPLIT.name]
    if most_ads <= MOST_BROADCAST_ADS:
        ids = F.broadcast(ids)
    return rows.join(ids, "ad_id", "left_semi")


def with_attributes(split: DataFrame, catalog: DataFrame) -> DataFrame:
    """Return every ad of the split with its `_status` and its attributes, which are null outside the catalog."""
    return split.select("ad_id", F.col("status").alias("_status")).join(catalog, "ad_id", "left")


def with_users(night: Night, rows: DataFrame) -> DataFrame:
    """Return the rows with their users' features as of the night, or unchanged if the settings have no users."""
    users = night.settings.users
    return join_users(rows, users.id, night.frame(USERS.with_fields(users.features))) if users else rows


def join_users(rows: DataFrame, key: str, users: DataFrame) -> DataFrame:
    """Left-join the users to the rows, whose column `key` holds the user's ID."""
    return rows.join(users, quoted_column(key) == F.col("_id"), "left").drop("_id")
