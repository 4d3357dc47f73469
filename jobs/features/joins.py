"""Giving ads their attributes, and impressions their users' features."""

from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from gme_pipeline.jobs.frames import literal_column
from gme_pipeline.jobs.runtime.night import Night
from gme_pipeline.schemas.tables import USERS


def with_attributes(split: DataFrame, catalog: DataFrame) -> DataFrame:
    """Return every ad of the split with its `_status` and its attributes, which are null outside the catalog."""
    return split.select("ad_id", F.col("status").alias("_status")).join(catalog, "ad_id", "left")


def with_users(night: Night, rows: DataFrame) -> DataFrame:
    """Return the rows with their users' features as of the night, or unchanged if the settings have no users."""
    users = night.settings.users
    return join_users(rows, users.id, night.frame(USERS.with_fields(users.features))) if users else rows


def join_users(rows: DataFrame, key: str, users: DataFrame) -> DataFrame:
    return rows.join(users, literal_column(key) == F.col("_id"), "left").drop("_id")
