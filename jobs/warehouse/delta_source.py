"""A user's Delta table, as the files of its latest version."""

import re
from collections.abc import Iterator
from functools import cached_property
from typing import Any
from urllib.parse import unquote

import numpy as np
import pyarrow as pa
import pyarrow.dataset as pads
from deltalake import DeltaTable
from deltalake.exceptions import DeltaError

from gme_pipeline.jobs.errors import PipelineError
from gme_pipeline.jobs.fingerprint import fingerprint
from gme_pipeline.jobs.warehouse.bucket import storage_of
from gme_pipeline.jobs.warehouse.objects import delta_options
from gme_pipeline.jobs.warehouse.table_files import TableFile, path_named


def delta_files(root: str) -> list[TableFile]:
    try:
        table = DeltaTable(root, storage_options=delta_options(root))
        if table.metadata().configuration.get("delta.columnMapping.mode", "none") != "none":
            raise PipelineError(f"The Delta table {root} maps its columns, which is not read. Export it as parquet.")
        version = _TableVersion(root, table)
        actions = pa.table(table.get_add_actions(flatten=False))
    except DeltaError as error:
        raise PipelineError(f"The Delta table {root} cannot be read: {error}") from None
    needed = [name for name in ("path", "partition", "deletion_vector") if name in actions.column_names]
    return [_DeltaFile(version, action) for action in actions.select(needed).to_pylist()]


class _TableVersion:
    """What all the files of one version of a Delta table share."""

    def __init__(self, root: str, table: DeltaTable) -> None:
        self.root = root
        self.table = table
        self.schema = pa.schema(table.schema().to_arrow())

    def path_of(self, uri: str) -> str:
        """Return the path for a URI in the log, which is percent-encoded, and absolute or relative to the table."""
        is_absolute = re.match(r"/|\w+:/", uri)
        return path_named(self.root, unquote(uri) if is_absolute else f"{self.root}/{unquote(uri)}")

    @cached_property
    def kept_rows(self) -> dict[str, pa.BooleanArray]:
        """Return the mask of each file that has a deletion vector. They load lazily, since a listing needs none."""
        try:
            vectors = pa.table(self.table.deletion_vectors())
        except DeltaError as error:
            raise PipelineError(f"The deletion vectors of {self.root} cannot be read: {error}") from None
        paths = map(self.path_of, vectors["filepath"].to_pylist())
        return {path: mask.values for path, mask in zip(paths, vectors["selection_vector"], strict=True)}


class _DeltaFile(TableFile):
    """One data file, as an `add` action of the table's log describes it."""

    def __init__(self, version: _TableVersion, action: dict[str, Any]) -> None:
        self.version = version
        self.partition = action.get("partition") or {}
        self.path = version.path_of(action["path"])
        self.columns = version.schema.names
        deletion_vector = action.get("deletion_vector")
        self.deletes = fingerprint(repr(deletion_vector)) if deletion_vector else ""

    def read(self) -> pa.RecordBatchReader:
        return pa.RecordBatchReader.from_batches(self.version.schema, self._batches())

    def _batches(self) -> Iterator[pa.RecordBatch]:
        """Yield the rows that are not deleted, with the partition's values, which the file lacks, as columns."""
        schema = self.version.schema
        parquet = pads.ParquetFileFormat(coerce_int96_timestamp_unit="us")
        fragment = parquet.make_fragment(storage_of(self.path).open(self.path))
        is_kept = np.ones(fragment.count_rows(), bool)
        if self.deletes:
            mask = self.version.kept_rows[self.path]
            is_kept[: len(mask)] = mask.to_numpy(zero_copy_only=False)
        columns = {name: pads.field(name) for name in schema.names}
        for name, value in self.partition.items():
            columns[name] = pads.scalar(pa.scalar(value, schema.field(name).type))
        start = 0
        for batch in fragment.to_batches(schema, columns):
            yield batch.filter(is_kept[start : start + len(batch)]).cast(schema)
            start += len(batch)
