"""Helpers to open and commit to Delta tables, on a disk or in a bucket."""

from typing import Any

import pyarrow as pa
from deltalake import CommitProperties, DeltaTable

from gme_pipeline.jobs.warehouse.bucket import storage_of
from gme_pipeline.jobs.warehouse.objects import delta_options
from gme_pipeline.schemas.addresses import is_address


def open_table(path: str) -> DeltaTable | None:
    exists = storage_of(path).exists(path) and DeltaTable.is_deltatable(path, delta_options(path))
    return DeltaTable(path, storage_options=delta_options(path)) if exists else None


def fenced_commit_properties(path: str) -> CommitProperties:
    """Check our leases, and return the properties for a commit to a table that is already open.

    The commit fails if another has come since the table was opened, which can happen if this process stalled.
    """
    storage_of(path).require_leases()
    return CommitProperties(max_commit_retries=0)


def bar_late_commits(path: str, schema: pa.Schema, **creation: Any) -> None:
    """Make an empty commit to a table in a bucket, to take the version that a stalled lease owner's commit needs."""
    if not is_address(path):
        return
    if table := open_table(path):
        partitions = table.metadata().partition_columns
        table.create_write_transaction(
            [], "append", table.schema(), partitions, commit_properties=fenced_commit_properties(path)
        )
    else:
        DeltaTable.create(path, schema, storage_options=delta_options(path), **creation)
