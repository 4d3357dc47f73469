"""A backtest's own warehouse: the nights that are run in it, and reading its rows."""

import copy
import shutil
from collections.abc import Iterable
from datetime import datetime
from functools import cached_property
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc

from gme_pipeline.jobs.columns import left_join
from gme_pipeline.jobs.days import shift_day
from gme_pipeline.jobs.errors import PipelineError
from gme_pipeline.jobs.events.streams import streams_of
from gme_pipeline.jobs.features.shown import expand_totals, weighted_counts
from gme_pipeline.jobs.gates.hourly import hours_by_day
from gme_pipeline.jobs.runtime.night import Night
from gme_pipeline.jobs.runtime.runner import run_step
from gme_pipeline.jobs.runtime.step_list import STEPS, Flags, Step
from gme_pipeline.jobs.warehouse.day_files import DayFile, paths_of, stored_day_files
from gme_pipeline.jobs.warehouse.files import MODELS, Warehouse
from gme_pipeline.jobs.warehouse.forgotten import Forgotten
from gme_pipeline.jobs.warehouse.ledger import read_ledger
from gme_pipeline.jobs.warehouse.states import SCORED
from gme_pipeline.schemas import Settings
from gme_pipeline.schemas.sections import Notify, Publish
from gme_pipeline.schemas.sources import SCORE
from gme_pipeline.schemas.tables import ADS, CLICKS, IMPRESSIONS, LABELS, USERS

# `LEARNING` holds a night's steps from `split` through `publish`. A backtest never runs the report.
INGEST, *LEARNING, _REPORT = STEPS


class Log:
    """The user's log, ingested into a scratch warehouse."""

    def __init__(self, settings: Settings, folder: Path, last: str) -> None:
        """Ingest all of the log through `last` in one pass. Each night then sees only what had arrived by it."""
        self.settings = settings.on_this_host().model_copy(
            update={"warehouse": folder, "notify": Notify(), "feast": None, "publish": Publish()}
        )
        # Users whom `gme forget` has erased stay out of the scratch warehouse too.
        Forgotten.read(Warehouse(settings.warehouse)).write(self.night(last).warehouse)
        # The last day's labels keep arriving until its attribution window ends.
        window_days = settings.clicks.window_days if settings.clicks else 0
        last_label_day = min(shift_day(last, window_days), f"{settings.today()}")
        for ds in dict.fromkeys([max(last_label_day, last), last]):  # once, if the two days are the same
            self.ingest(ds)
        self.last = last
        self.day_files = self.night(last).day_files(IMPRESSIONS)
        self.label_files = self.night(last_label_day).day_files(LABELS)
        self.click_files = stored_day_files(self.night(last).warehouse, CLICKS)
        ledgers = (read_ledger(self.night(last).warehouse, stream.ledger_file) for stream in streams_of(settings))
        # The impressions and clicks of each day and hour, which a refresh's gates check.
        self.hourly_counts = hours_by_day(*(ledger.days for ledger in ledgers if ledger))

    def copy(self, folder: Path) -> "Log":
        """Return the same log in another warehouse, in which no model has been trained."""
        shutil.copytree(self.settings.warehouse, folder, ignore=shutil.ignore_patterns(MODELS, "feature_store", SCORED))
        log = copy.copy(self)
        log.settings = self.settings.model_copy(update={"warehouse": folder})
        return log

    def night(self, ds: str) -> Night:
        return Night(self.settings, ds)

    @property
    def _warehouse(self) -> Warehouse:
        return Warehouse(self.settings.warehouse)

    def ingest(self, ds: str) -> None:
        """Ingest the day, even if it is empty or a gate would find it unusual."""
        allowing_empty_days = self.settings.impressions.model_copy(update={"allow_empty_days": True})
        night = Night(self.settings.model_copy(update={"impressions": allowing_empty_days}), ds)
        run_step(night, INGEST, Flags(accept_unusual=True))

    def try_steps(self, ds: str, steps: Iterable[Step]) -> str | None:
        """Run these steps of the night. If a gate or bad input stops one, return the error's message."""
        try:
            for step in steps:
                run_step(self.night(ds), step, Flags())
        except PipelineError as error:
            return str(error)
        return None

    def rows(self, day_files: Iterable[DayFile]) -> pa.Table:
        """Return a row for each impression, in order of time, with its final label.

        If clicks come in files of their own, `known_at` is the time at which a row's click became known.
        """
        day_files = [*day_files]
        table = IMPRESSIONS.with_fields(self.settings.log_fields)
        rows = self._warehouse.read(table, paths_of(day_files))
        rows = rows.sort_by([("event_time", "ascending"), ("draw", "ascending")])
        if self.settings.clicks:
            days = {day_file.day for day_file in day_files}
            labels = self.labels(day_file for day_file in self.label_files if day_file.day in days)
            rows = left_join(rows, "event_id", labels.select(["event_id", "known_at"]), "event_id")
            return with_label(rows, pc.or_(rows["known_at"].is_valid(), pc.equal(rows["label"], 1)))
        return expand_totals(rows, *weighted_counts(rows)) if self.settings.impressions.totals else rows

    def labels(self, day_files: Iterable[DayFile]) -> pa.Table:
        return self._warehouse.read(LABELS, paths_of(day_files))

    @cached_property
    def scored_clicks(self) -> pa.Array:
        """The event IDs of the clicked impressions that have a score."""
        if not (self.settings.clicks and self.settings.impressions.score):
            return pa.array([], pa.string())
        rows = self._warehouse.dataset(IMPRESSIONS.with_fields(self.settings.log_fields), paths_of(self.day_files))
        is_clicked = pc.field("event_id").isin(self.labels(self.label_files)["event_id"].combine_chunks())
        return rows.to_table(["event_id"], filter=is_clicked & pc.field(SCORE).is_valid())[0].combine_chunks()

    def newest_click(self, since: datetime, until: datetime) -> datetime:
        """Return the clicks' watermark: the time of the newest click before `until`, and at least `since`."""
        first_day, _ = self.settings.day_and_hour(since)
        last_day, _ = self.settings.day_and_hour(until)
        day_files = (file for file in self.click_files if first_day <= file.day and file.arrived <= last_day)
        clicks = self._warehouse.read(CLICKS.only("click_time"), paths_of(day_files))
        newest = pc.max(clicks.filter(pc.field("click_time") < until)["click_time"]).as_py()
        return max(since, newest or since)

    def with_users(self, rows: pa.Table, ds: str) -> pa.Table:
        users = self.settings.users
        if not users:
            return rows
        return left_join(rows, users.id, self.night(ds).read(USERS.with_fields(users.features)), "_id")

    def has_one_catalog(self) -> bool:
        """Tell whether every day reads the same catalog, and the same row of it for each ad."""
        ads = self.settings.ads
        ingested = self.night(self.last).manifests.get(self.last, "ingest")
        return bool(ads.path and not ads.is_dated and ingested and not ingested.counts["ads_repeated"])

    def catalog(self, ds: str) -> pa.Table:
        return self.night(ds).read(ADS.with_fields(self.settings.ads.embedded_attributes))


def with_label(rows: pa.Table, label: pa.Array | pa.ChunkedArray) -> pa.Table:
    return rows.set_column(rows.column_names.index("label"), "label", label.cast(pa.int32()))
