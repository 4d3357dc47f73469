"""The warehouse's paths, and its tables' files."""

import json
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager
from pathlib import Path

import pyarrow as pa
import pyarrow.dataset as pads
import pyarrow.parquet as pq

from gme_pipeline.jobs.errors import PipelineError
from gme_pipeline.jobs.warehouse.storage import Disk
from gme_pipeline.schemas.declaration import Table

FORMAT_VERSION = 2
FORMAT_FILE, FORMAT_STAMP = "format.json", json.dumps({"format_version": FORMAT_VERSION})
# The locks of what all nights share. Each also names the staging folder of its holder.
INGEST, MODELS, STORE = "ingest", "models", "feature-store"


class Warehouse:
    def __init__(self, root: Path) -> None:
        self.root, self.storage = str(root.resolve()), Disk()
        stamp = self.storage.read_text(self.path(FORMAT_FILE))
        if stamp and (found := json.loads(stamp)["format_version"]) > FORMAT_VERSION:
            raise PipelineError(
                f"{self.root} has format version {found}, and this release reads up to {FORMAT_VERSION}. Upgrade it."
            )

    def stamp(self) -> None:
        if not self.storage.exists(self.path(FORMAT_FILE)):
            self.storage.write_text(self.path(FORMAT_FILE), FORMAT_STAMP)

    def path(self, *parts: str) -> str:
        return "/".join((self.root, *parts))

    def partition(self, table: str, ds: str) -> str:
        return self.path(table, f"ds={ds}")

    def days(self, table: str) -> list[str]:
        """Those that the table has a partition for, oldest first."""
        return [name[3:] for name in self.storage.names(self.path(table)) if name.startswith("ds=")]

    def files(self, table: Table, ds: str) -> list[str]:
        return self.parquet_files(self.partition(table.name, ds))

    def parquet_files(self, folder: str) -> list[str]:
        return [path for path in self.storage.sizes(folder) if path.endswith(".parquet")]

    def dataset(self, table: Table, files: list[str]) -> pads.Dataset:
        """A column that a file lacks reads as null."""
        return pads.dataset(files, schema=table.arrow_schema, format="parquet", filesystem=self.storage.fs)

    def read(self, table: Table, files: list[str]) -> pa.Table:
        return self.dataset(table, files).to_table()

    def batches(self, table: Table, files: list[str], rows: int = 1) -> Iterator[pa.Table]:
        """Each has at least this many `rows`, except that the last has at least one."""
        pending = table.arrow_schema.empty_table()
        for file in files:
            with pq.ParquetFile(file, filesystem=self.storage.fs) as stored:
                for batch in stored.iter_batches(columns=table.arrow_schema.names):
                    pending = pa.concat_tables([pending, pa.table(batch).cast(pending.schema)])
                    if len(pending) >= rows:
                        yield pending
                        pending = pending.schema.empty_table()
        yield from filter(len, [pending])

    def write(self, table: Table, path: str, batches: Iterable[pa.Table]) -> None:
        with self.storage.create(path) as stream, pq.ParquetWriter(stream, table.arrow_schema) as writer:
            for batch in batches:
                writer.write_table(batch.select(table.arrow_schema.names).cast(table.arrow_schema))

    def night_lock(self, ds: str, wait: bool = True) -> AbstractContextManager:
        return self.lock(f"night-{ds}", wait)

    def lock(self, name: str, wait: bool = True) -> AbstractContextManager:
        return self.storage.lease(self.path("_locks", name), wait)
