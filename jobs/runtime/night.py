"""One night of the pipeline, and read access to its tables."""

import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property
from typing import TYPE_CHECKING

import pyarrow as pa
import pyarrow.dataset as pads

from gme_pipeline.jobs.errors import PipelineError
from gme_pipeline.jobs.warehouse.compaction import compacted_day_files
from gme_pipeline.jobs.warehouse.day_files import DayFile, as_of, paths_of, stored_day_files
from gme_pipeline.jobs.warehouse.files import INGEST, Warehouse
from gme_pipeline.jobs.warehouse.manifests import Manifests
from gme_pipeline.jobs.warehouse.staging import Staging
from gme_pipeline.schemas.declaration import Table
from gme_pipeline.schemas.settings import Settings
from gme_pipeline.schemas.sources import Features
from gme_pipeline.schemas.tables import DAILY_COUNTS, IMPRESSIONS, LABELS

if TYPE_CHECKING:
    from pyspark.sql import DataFrame, SparkSession


@dataclass
class Night:
    """The settings and one day, `ds`. Code that needs only the warehouse passes a blank `ds`."""

    settings: Settings
    ds: str

    @property
    def end_of_day(self) -> datetime:
        return self.settings.end_of_day(self.ds)

    @cached_property
    def warehouse(self) -> Warehouse:
        return Warehouse(self.settings.warehouse)

    @cached_property
    def manifests(self) -> Manifests:
        return Manifests(self.warehouse)

    @cached_property
    def spark(self) -> "SparkSession":
        from gme_pipeline.jobs.runtime.spark import spark_session

        return spark_session(self.settings.spark, self.settings.timezone, self.settings.addresses)

    @property
    def started_spark(self) -> "SparkSession | None":
        """The Spark session if this night has asked for one, or else None. Unlike `spark`, this never starts one."""
        return vars(self).get("spark")

    def executors_for(self, rows: int) -> "SparkSession | None":
        """Return the Spark session if a pass over so many `rows` should run on its executors, or None for the driver.

        It is None too if the step has not started Spark.
        """
        spark = self.settings.spark
        is_limit_set_by_user = "driver_rows" in spark.model_fields_set
        if spark.is_in_process and not is_limit_set_by_user:
            return None  # on the same cores, DuckDB is faster
        return self.started_spark if rows > spark.driver_rows else None

    def files(self, table: Table) -> list[str]:
        files = self.warehouse.files(table, self.ds)
        if not files:
            raise PipelineError(f"Night {self.ds} has no {table.name} table. Run `gme {table.step} --date {self.ds}`.")
        return files

    def frame(self, table: Table, files: list[str] | None = None) -> "DataFrame":
        """Return the night's partition of a table, or the given files of it, as a Spark frame."""
        from gme_pipeline.jobs.frames import read_table

        return read_table(self.spark, table, self.files(table) if files is None else files)

    def counts(self, day_files: list[DayFile], attributes: Features | None = None) -> "DataFrame":
        """Return these day files of `daily_counts` and `labels` as a Spark frame."""
        files = paths_of(compacted_day_files(self.warehouse, day_files, attributes))
        return self.frame(DAILY_COUNTS.with_fields(attributes or {}), files)

    def read(self, table: Table) -> pa.Table:
        return self.warehouse.read(table, self.files(table))

    def dataset(self, table: Table) -> pads.Dataset:
        """Return the night's partition of a table as an Arrow dataset."""
        return self.warehouse.dataset(table, self.files(table))

    def day_files(self, table: Table) -> list[DayFile]:
        """Return the day files that the night may see of `impressions`, `labels` or `daily_counts`.

        Those of `daily_counts` include `labels`. All three are listed together, when the step first asks for any.
        """
        return self._day_files[table.name]

    def day_files_in_window(self, table: Table) -> list[DayFile]:
        """Return those of `day_files` that are within `split.window_days`, or all of them if that is not set."""
        return as_of(self.day_files(table), self.ds, self.settings.split.window_days)

    @cached_property
    def _day_files(self) -> dict[str, list[DayFile]]:
        with self.lock_and_recover(INGEST):  # so that no list comes from the middle of a commit
            events = as_of(stored_day_files(self.warehouse, IMPRESSIONS), self.ds)
            counts = as_of(stored_day_files(self.warehouse, DAILY_COUNTS), self.ds)
            labels = as_of(stored_day_files(self.warehouse, LABELS), self.ds)
        labels = labels if self.settings.clicks else []
        return {IMPRESSIONS.name: events, LABELS.name: labels, DAILY_COUNTS.name: counts + labels}

    def lock(self, name: str | None = None) -> AbstractContextManager:
        """Take the named lock, or by default the night's own.

        Waiting for it ends our Spark application, since the lock's owner may need those cores. A step must therefore
        take its locks before it makes a frame.
        """

        def take(wait: bool) -> AbstractContextManager:
            return self.warehouse.lock(name, wait) if name else self.warehouse.night_lock(self.ds, wait)

        try:
            return take(wait=False)
        except TimeoutError:
            # If that module was never imported there is no Spark to end, and importing it would load PySpark.
            if spark_module := sys.modules.get("gme_pipeline.jobs.runtime.spark"):
                spark_module.free_cores()
        return take(wait=True)

    @contextmanager
    def lock_and_recover(self, name: str) -> Iterator[Staging]:
        """Take the named lock, finish or drop what its last owner left staged, and yield that staging area."""
        with self.lock(name):
            staging = Staging(self.warehouse, name)
            staging.recover()
            yield staging
