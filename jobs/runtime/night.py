"""One night, and reading its tables."""

from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

import pyarrow as pa
import pyarrow.dataset as pads

from gme_pipeline.jobs.errors import PipelineError
from gme_pipeline.jobs.warehouse.files import INGEST, Warehouse
from gme_pipeline.jobs.warehouse.history import Slice, as_of, stored_slices
from gme_pipeline.jobs.warehouse.manifests import Manifests
from gme_pipeline.jobs.warehouse.staging import Staging
from gme_pipeline.schemas.declaration import Table
from gme_pipeline.schemas.settings import Settings

if TYPE_CHECKING:
    from pyspark.sql import DataFrame, SparkSession


@dataclass
class Night:
    settings: Settings
    ds: str

    @cached_property
    def warehouse(self) -> Warehouse:
        return Warehouse(self.settings.warehouse)

    @cached_property
    def manifests(self) -> Manifests:
        return Manifests(self.warehouse)

    @cached_property
    def spark(self) -> "SparkSession":
        from gme_pipeline.jobs.runtime.spark import spark_session

        return spark_session(self.settings.spark, self.settings.timezone)

    def files(self, table: Table) -> list[str]:
        files = self.warehouse.files(table, self.ds)
        if not files:
            raise PipelineError(f"Night {self.ds} has no {table.name} table. Run `gme {table.step} --date {self.ds}`.")
        return files

    def frame(self, table: Table, files: list[str] | None = None) -> "DataFrame":
        """The night's partition of a table, or the given files of it, in Spark."""
        from gme_pipeline.jobs.frames import read_table

        return read_table(self.spark, table, self.files(table) if files is None else files)

    def read(self, table: Table) -> pa.Table:
        return self.warehouse.read(table, self.files(table))

    def dataset(self, table: Table) -> pads.Dataset:
        return self.warehouse.dataset(table, self.files(table))

    def history(self, table: Table) -> list[Slice]:
        """All that the night may see of `impressions` or `daily_counts`."""
        with self.warehouse.lock(INGEST):  # so that no list comes from the middle of a commit
            Staging(self.warehouse, INGEST).settle()
            return as_of(stored_slices(self.warehouse, table), self.ds)
