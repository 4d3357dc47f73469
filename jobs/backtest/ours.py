"""What the pipeline would have served: its own nights, and between them its own refreshes."""

from contextlib import suppress
from datetime import datetime, timedelta

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gme_pipeline.jobs.backtest.log import INGEST, LEARNING, Log, with_label
from gme_pipeline.jobs.errors import PipelineError
from gme_pipeline.jobs.features.catalog import ads_since, no_ads, with_ended
from gme_pipeline.jobs.features.encoder import with_vectors
from gme_pipeline.jobs.features.shown import joined
from gme_pipeline.jobs.gates.hourly import click_limits
from gme_pipeline.jobs.runtime.night import Night
from gme_pipeline.jobs.sources.listing import snapshot_files
from gme_pipeline.jobs.state.advancing import ads_limit, advanced
from gme_pipeline.jobs.state.newcomers import Newcomers
from gme_pipeline.jobs.state.record import State
from gme_pipeline.jobs.state.serving import Served
from gme_pipeline.jobs.state.stored import load_state
from gme_pipeline.jobs.warehouse.feature_store import FeatureStore


class Pipeline:
    state: State
    newcomers: Newcomers
    unread: list[pa.Table]  # by any refresh that passed its gates

    def __init__(self, log: Log, first_night: str, refreshes: bool, columns: dict[str, str]) -> None:
        """`columns` names its features among the judged rows, where those differ."""
        self.log, self.refreshes, self.columns = log, refreshes, columns
        self.refusals: dict[str, str] = {}
        self.refused_refreshes = 0
        log.take_in(first_night)
        if refusal := log.attempt(first_night, LEARNING):
            raise PipelineError(f"The first night, {first_night}, gave nothing to serve. {refusal}")
        self.serve(first_night)

    def morning(self, day: str) -> None:
        """Reads the ads that are created by the end of the `day`."""
        settings, self.catalog = self.log.settings, no_ads(self.log.settings)
        if settings.ads.path:
            with suppress(PipelineError):  # that day's night is refused for it too
                ads = ads_since(self.log.night(self.serving), snapshot_files(settings.ads, "ads", day), day)
                self.catalog = with_vectors(settings, ads)

    def take_in(self, day: str) -> Night:
        """The first step of the day's night. Returns the night whose catalog has the day's ads."""
        if refusal := self.log.attempt(day, [INGEST]):
            self.refusals[day] = refusal
        return self.log.night(self.log.last if refusal else day)

    def refresh(self, now: datetime) -> None:
        if not self.refreshes:
            return
        events, known_at = [pa.concat_tables(self.unread)] if self.unread else [], pc.field("known_at")
        tomorrow = f"{now + timedelta(days=1):%F}"
        labels = self.log.labels(each for each in self.log.label_slices if self.serving < each.arrived <= tomorrow)
        labels = labels.filter((known_at >= self.state.as_of) & (known_at < now))
        is_usual = self._is_usual(events, now)
        advance = advanced(self.state, self.newcomers, now, self.catalog, events, labels) if is_usual else None
        if not advance or not all(limit.holds for limit in advance.limits):
            self.refused_refreshes += 1
            return
        self.state, self.unread = advance.state, []
        self.served = Served.by_state(self.log.settings, self.state)

    def _is_usual(self, events: list[pa.Table], now: datetime) -> bool:
        """Tell whether a refresh's gates pass: those on the number of ads, and on the hours that are over."""
        settings = self.log.settings
        shown = events[0]["ad_id"].unique() if events else pa.array([], pa.string())
        today, hour = settings.day_and_hour(now)
        limits = [ads_limit(self.state, self.catalog, shown, now, settings.gates)]
        for day in (day for day in self.log.hours if self.serving < day <= today):
            limits += click_limits(self.log.hours, day, settings, hour if day == today else 25)
        return all(limit.holds for limit in limits)

    def predict(self, rows: pa.Table) -> np.ndarray:
        rows, settings = self._own(rows), self.log.settings
        described = rows.select(["ad_id", *settings.logged_attributes])
        if settings.ads.path:
            catalog = with_ended(self.log.night(self.serving), self.served.without_vector(rows["ad_id"]), self.catalog)
            described = joined(described, "ad_id", catalog, "ad_id")
        return self.served.probabilities(rows, described).numpy()

    def observe(self, rows: pa.Table) -> None:
        if self.refreshes:
            rows = with_label(rows, pa.repeat(0, len(rows))) if self.log.settings.clicks else rows
            self.unread.append(self._own(rows))

    def night(self, day: str) -> None:
        if refusal := self.refusals.get(day) or self.log.attempt(day, LEARNING):
            self.refusals[day] = refusal
        else:
            self.serve(day)

    def serve(self, ds: str) -> None:
        night, self.serving, self.unread = self.log.night(ds), ds, []
        if self.refreshes:
            record = FeatureStore(night.warehouse).state([ds])
            assert record, "it was published just now"
            self.state = load_state(night, record.night)
            self.newcomers = Newcomers(night, self.state)
        self.served = Served.by_state(night.settings, self.state) if self.refreshes else Served.by_night(night)

    def _own(self, rows: pa.Table) -> pa.Table:
        fields = self.log.settings.logged_attributes | self.log.settings.row_fields
        names = {name: name for name in ("ad_id", "event_time", "label", *fields)} | self.columns
        return self.log.with_users(pa.table({name: rows[column] for name, column in names.items()}), self.serving)
