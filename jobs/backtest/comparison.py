"""Every method's predictions for the periods of a replay. The baselines learn as the replay goes.

"Our features" are the pipeline's published numbers for each ad. A time `now` is in hours since the Unix epoch.
An event lands, or becomes readable in the log, `spec.lag` after it happens. That is apart from a click's own delay.
With `spec.frozen`, the first night serves throughout, and no method learns after it.
`replay.evaluated_log` has the rows of `replay.log`, with any further columns that a compared pipeline reads.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa

from gme_pipeline.jobs.backtest.baselines.counters import AD_AGE_HOURS, AD_IMPRESSIONS
from gme_pipeline.jobs.backtest.baselines.suite import Baselines
from gme_pipeline.jobs.backtest.baselines.waiting import CLICK_DELAY_QUANTILE, WaitingRoom
from gme_pipeline.jobs.backtest.ours import Pipeline
from gme_pipeline.jobs.backtest.replay import OURS, Replay, is_on_time, time_at
from gme_pipeline.jobs.console import say
from gme_pipeline.jobs.days import days_between, shift_day
from gme_pipeline.jobs.errors import PipelineError
from gme_pipeline.jobs.features.delays import delay_of
from gme_pipeline.jobs.state.offset import apply_offset, scores_in
from gme_pipeline.jobs.warehouse.day_files import DayFile
from gme_pipeline.jobs.warehouse.published import feature_names
from gme_pipeline.schemas.sources import LOGGED

WITH_OFFSET = "logged+gme"  # the method whose predictions are the user's logged scores with our offset
# The trees learn our features from the days before the evaluated ones: at most so many, and this share of the history.
MOST_TRAINING_DAYS = 28
TRAINING_SHARE = 0.75


@dataclass(frozen=True)
class Period:
    """The impressions between two refreshes, with each method's click probabilities for them."""

    rows: pa.Table  # with the ads' attributes and the users' features
    impressions: np.ndarray  # of each row's ad, as the last refresh or night knew them
    age_hours: np.ndarray  # since the ad's first impression
    probabilities: dict[str, np.ndarray]


class Comparison:
    def __init__(self, replay: Replay, folder: Path) -> None:
        """Prepare the baselines. `folder` is for the scratch warehouse of `_earlier_pipeline`."""
        self.replay = replay
        self.folder = folder
        spec = replay.spec
        self.our_feature_names = [
            name for name in feature_names([*spec.settings.ads.embedded_attributes]) if name != "logit_offset"
        ]
        self.baselines = Baselines(spec.settings, spec.period_hours, self.our_feature_names)
        first_logged_day = min(day_file.day for day_file in replay.log.day_files)
        self.history_days = days_between(first_logged_day, spec.first)
        # The baselines wait for late clicks, but for at most half of the history, so that they have rows to fit on.
        delay = delay_of(replay.log.night(shift_day(spec.first, -1)))
        wait_hours = min(delay.hours_until(CLICK_DELAY_QUANTILE), 24 * self.history_days / 2) if delay else 0
        self.waiting_room = WaitingRoom(self.baselines, wait_hours, spec.lag_minutes / 60)
        # The rows that the baselines have yet to learn, by the night on which they arrive and by their own day.
        self.pending_files = defaultdict[tuple[str, str], list[DayFile]](list)
        for day_file in replay.evaluated_log.day_files:
            day = day_file.day
            is_history = day < spec.first
            if is_history or not day_file.is_on_time:  # the other rows are learned as they are served
                self.pending_files[max(day, day_file.arrived), day].append(day_file)

    def periods(self) -> Iterator[Period]:
        replay = self.replay
        spec = replay.spec
        say("The baselines count the history.")
        self._start_day(spec.first, self._earlier_pipeline())
        today = spec.first
        for rows, now in replay.served_periods():
            day, _ = spec.settings.day_and_hour(time_at(now))
            if spec.frozen:
                now = replay.midnight(spec.first)
            elif day != today:
                self._start_day(day, pipeline=None)
                today = day
            self.waiting_room.release(now)
            served_features = replay.pipelines[OURS].features(rows)
            features = self._features(rows, now, served_features)
            probabilities = {name: pipeline.predict(rows) for name, pipeline in replay.pipelines.items()}
            probabilities |= self.baselines.predict(rows, features)
            if spec.settings.impressions.score:
                scores = scores_in(rows)
                probabilities[LOGGED] = scores
                probabilities[WITH_OFFSET] = apply_offset(scores, served_features["logit_offset"].to_numpy())
            # The first night could not have been published before its day had landed.
            if spec.frozen or now >= replay.midnight(spec.first) + spec.lag_minutes / 60:
                yield Period(rows, features[:, AD_IMPRESSIONS], features[:, AD_AGE_HOURS], probabilities)
            if not spec.frozen:
                on_time = is_on_time(rows, day)
                if on_time.any():
                    self.waiting_room.observe(rows.filter(on_time), features[on_time])

    def _earlier_pipeline(self) -> Pipeline | None:
        """Return a pipeline that was trained some weeks before the first day, so that the trees have our features.

        It then only refreshes, which is far quicker than nights are, and sees no label early.
        """
        replay = self.replay
        days = min(MOST_TRAINING_DAYS, int(TRAINING_SHARE * self.history_days))
        if not days:
            return None
        try:
            first_night = shift_day(replay.spec.first, -days - 1)
            log = replay.log.copy(self.folder)
            return Pipeline(log, first_night, refreshes=True, lag=replay.spec.lag)
        except PipelineError as error:
            say(f"  The trees get our features only from the first judged day on. {error}")
            return None

    def _start_day(self, today: str, pipeline: Pipeline | None) -> None:
        """Give the baselines the rows that have arrived by last night, and fit them.

        The earlier `pipeline` adds our features to the rows that are newer than its night and arrived on time.
        """
        for night, day in sorted(key for key in self.pending_files if key[0] < today):
            is_served = pipeline and pipeline.served_night < day and day == night
            self._feed_baselines(day, self.pending_files.pop((night, day)), pipeline if is_served else None)
        if pipeline and pipeline.refused_refreshes:
            say(f"  Gates refused {pipeline.refused_refreshes:,} refreshes before the first day.")
        self.waiting_room.release(self.replay.midnight(today))
        self.baselines.fit()

    def _feed_baselines(self, day: str, day_files: list[DayFile], pipeline: Pipeline | None) -> None:
        """Pass a past day's rows to the baselines, with our features if there is a `pipeline` to serve them."""
        replay = self.replay
        if pipeline:
            pipeline.start_day(day)
        rows = replay.with_features(replay.evaluated_log.rows(day_files), replay.pipelines[OURS].served_night)
        for now, period in replay.split_into_periods(day, rows):
            if not len(period):
                continue
            self.waiting_room.release(now)
            served_features = None
            if pipeline:
                pipeline.refresh(time_at(now))
                served_features = pipeline.features(period)
                pipeline.observe(period)
            self.waiting_room.observe(period, self._features(period, now, served_features))

    def _features(self, rows: pa.Table, now: float, served_features: pa.Table | None) -> np.ndarray:
        """Return the counters' features, and after them ours, which are NaN if no pipeline served the rows."""
        ours = np.full((len(rows), len(self.our_feature_names)), np.nan)
        if served_features:
            ours = np.column_stack([served_features[name].to_numpy() for name in self.our_feature_names])
        return np.hstack([self.baselines.counters.features(rows, now), ours], dtype=np.float32)
