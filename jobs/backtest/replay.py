"""A replay of past days as they would have been served.

A period is the time between two refreshes, or without refreshes between two nights. Each is served before any of its
labels is seen. A time that is given as an hour is counted from the Unix epoch.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gme_pipeline.jobs.backtest.log import Log
from gme_pipeline.jobs.backtest.ours import Pipeline
from gme_pipeline.jobs.columns import left_join
from gme_pipeline.jobs.console import say
from gme_pipeline.jobs.days import WHOLE_DAY_HOURS, days_between, hour_of, shift_day
from gme_pipeline.jobs.errors import PipelineError
from gme_pipeline.jobs.features.shown import hours
from gme_pipeline.jobs.models.recipe import recipe_of
from gme_pipeline.schemas import Settings
from gme_pipeline.schemas.sources import source_column_of

# The names in the results of the pipeline with the user's settings, and with those of --compare.
OURS = "gme"
OTHER = "compare"


@dataclass(frozen=True)
class BacktestSpec:
    """What to replay: the settings, the first and last day, and the time between refreshes."""

    settings: Settings
    first: str
    last: str
    every_minutes: int | None = None
    other: Settings | None = None  # further settings for the same log, from --compare
    frozen: bool = False  # nothing learns after the first night
    lag_minutes: int = 0  # how long an event takes to land, that is, to become readable in the log

    @property
    def period_hours(self) -> float:
        return self.every_minutes / 60 if self.every_minutes else WHOLE_DAY_HOURS

    @property
    def lag(self) -> timedelta:
        return timedelta(minutes=self.lag_minutes)

    def check(self) -> None:
        if self.last < self.first:
            raise PipelineError(f"--until {self.last} is before --from {self.first}.")
        if self.frozen and self.every_minutes:
            raise PipelineError("--frozen serves one night throughout, so it takes no --every.")
        for settings in filter(None, (self.settings, self.other)):
            recipe_of(settings.model)  # it raises an error for bad model settings
        must_match = {"ad_id", "time", "label"}
        ours = self.settings.impressions.model_dump(include=must_match)
        if self.other and self.other.impressions.model_dump(include=must_match) != ours:
            raise PipelineError("--compare must describe the same log: its impressions' ad_id, time or label differ.")


class Replay:
    """The pipeline, and any other settings to compare it with, run over past days in scratch warehouses."""

    def __init__(self, spec: BacktestSpec, folder: Path) -> None:
        self.spec = spec
        settings = spec.settings
        self.log = Log(settings, folder / OURS, spec.last)
        self.evaluated_log = self.log  # the rows to predict; `_read_columns_of` may replace it by a wider one
        if not any(day_file.day >= spec.first for day_file in self.log.day_files):
            raise PipelineError(f"The log has no impressions from {spec.first} to {spec.last}.")
        first_night = shift_day(spec.first, -1)
        refreshes = bool(spec.every_minutes)
        self.pipelines = {OURS: Pipeline(self.log, first_night, refreshes, lag=spec.lag)}
        if other := spec.other:
            # Only the first settings' offset is evaluated, so the others need no logged score.
            without_score = other.impressions.model_copy(update={"score": None})
            other = other.model_copy(update={"impressions": without_score})
            columns = self._read_columns_of(other, folder / "judged")
            self.pipelines[OTHER] = Pipeline(
                Log(other, folder / OTHER, spec.last), first_night, refreshes, spec.lag, columns
            )

    def served_periods(self) -> Iterator[tuple[pa.Table, float]]:
        """Yield each period's impressions and the hour at which it starts, with the pipelines as they were then."""
        spec = self.spec
        days = days_between(spec.first, spec.last) + 1
        for offset in range(days):
            day = shift_day(spec.first, offset)
            say(f"Day {offset + 1} of {days}: {day}")
            yield from self._serve_day(day)
            if not spec.frozen and day != spec.last:
                for pipeline in self.pipelines.values():
                    pipeline.end_day(day)

    def with_features(self, rows: pa.Table, catalog_night: str) -> pa.Table:
        """Return the rows with the ads' attributes and the users' features."""
        if self.log.settings.ads.path:
            rows = left_join(rows, "ad_id", self.log.catalog(catalog_night), "ad_id")
        return self.log.with_users(rows, self.pipelines[OURS].served_night)

    def split_into_periods(self, day: str, rows: pa.Table) -> Iterator[tuple[float, pa.Table]]:
        """Yield the hour at which each of the day's periods starts, with its rows. `rows` are in order of time."""
        spec = self.spec
        midnight = self.midnight(day)
        # The two small margins keep rounding from starting a period at the next midnight, and from moving a row at
        # the very start of a period into the one before.
        starts = np.arange(midnight, self.midnight(shift_day(day, 1)) - 1e-6, spec.period_hours)
        if not spec.every_minutes:  # a night is published `lag_minutes` after a midnight, which starts a period too
            starts = np.union1d(starts, [midnight + spec.lag_minutes / 60 % 24])
        cuts = [0, *np.searchsorted(hours(rows), starts[1:] - 1e-9), len(rows)]
        for now, start, end in zip(starts.tolist(), cuts, cuts[1:], strict=False):
            yield now, rows[start:end]

    def midnight(self, day: str) -> float:
        """Return the hour at which the day starts."""
        return hour_of(self.spec.settings.start_of_day(day))

    def _serve_day(self, day: str) -> Iterator[tuple[pa.Table, float]]:
        """Yield the day's periods. The pipelines are refreshed before each, and get its rows only afterwards."""
        frozen = self.spec.frozen
        catalog_nights = {}  # by pipeline, the night whose catalog has the day's ads
        for name, pipeline in self.pipelines.items():
            catalog_nights[name] = pipeline.log.night(self.log.last) if frozen else pipeline.ingest(day)
            pipeline.start_day(self.log.last if frozen else day)
        day_files = [day_file for day_file in self.evaluated_log.day_files if day_file.day == day]
        rows = self.evaluated_log.rows(day_files)
        for now, period in self.split_into_periods(day, self.with_features(rows, catalog_nights[OURS].ds)):
            for pipeline in self.pipelines.values():
                pipeline.refresh(time_at(now))
            if len(period):
                yield period, now
            if frozen:
                continue
            on_time = period.filter(is_on_time(period, day))
            if len(on_time):
                for pipeline in self.pipelines.values():
                    pipeline.observe(on_time)

    def _read_columns_of(self, other: Settings, folder: Path) -> dict[str, str]:
        """Make `evaluated_log` hold the features that only the other settings read, or that they read differently.

        That takes another warehouse, in `folder`. Return each such feature's column in the evaluated rows.
        """
        settings = self.spec.settings
        columns = {}
        extra_features = {}
        for name, feature in (other.logged_attributes | other.row_fields).items():
            if settings.log_fields.get(name) != feature:
                columns[name] = f"other {name}"
                source_column = source_column_of(name, feature)
                extra_features[columns[name]] = feature.model_copy(update={"column": source_column})
        if extra_features:
            log = settings.impressions.model_copy(update={"features": settings.impressions.features | extra_features})
            self.evaluated_log = Log(settings.model_copy(update={"impressions": log}), folder, self.spec.last)
        return columns


def time_at(hour: float) -> datetime:
    """Return the time of an hour that is counted from the Unix epoch."""
    return datetime.fromtimestamp(round(hour * 3600), UTC)


def is_on_time(rows: pa.Table, day: str) -> np.ndarray:
    """Return which rows arrived by the night of their own `day`."""
    return pc.less_equal(rows["arrived_ds"], day).to_numpy()
