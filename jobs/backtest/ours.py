"""What the pipeline would have served: its own nights, and between them its own refreshes."""

from contextlib import suppress
from datetime import datetime, timedelta

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gme_pipeline.jobs.backtest.log import INGEST, LEARNING, Log, with_label
from gme_pipeline.jobs.columns import left_join
from gme_pipeline.jobs.days import WHOLE_DAY_HOURS
from gme_pipeline.jobs.errors import PipelineError
from gme_pipeline.jobs.features.catalog import ads_since, no_ads, with_ended
from gme_pipeline.jobs.features.encoder import with_vectors
from gme_pipeline.jobs.gates.hourly import click_limits
from gme_pipeline.jobs.runtime.night import Night
from gme_pipeline.jobs.sources.listing import snapshot_files
from gme_pipeline.jobs.state.admission import AdAdmitter
from gme_pipeline.jobs.state.advancing import ads_limit, advance_state
from gme_pipeline.jobs.state.record import State
from gme_pipeline.jobs.state.serving import Served, features_at
from gme_pipeline.jobs.state.stored import load_state
from gme_pipeline.jobs.warehouse.feature_store import FeatureStore


class Pipeline:
    """One pipeline in a replay. Its nights run in the log's warehouse, and its refreshes in memory.

    An event has landed once it can be read from the log. A night or a refresh is refused if a gate or bad input stops
    it, and the last state then goes on serving. `served_night` is the date of the night that serves, and
    `later_ads` are the catalog's ads that are newer than it.
    """

    state: State
    ad_admitter: AdAdmitter
    watermark: datetime  # the time of the newest click that has landed
    read_until: datetime  # the clicks before it have been counted

    def __init__(
        self,
        log: Log,
        first_night: str,
        refreshes: bool,
        lag: timedelta = timedelta(0),
        columns: dict[str, str] | None = None,
    ) -> None:
        """Run the first night, and serve it.

        `columns` maps a feature to its column in the rows to predict, where the names differ. An event lands `lag`
        after it happens.
        """
        self.log = log
        self.refreshes = refreshes
        self.columns = columns or {}
        self.lag = lag
        self.refusals: dict[str, str] = {}  # by refused night, the reason
        self.refused_refreshes = 0
        self.due_nights: list[str] = []  # the nights whose days are over, but have yet to land
        self.since_night: list[pa.Table] = []  # the impressions after a due night's day, to be read again after it
        self.unread: list[pa.Table] = []  # the impressions that no successful refresh has read yet
        self.passed_days: set[str] = set()  # the days all of whose hours have passed the gates
        self.today = first_night
        log.ingest(first_night)
        if refusal := log.try_steps(first_night, LEARNING):
            raise PipelineError(f"The first night, {first_night}, gave nothing to serve. {refusal}")
        self.serve(first_night)
        # If every day has the same catalog, its ads that are newer than the first night are read only once.
        self.all_later_ads = self._read_later_ads(log.last) if log.has_one_catalog() else None

    def start_day(self, day: str) -> None:
        """Find the ads that are created after the serving night, and by the end of the `day`."""
        settings = self.log.settings
        self.today = day
        if self.all_later_ads is None:
            self.later_ads = self._read_later_ads(day)
        else:
            created = pc.field("_created")
            is_due = (created >= settings.end_of_day(self.served_night)) & (created < settings.end_of_day(day))
            self.later_ads = self.all_later_ads.filter(is_due)

    def _read_later_ads(self, day: str) -> pa.Table:
        settings = self.log.settings
        if settings.ads.path:
            with suppress(PipelineError):  # a bad catalog also stops that day's night, which reports it
                ads = ads_since(self.log.night(self.served_night), snapshot_files(settings.ads, "ads", day), day)
                return with_vectors(settings, ads)
        return no_ads(settings)

    def ingest(self, day: str) -> Night:
        """Run the first step of the day's night. Return the night whose catalog has the day's ads."""
        if refusal := self.log.try_steps(day, [INGEST]):
            self.refusals[day] = refusal
        return self.log.night(self.log.last if refusal else day)

    def end_day(self, day: str) -> None:
        """End the day. Its night is published as soon as all of the day has landed."""
        self.due_nights.append(day)
        self._run_nights(self.log.settings.end_of_day(day))

    def refresh(self, now: datetime) -> None:
        """Run any night that is due by `now`, and then a refresh if this pipeline has them."""
        if self._run_nights(now):
            self.start_day(self.today)
        if not self.refreshes:
            return
        landed_until = now - self.lag
        events, not_landed = _split_at(self.unread, landed_until)
        tomorrow = f"{now + timedelta(days=1):%F}"  # `now` is in UTC, and the log's time zone may be a day ahead
        labels = self.log.labels(file for file in self.log.label_files if self.served_night < file.arrived <= tomorrow)
        labels = labels.filter((pc.field("known_at") >= self.read_until) & (pc.field("known_at") < landed_until))
        labels = labels.append_column("has_score", pc.is_in(labels["event_id"], self.log.scored_clicks))
        if self.log.settings.clicks:
            self.watermark = self.log.newest_click(self.watermark, landed_until)
        advance = None
        if self._passes_gates(events, now):
            advance = advance_state(self.state, self.ad_admitter, now, self.later_ads, events, labels, self.watermark)
        if not advance or not all(limit.holds for limit in advance.limits):
            self.refused_refreshes += 1
            return
        self.state = advance.state
        self.unread = not_landed
        self.read_until = landed_until
        self.served = Served.by_state(self.log.settings, self.state)

    def predict(self, rows: pa.Table) -> np.ndarray:
        rows = self._own_columns(rows)
        attributes = self._ad_attributes(rows, self.served.without_vector(rows["ad_id"]))
        return self.served.probabilities(rows, attributes).numpy()

    def features(self, rows: pa.Table) -> pa.Table:
        """Return each impression's ad's row of `current`. An ad that has none gets a row from its attributes alone."""
        rows = self._own_columns(rows)
        unknown = rows["ad_id"].filter(self.state.rows_of(rows["ad_id"]) < 0)
        return features_at(self.log.settings, self.state, self._ad_attributes(rows, unknown))

    def observe(self, rows: pa.Table) -> None:
        """Queue served impressions for a later refresh. Clicks from files of their own reach it separately."""
        if self.refreshes:
            if self.log.settings.clicks:
                rows = with_label(rows, pa.repeat(0, len(rows)))
            rows = self._own_columns(rows)
            self.unread.append(rows)
            if self.due_nights:
                self.since_night.append(rows)

    def _run_nights(self, now: datetime) -> bool:
        """Run the nights whose days have landed, and return whether one of them now serves."""
        served_before = self.served_night
        while self.due_nights and self.log.settings.end_of_day(self.due_nights[0]) + self.lag <= now:
            day = self.due_nights.pop(0)
            _, self.since_night = _split_at(self.since_night, self.log.settings.end_of_day(day))
            if refusal := self.refusals.get(day) or self.log.try_steps(day, LEARNING):
                self.refusals[day] = refusal
            else:
                self.serve(day)
        return self.served_night != served_before

    def serve(self, ds: str) -> None:
        """Start serving the published night `ds`."""
        night = self.log.night(ds)
        record = FeatureStore(night.warehouse).state([ds])
        assert record, "it was published just now"
        self.served_night = ds
        self.state = load_state(night, record.night)
        self.read_until = self.state.as_of
        self.watermark = self.state.as_of
        self.unread = [*self.since_night]
        self.ad_admitter = AdAdmitter(night, self.state)
        self.served = Served.by_state(night.settings, self.state) if self.refreshes else Served.by_night(night)

    def _passes_gates(self, events: list[pa.Table], now: datetime) -> bool:
        """Tell whether a refresh's gates pass: those on the number of ads, and on the hours that have landed."""
        settings = self.log.settings
        shown_ads = events[0]["ad_id"].unique() if events else pa.array([], pa.string())  # it has at most one table
        today, hour = settings.day_and_hour(now - self.lag)
        limits = [ads_limit(self.state, self.later_ads, shown_ads, now, settings.gates)]
        for day in self.log.hourly_counts:
            if not self.served_night < day <= today or day in self.passed_days:
                continue
            broken_limits = click_limits(
                self.log.hourly_counts, day, settings, hour if day == today else WHOLE_DAY_HOURS
            )
            if day < today and not broken_limits:
                self.passed_days.add(day)
            limits += broken_limits
        return all(limit.holds for limit in limits)

    def _ad_attributes(self, rows: pa.Table, unknown: pa.ChunkedArray) -> pa.Table:
        """Return each row's `ad_id`, with the attributes of at least the `unknown` ads."""
        settings = self.log.settings
        logged = rows.select(["ad_id", *settings.logged_attributes])
        if not settings.ads.path:
            return logged
        return left_join(
            logged, "ad_id", with_ended(self.log.night(self.served_night), unknown, self.later_ads), "ad_id"
        )

    def _own_columns(self, rows: pa.Table) -> pa.Table:
        """Return the columns that this pipeline's settings read, under their own names, with the users' features."""
        settings = self.log.settings
        fields = [name for name in settings.log_fields if name not in settings.impressions.totals]
        names = {name: name for name in ("ad_id", "event_time", "label", *fields)} | self.columns
        return self.log.with_users(pa.table({name: rows[column] for name, column in names.items()}), self.served_night)


def _split_at(batches: list[pa.Table], time: datetime) -> tuple[list[pa.Table], list[pa.Table]]:
    """Return the impressions from before the time, and the others. Each list has one table, or none without batches."""
    if not batches:
        return [], []
    rows = pa.concat_tables(batches)
    is_earlier = pc.field("event_time") < time
    return [rows.filter(is_earlier)], [rows.filter(~is_earlier)]
