"""Keeping the table `labels` in step with the stored clicks and impressions."""

from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from gme_pipeline.jobs.days import shift_day
from gme_pipeline.jobs.events.engines import SparkEngine
from gme_pipeline.jobs.events.labels import (
    ADVICE,
    UNMATCHED,
    ambiguity_limit,
    count_new_clicks,
    join_clicks,
    unmatched_limit,
)
from gme_pipeline.jobs.frames import day_of
from gme_pipeline.jobs.runtime.draft import Draft
from gme_pipeline.jobs.runtime.night import Night
from gme_pipeline.jobs.steps.ingest.stored import DayChange, stage_day_files
from gme_pipeline.jobs.warehouse.day_files import DayFile, paths_of, stored_day_files
from gme_pipeline.jobs.warehouse.retention import pruned_before
from gme_pipeline.schemas.declaration import Table
from gme_pipeline.schemas.tables import CLICKS, IMPRESSIONS, LABELS

IMPRESSION_KEY = ["ad_id", "event_id", "event_time"]


def stage_labels(
    night: Night,
    draft: Draft,
    impressions: list[DayFile],
    clicks: list[DayFile],
    first: str,
    may_lose: bool = True,
    new_clicks: list[DayFile] | None = None,
) -> list[DayFile]:
    """Label the impressions from the day `first` on. Return all day files, at paths that can be read until the commit.

    `may_lose` says that stored rows have gone. Only then are stored labels checked for ones that no longer apply. The
    `new_clicks` are counted and gated.
    """
    assert night.settings.clicks
    first = max(first, pruned_before(night.warehouse) or "")

    def rows_since(table: Table, day_files: list[DayFile], day: str, time_column: str) -> DataFrame:
        """Return the rows from `day` on, with an `arrived_ds` that is no earlier than the row's own day."""
        rows = night.frame(table, paths_of(day_file for day_file in day_files if day_file.day >= day))
        return rows.withColumn("arrived_ds", F.greatest("arrived_ds", day_of(time_column)))

    def clicks_in(day_files: list[DayFile], are_new: bool) -> DataFrame:
        # A click may precede its impression by up to a day, since some times are only dates.
        return rows_since(CLICKS, day_files, shift_day(first, -1), "click_time").withColumn("_is_new", F.lit(are_new))

    engine = SparkEngine(night.spark, "labels")
    new_clicks = new_clicks or []
    older_clicks = sorted({*clicks} - {*new_clicks}, key=lambda day_file: day_file.path)
    all_clicks = clicks_in(new_clicks, are_new=True).unionByName(clicks_in(older_clicks, are_new=False))
    engine.register_frame("clicks", all_clicks)
    engine.register_frame("shown", rows_since(IMPRESSIONS, impressions, first, "event_time"))
    join_clicks(engine, night.settings.clicks.window_days)  # defines the view `labels`
    if new_clicks:
        _check_new_clicks(night, draft, count_new_clicks(engine))

    stored = stored_day_files(night.warehouse, LABELS)
    stored_labels = rows_since(LABELS, stored, first, "event_time").withColumn("ds", day_of("event_time"))
    wanted = engine.frame("SELECT * FROM {labels}")
    days_losing_labels = []
    if may_lose:
        obsolete = stored_labels.join(wanted, IMPRESSION_KEY, "anti")
        days_losing_labels = [day for (day,) in obsolete.select("ds").distinct().collect()]
    columns = {
        "ds": day_of("event_time"),
        "known_at": F.greatest("click_time", "event_time", F.to_timestamp("arrived_ds")),
        "_impressions": F.lit(0),  # so that labels can be summed with the rows of `daily_counts`
        "_clicks": F.lit(1),
    }
    # A day that loses a label is written anew with all of its labels. Any other day gets only those that it lacks.
    staying = stored_labels.where(~F.col("ds").isin(days_losing_labels))
    added = wanted.join(staying, IMPRESSION_KEY, "anti").withColumns(columns)
    load_number = max((day_file.load for day_file in stored), default=0) + 1
    return stage_day_files(draft, LABELS, DayChange(added, days_losing_labels), stored, load_number)


def _check_new_clicks(night: Night, draft: Draft, counts: dict[str, int]) -> None:
    for name in ("clicks_late", "clicks_unmatched"):
        draft.findings.counts[name] += counts[name]
    draft.gate.require(CLICKS, unmatched_limit(counts), ambiguity_limit(counts), advice=ADVICE)
    max_rise = night.settings.gates.max_missing_attribute_jump
    draft.gate.require_usual_share(CLICKS, UNMATCHED, counts["clicks_unmatched"], counts["clicks"], max_rise)
