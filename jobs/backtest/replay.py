"""Days as they would have been served. Every method predicts a period's rows before any of them sees its labels."""

from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gme_pipeline.jobs.backtest.log import Log
from gme_pipeline.jobs.backtest.ours import Pipeline
from gme_pipeline.jobs.backtest.rivals.team import Rivals
from gme_pipeline.jobs.backtest.rivals.waiting import AWAITED_SHARE, WaitingRoom
from gme_pipeline.jobs.console import say
from gme_pipeline.jobs.days import days_between, shifted
from gme_pipeline.jobs.errors import PipelineError
from gme_pipeline.jobs.features.delays import delay_of
from gme_pipeline.jobs.features.shown import hours, joined
from gme_pipeline.jobs.warehouse.history import Slice
from gme_pipeline.schemas import Settings
from gme_pipeline.schemas.sources import Feature

OURS, OTHER, LOGGED = "gme", "compare", "logged"
LOGGED_SCORE = "logged score"


@dataclass(frozen=True)
class Question:
    settings: Settings
    first: str
    last: str
    every_minutes: int | None = None
    other: Settings | None = None
    baseline_column: str | None = None
    frozen: bool = False  # nothing learns after the first night
    baselines: bool = True  # if not, they neither learn nor predict, and the ads' ages and counts stay 0


@dataclass(frozen=True)
class Period:
    rows: pa.Table  # with the ads' attributes and the users' features
    impressions: np.ndarray  # of each row's ad, as the last refresh or night knew them
    age_hours: np.ndarray  # since its first one
    probabilities: dict[str, np.ndarray]


class Replay:
    def __init__(self, question: Question, folder: Path) -> None:
        self.question, settings, other, eve = question, question.settings, question.other, shifted(question.first, -1)
        self.log = self.judged = Log(settings, folder / OURS, question.last)
        if not any(each.day >= question.first for each in self.log.slices):
            raise PipelineError(f"The log has no impressions from {question.first} to {question.last}.")
        # Columns that only the judging needs are read into a warehouse of their own, so that no model sees them.
        fields = other.logged_attributes | other.row_fields if other else {}
        theirs = {name: each for name, each in fields.items() if settings.log_fields.get(name) != each}
        extra = {
            f"other {n}": f if f.sql else f.model_copy(update={"column": f.column or n}) for n, f in theirs.items()
        }
        if question.baseline_column:
            extra[LOGGED_SCORE] = Feature(type="number", column=question.baseline_column)
        if extra:
            log = settings.impressions.model_copy(update={"features": settings.impressions.features | extra})
            self.judged = Log(settings.model_copy(update={"impressions": log}), folder / "judged", question.last)
        if question.baseline_column:
            self._require_probabilities()
        refreshes = bool(question.every_minutes)
        self.pipelines = {OURS: Pipeline(self.log, eve, refreshes, {})}
        if other:
            columns = {name: f"other {name}" for name in theirs}
            self.pipelines[OTHER] = Pipeline(Log(other, folder / OTHER, question.last), eve, refreshes, columns)
        self.step = (question.every_minutes or 25 * 60) / 60  # a day has at most 25 hours
        self.rivals, delay = Rivals(settings, self.step), delay_of(self.log.night(eve))
        history = 24 * days_between(min(each.day for each in self.log.slices), question.first)
        self.room = WaitingRoom(self.rivals, min(delay.hours_until(AWAITED_SHARE), history / 2) if delay else None)

    def periods(self) -> Iterator[Period]:
        question, late = self.question, defaultdict[str, list[Slice]](list)
        for each in self.judged.slices if question.baselines else ():
            late[max(each.day, each.arrived)].append(each)
        say("The rivals count the history.")
        for night in sorted(night for night in late if night < question.first):
            for day in sorted({each.day for each in late[night]}):
                self._teach(day, [each for each in late[night] if each.day == day])
        self.room.release(self._midnight(question.first))
        self._fit_baselines()
        for offset in range(days := days_between(question.first, question.last) + 1):
            say(f"Day {offset + 1} of {days}: {(day := shifted(question.first, offset))}")
            yield from self._serve(day)
            if question.frozen or day == question.last:
                continue
            for earlier in sorted({each.day for each in late[day]} - {day}):
                self._teach(earlier, [each for each in late[day] if each.day == earlier])
            self.room.release(self._midnight(shifted(day, 1)))
            with ThreadPoolExecutor(1) as beside:  # a small night leaves cores idle
                fitted = beside.submit(self._fit_baselines)
                for pipeline in self.pipelines.values():
                    pipeline.night(day)
                fitted.result()

    def _serve(self, day: str) -> Iterator[Period]:
        rows = self.judged.rows(each for each in self.judged.slices if each.day == day)
        frozen, catalogs = self.question.frozen, {}
        for name, pipeline in self.pipelines.items():
            catalogs[name] = pipeline.log.night(self.log.last) if frozen else pipeline.take_in(day)
            pipeline.morning(self.log.last if frozen else day)
        for now, period in self._cut(day, self._described(rows, catalogs[OURS].ds)):
            for pipeline in self.pipelines.values():
                pipeline.refresh(datetime.fromtimestamp(round(now * 3600), UTC))
            if not len(period):
                continue
            if not frozen:
                self.room.release(now)
            features = self.rivals.counters.features(period, self._midnight(self.question.first) if frozen else now)
            found = {name: pipeline.predict(period) for name, pipeline in self.pipelines.items()}
            if self.question.baselines:
                found |= self.rivals.predict(period, features)
            if self.question.baseline_column:
                found[LOGGED] = period[LOGGED_SCORE].to_numpy()
            yield Period(period, features[:, 1], features[:, 3], found)
            on_time = pc.less_equal(period["arrived_ds"], day).to_numpy()
            if not frozen and len(period := period.filter(on_time)):
                if self.question.baselines:
                    self.room.observe(period, features[on_time])
                for pipeline in self.pipelines.values():
                    pipeline.observe(period)

    def _fit_baselines(self) -> None:
        if self.question.baselines:
            self.rivals.fit()

    def _teach(self, day: str, slices: list[Slice]) -> None:
        for now, period in self._cut(day, self._described(self.judged.rows(slices), self.pipelines[OURS].serving)):
            if len(period):
                self.room.release(now)
                self.room.observe(period, self.rivals.counters.features(period, now))

    def _described(self, rows: pa.Table, catalog_night: str) -> pa.Table:
        if self.log.settings.ads.path:
            rows = joined(rows, "ad_id", self.log.catalog(catalog_night), "ad_id")
        return self.log.with_users(rows, self.pipelines[OURS].serving)

    def _cut(self, day: str, rows: pa.Table) -> Iterator[tuple[float, pa.Table]]:
        """The hour of each refresh, with the rows until the next."""
        starts = np.arange(self._midnight(day), self._midnight(shifted(day, 1)) - 1e-6, self.step)
        cuts = [0, *np.searchsorted(hours(rows), starts[1:] - 1e-9), len(rows)]
        for now, start, end in zip(starts.tolist(), cuts, cuts[1:], strict=False):
            yield now, rows[start:end]

    def _midnight(self, day: str) -> float:
        return self.question.settings.end_of_day(shifted(day, -1)).timestamp() / 3600

    def _require_probabilities(self) -> None:
        for each in self.judged.slices:
            scores = (
                self.judged.rows([each])[LOGGED_SCORE].to_numpy() if each.day >= self.question.first else np.zeros(0)
            )
            if odd := int((~((scores >= 0) & (scores <= 1))).sum()):
                raise PipelineError(
                    f"--baseline-column '{self.question.baseline_column}' must be a probability from 0 to 1, "
                    f"but is missing or something else in {odd:,} rows of {each.day}."
                )
