"""The warehouse's paths, and its tables' files."""

import json
import re
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, suppress
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.dataset as pads
import pyarrow.parquet as pq

from gme_pipeline.jobs.columns import left_join
from gme_pipeline.jobs.errors import PipelineError
from gme_pipeline.jobs.warehouse.bucket import storage_of
from gme_pipeline.jobs.warehouse.objects import require_access
from gme_pipeline.schemas.addresses import address_in, is_address
from gme_pipeline.schemas.declaration import Table

FORMAT_VERSION = 5
FORMAT_FILE = "format.json"
# The locks on what all nights share. Each also names the staging folder of the lock's owner.
INGEST = "ingest"
MODELS = "models"
STORE = "feature-store"
REFRESH = "refresh"
# delta-rs takes a path for a URL, however it is quoted, and then panics or looks in another folder.
UNFIT_FOR_DELTA = re.compile(r"[\[\]|\\\x00-\x1f\x7f]|%[0-9A-Fa-f]{2}")


def format_stamp(version: int) -> str:
    return json.dumps({"format_version": version})


class Warehouse:
    """The folder or bucket prefix that holds all of the pipeline's tables, models and records."""

    def __init__(self, root: Path | str) -> None:
        self.root = address_in(str(root)) or str(Path(root).resolve())
        self.storage = storage_of(self.root)
        if unfit := UNFIT_FOR_DELTA.search(self.root):
            raise PipelineError(
                f"The warehouse's path {self.root} holds {unfit[0]!r}, which Delta Lake cannot open. "
                "Rename the folder, or set `warehouse` to another."
            )
        if is_address(self.root):
            require_access(self.root)
        version = self.stored_format()
        if version > FORMAT_VERSION:
            raise PipelineError(
                f"{self.root} has format version {version}, and this release reads up to {FORMAT_VERSION}. Upgrade it."
            )

    def stored_format(self) -> int:
        """Return the format version in `FORMAT_FILE`.

        If that file is lost or damaged, return the highest version that a manifest names. A new warehouse has this
        release's version.
        """
        if stamped := self._format_in(self.path(FORMAT_FILE)):
            return stamped
        versions = map(self._format_in, self.storage.sizes(self.path("manifests")))
        return max(filter(None, versions), default=FORMAT_VERSION)

    def stamp(self) -> None:
        """Write `FORMAT_FILE` if it is missing or damaged."""
        if not self._format_in(self.path(FORMAT_FILE)):
            self.storage.write_text(self.path(FORMAT_FILE), format_stamp(self.stored_format()))

    def _format_in(self, path: str) -> int | None:
        with suppress(ValueError, KeyError, TypeError):
            return int(json.loads(self.storage.read_text(path) or "")["format_version"])
        return None

    def path(self, *parts: str) -> str:
        return "/".join((self.root, *parts))

    def partition(self, table: str, ds: str) -> str:
        return self.path(table, f"ds={ds}")

    def days(self, table: str) -> list[str]:
        """Return the days that the table has a partition for, oldest first."""
        return [name.removeprefix("ds=") for name in self.storage.names(self.path(table)) if name.startswith("ds=")]

    def files(self, table: Table, ds: str) -> list[str]:
        return self.parquet_files(self.partition(table.name, ds))

    def parquet_files(self, folder: str) -> list[str]:
        return [path for path in self.storage.sizes(folder) if path.endswith(".parquet")]

    def dataset(self, table: Table, files: list[str]) -> pads.Dataset:
        """Return these files of the table as a dataset. A column that a file lacks reads as null."""
        return self.files_as(table.arrow_schema, files)

    def files_as(self, schema: pa.Schema, files: list[str], known: list[pads.Expression] | None = None) -> pads.Dataset:
        """Return the files as a dataset with this schema.

        `known` has an expression for each file that is true of all its rows, such as its partition's value.
        """
        paths = [self.storage.arrow_path(file) for file in files]
        return pads.FileSystemDataset.from_paths(paths, schema, pads.ParquetFileFormat(), self.storage.fs, known)

    def parquet(self, file: str) -> pq.ParquetFile:
        """Open a parquet file without `pre_buffer`, which would keep all of it in memory when read in batches."""
        return pq.ParquetFile(self.storage.arrow_path(file), filesystem=self.storage.fs, pre_buffer=False)

    def row_count(self, files: list[str]) -> int:
        return self.files_as(pa.schema([]), files).count_rows()

    def read(self, table: Table, files: list[str]) -> pa.Table:
        return self.dataset(table, files).to_table()

    def batches(self, table: Table, files: list[str]) -> Iterator[pa.Table]:
        return stream_batches(self.dataset(table, files), table.arrow_schema.names)

    def write(self, table: Table, path: str, batches: Iterable[pa.Table]) -> None:
        schema = table.arrow_schema
        # A column's name does not match the elements of a list. So those, which rarely repeat, get no dictionary.
        with self.storage.create(path) as stream, pq.ParquetWriter(stream, schema, use_dictionary=schema.names) as file:
            for batch in batches:
                file.write_table(batch.select(schema.names).cast(schema))

    def replace_file(self, table: Table, path: str, batches: Iterable[pa.Table]) -> None:
        """Write the file so that readers never see a part of it. The caller must hold a lock on its folder."""
        draft = f"{path.rpartition('/')[0]}/.draft"
        self.write(table, draft, batches)
        self.storage.move(draft, path)

    def night_lock(self, ds: str, wait: bool = True) -> AbstractContextManager:
        return self.lock(f"night-{ds}", wait)

    def lock(self, name: str, wait: bool = True) -> AbstractContextManager:
        return self.storage.lease(self.path("_locks", name), wait)


def stream_batches(
    rows: pads.Dataset, columns: list[str], batch_rows: int = 0, files: pads.Expression | None = None
) -> Iterator[pa.Table]:
    """Yield the rows with one batch in memory at a time, whereas Arrow's own scan reads far ahead.

    `files` is a filter on partitions. `batch_rows` can only enlarge the batches. A batch lacks any column that its
    file lacks.
    """
    for fragment in rows.get_fragments(files):
        with pq.ParquetFile(fragment.open(), pre_buffer=False, buffer_size=2**18) as file:
            schema = pa.schema(rows.schema.field(name) for name in columns if name in file.schema_arrow.names)
            for batch in file.iter_batches(max(batch_rows, 2**15), columns=schema.names, use_threads=False):
                yield pa.table(batch).select(schema.names).cast(schema)


def rows_of_ads(
    rows: pads.Dataset, columns: list[str], ids: pa.Array, files: pads.Expression | None = None
) -> pa.Table:
    """Return these columns of all the rows of the ads `ids`. `files` is a filter on partitions."""
    # `is_in` hashes all the IDs anew for each batch, so a batch should be at least as long as they are.
    batches = stream_batches(rows, columns, batch_rows=len(ids), files=files)
    matches = [batch.filter(pc.is_in(batch["ad_id"], ids)) for batch in batches]
    empty = pa.schema(map(rows.schema.field, columns)).empty_table()
    return pa.concat_tables([empty, *matches], promote_options="default")


def rows_in_order(rows: pads.Dataset, ids: pa.Array, *columns: str) -> pa.Table:
    """Return a row for each of the ads `ids`, with these columns or else all. They are null for an unknown ad."""
    found = rows_of_ads(rows, ["ad_id", *columns] if columns else rows.schema.names, ids)
    return left_join(pa.table({"ad_id": ids}), "ad_id", found, "ad_id")
