"""Helpers to open and commit to Delta tables, on a disk or in a bucket."""

from typing import Any

import pyarrow as pa
import pyarrow.dataset as pads
from deltalake import CommitProperties, DeltaTable

from gme_pipeline.jobs.warehouse.bucket import storage_of
from gme_pipeline.jobs.warehouse.objects import delta_options
from gme_pipeline.schemas.addresses import is_address


class LazyDeltaTable:
    """A Delta table that is created by its first commit, and reads as empty until then."""

    def __init__(self, path: str, schema: pa.Schema) -> None:
        self.path = path
        self.schema = schema

    def table(self) -> DeltaTable | None:
        return open_table(self.path)

    def dataset(self) -> pads.Dataset:
        table = self.table()
        return table.to_pyarrow_dataset() if table else pads.dataset(self.schema.empty_table())


def open_table(path: str) -> DeltaTable | None:
    exists = storage_of(path).exists(path) and DeltaTable.is_deltatable(path, delta_options(path))
    return DeltaTable(path, storage_options=delta_options(path)) if exists else None


def fenced_commit_properties(path: str) -> CommitProperties:
    """Check that this process still holds its locks, and return the properties for a commit to an open table.

    The commit fails if another has come since the table was opened, which can happen if this process stalled.
    """
    storage_of(path).require_leases()
    return CommitProperties(max_commit_retries=0)


def bar_late_commits(path: str, schema: pa.Schema, **creation: Any) -> None:
    """Make an empty commit to a table in a bucket, so that a stalled process that has lost its lock cannot commit.

    The empty commit takes the version number that the other would need. A table that does not exist is created
    instead, with the arguments `creation`. On a disk nothing is needed, since a lock never leaves a live process.
    """
    if not is_address(path):
        return
    if table := open_table(path):
        partitions = table.metadata().partition_columns
        table.create_write_transaction(
            [], "append", table.schema(), partitions, commit_properties=fenced_commit_properties(path)
        )
    else:
        DeltaTable.create(path, schema, storage_options=delta_options(path), **creation)
