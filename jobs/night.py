"""One night: what its steps read from."""

from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

import pyarrow as pa
import pyarrow.dataset as pads

from jobs.errors import PipelineError
from jobs.fingerprint import step_key
from jobs.steps import STEPS
from jobs.warehouse.files import Warehouse
from jobs.warehouse.history import INGEST, Slice, as_of, stored_slices
from jobs.warehouse.manifests import Manifest, Manifests
from jobs.warehouse.staging import Staging
from schemas.declaration import Table
from schemas.settings import Settings

if TYPE_CHECKING:
    from pyspark.sql import DataFrame, SparkSession


@dataclass
class Night:
    settings: Settings
    ds: str
    retrain: bool = False
    reload: bool = False
    accept_unusual: bool = False

    @cached_property
    def warehouse(self) -> Warehouse:
        return Warehouse(self.settings.warehouse)

    @cached_property
    def manifests(self) -> Manifests:
        return Manifests(self.warehouse)

    @cached_property
    def spark(self) -> "SparkSession":
        from jobs.spark import spark_session

        return spark_session(self.settings.spark, self.settings.timezone)

    @property
    def lock_name(self) -> str:
        return f"night-{self.ds}"

    def files(self, table: Table) -> list[str]:
        files = self.warehouse.parquet_files(self.warehouse.partition(table.name, self.ds))
        if not files:
            raise PipelineError(f"Night {self.ds} has no {table.name} table. Run `gme {table.step} --date {self.ds}`.")
        return files

    def frame(self, table: Table, files: list[str] | None = None) -> "DataFrame":
        """The night's partition of a table, or the given files of it, in Spark."""
        from jobs.spark import read_table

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

    def finished(self, step: str) -> Manifest:
        """The step's manifest, provided that it and every step before it are finished and current."""
        token = None
        for each in STEPS:
            manifest = self.manifests.get(self.ds, each.name)
            if manifest is None:
                problem = "has not run"
            elif manifest.settings_key != step_key(self.settings, each.name):
                problem = "ran with other settings"
            elif manifest.after != token:
                problem = "is stale: its input has changed since"
            elif each.name == step:
                return manifest
            else:
                token = manifest.token
                continue
            raise PipelineError(
                f"Step {each.name} of night {self.ds} {problem}. Run `gme {each.name} --date {self.ds}`."
            )
        raise KeyError(step)
