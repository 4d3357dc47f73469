"""Joining stored clicks to stored impressions."""

from collections.abc import Collection

from pyspark.sql import DataFrame, Window
from pyspark.sql import functions as F

from gme_pipeline.jobs.days import shifted
from gme_pipeline.jobs.frames import day_of
from gme_pipeline.jobs.runtime.draft import Draft
from gme_pipeline.jobs.runtime.night import Night
from gme_pipeline.jobs.steps.ingest.stored import Change, stage_slices
from gme_pipeline.jobs.warehouse.history import Slice, paths_of, stored_slices
from gme_pipeline.schemas.declaration import Table
from gme_pipeline.schemas.tables import CLICKS, IMPRESSIONS, LABELS

DAY = 86_400  # seconds. A click may precede its impression by one: clocks differ, and some times are dates.


def since(night: Night, table: Table, slices: list[Slice], first: str) -> DataFrame:
    return night.frame(table, paths_of(each for each in slices if each.day >= first))


def matched(night: Night, clicks: DataFrame, impressions: list[Slice], first: str) -> DataFrame:
    """Each click, with its impression from the day `first` on, if any, and whether it came `_in_time`."""
    assert night.settings.clicks
    shown = since(night, IMPRESSIONS, impressions, first).where("label = 0")
    shown = shown.select("ad_id", "event_time", F.col("event_id").alias("_id"), F.col("arrived_ds").alias("_shown_ds"))
    delay = F.unix_seconds("click_time") - F.unix_seconds("event_time")
    pairs = clicks.join(shown, (F.col("event_id") == F.col("_id")) & (delay >= -DAY), "left")
    place = F.row_number().over(Window.partitionBy("event_id", "click_time").orderBy(F.desc("event_time")))
    marks = {"_place": place, "_in_time": delay <= night.settings.clicks.window_days * DAY}
    return pairs.withColumns(marks).where("_place = 1")


def stage_labels(night: Night, draft: Draft, pairs: DataFrame, first: str, rewritten: Collection[str]) -> list[Slice]:
    """Adds the labels that the `matched` pairs give. Returns all slices, at paths that can be read until the commit."""
    stored = stored_slices(night.warehouse, LABELS)
    known = since(night, LABELS, [each for each in stored if each.day not in rewritten], first)
    arrived = F.greatest("arrived_ds", "_shown_ds", day_of("event_time"))
    known_at = F.greatest("click_time", "event_time", F.to_timestamp(arrived))
    labels = (
        pairs.where("_in_time")
        .join(known, ["event_id", "event_time"], "left_anti")
        .groupBy("ad_id", "event_id", "event_time")
        .agg(F.min(arrived).alias("arrived_ds"), F.min(known_at).alias("known_at"))
        .withColumns({"ds": day_of("event_time"), "_impressions": F.lit(0), "_clicks": F.lit(1)})
    )
    return stage_slices(draft, LABELS, Change(labels, rewritten), stored, next_load(stored))


def relabel(night: Night, draft: Draft, impressions: list[Slice], days: Collection[str]) -> None:
    """For days whose impressions have been replaced."""
    if night.settings.clicks and days:
        clicks = since(night, CLICKS, stored_slices(night.warehouse, CLICKS), shifted(min(days), -1))
        stage_labels(night, draft, matched(night, clicks, impressions, min(days)), min(days), days)


def next_load(slices: list[Slice]) -> int:
    return max((each.load for each in slices), default=0) + 1
