"""A backtest's own warehouse: the nights that are run in it, and reading its rows."""

from collections.abc import Iterable
from pathlib import Path

import pyarrow as pa

from gme_pipeline.jobs.errors import PipelineError
from gme_pipeline.jobs.features.shown import joined
from gme_pipeline.jobs.runtime.night import Night
from gme_pipeline.jobs.runtime.runner import run_step
from gme_pipeline.jobs.runtime.step_list import STEPS, Flags, Step
from gme_pipeline.jobs.warehouse.history import Slice, paths_of
from gme_pipeline.schemas import Settings
from gme_pipeline.schemas.settings import Notify, Publish
from gme_pipeline.schemas.tables import ADS, IMPRESSIONS, USERS

INGEST, *LEARNING, _REPORT = STEPS


class Log:
    def __init__(self, settings: Settings, folder: Path, last: str) -> None:
        """Takes in all of the log through `last` in one pass. Each night then sees only what had arrived by it."""
        self.settings = settings.model_copy(
            update={"warehouse": folder, "notify": Notify(), "feast": None, "publish": Publish()}
        )
        self.take_in(last)
        self.last, self.slices = last, self.night(last).history(IMPRESSIONS)

    def night(self, ds: str) -> Night:
        return Night(self.settings, ds)

    def take_in(self, ds: str) -> None:
        """Whatever the day was like."""
        lenient = self.settings.impressions.model_copy(update={"allow_empty_days": True})
        run_step(
            Night(self.settings.model_copy(update={"impressions": lenient}), ds), INGEST, Flags(accept_unusual=True)
        )

    def attempt(self, ds: str, steps: Iterable[Step]) -> str | None:
        """Why the night was refused, if it was."""
        try:
            for step in steps:
                run_step(self.night(ds), step, Flags())
        except PipelineError as error:
            return str(error)
        return None

    def rows(self, slices: Iterable[Slice]) -> pa.Table:
        """In order of time."""
        dataset = self.night("").warehouse.dataset(IMPRESSIONS.with_fields(self.settings.log_fields), paths_of(slices))
        return dataset.to_table().sort_by([("event_time", "ascending"), ("draw", "ascending")])

    def with_users(self, rows: pa.Table, ds: str) -> pa.Table:
        if not (users := self.settings.users):
            return rows
        return joined(rows, users.id, self.night(ds).read(USERS.with_fields(users.features)), "_id")

    def catalog(self, ds: str) -> pa.Table:
        return self.night(ds).read(ADS.with_fields(self.settings.ads.coded))
