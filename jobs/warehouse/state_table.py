"""A Delta table that mirrors a state. Each of its files is made from one file of the state, and named after it.

A snapshot is one version of the state, as a night or a refresh left it. It lists that version's files.
"""

import json
import time
from abc import ABC, abstractmethod
from collections.abc import Iterable
from datetime import UTC, datetime

import pyarrow as pa
from deltalake import DeltaTable, Schema
from deltalake.transaction import AddAction, RemoveAction

from gme_pipeline.jobs.warehouse.delta import LazyDeltaTable, bar_late_commits, fenced_commit_properties
from gme_pipeline.jobs.warehouse.files import Warehouse
from gme_pipeline.jobs.warehouse.objects import delta_options
from gme_pipeline.jobs.warehouse.states import Snapshot, new_name
from gme_pipeline.schemas.declaration import Table

# A refresh replaces files every few minutes, so Delta's own week and month would fill a disk.
RETENTION = {"delta.deletedFileRetentionDuration": "interval 1 hours", "delta.logRetentionDuration": "interval 1 days"}
FILE_ID_LENGTH = len(new_name())  # a state's file and the table's file that mirrors it start with the same random ID


class StateTable(LazyDeltaTable, ABC):
    declaration: Table

    def __init__(self, warehouse: Warehouse) -> None:
        super().__init__(warehouse.path(self.declaration.name), self.declaration.arrow_schema)
        self.warehouse = warehouse

    @abstractmethod
    def sources(self, snapshot: Snapshot) -> list[str]:
        """Return the state's files that the table mirrors."""

    @abstractmethod
    def write_files(self, snapshot: Snapshot, sources: list[str]) -> Iterable[AddAction]:
        """Write the table's file for each of these files of the state."""

    def schema_for(self, snapshot: Snapshot) -> pa.Schema:
        return self.schema

    def file_names(self) -> list[str]:
        return _file_names(self.table())

    def sync_to(self, snapshot: Snapshot | None, anew: bool = False) -> bool:
        """Bring the table to the snapshot, or to no rows, and return whether it changed.

        That takes one commit, which rewrites only the files that differ, or all of them with `anew`.
        """
        table = self.table()
        schema = self.schema_for(snapshot) if snapshot else self.schema
        has_other_columns = bool(snapshot and table and pa.schema(table.schema().to_arrow()).names != schema.names)
        existing = {name[:FILE_ID_LENGTH]: name for name in _file_names(table)}
        wanted = {name[:FILE_ID_LENGTH]: name for name in (self.sources(snapshot) if snapshot else ())}
        kept = set() if anew or has_other_columns else existing.keys() & wanted.keys()
        actions: list[AddAction | RemoveAction] = [
            RemoveAction(path=existing[file_id], data_change=True, deletion_timestamp=_now_milliseconds())
            for file_id in existing.keys() - kept
            if not has_other_columns  # since overwriting removes every file
        ]
        missing = [name for file_id, name in wanted.items() if file_id not in kept]
        if snapshot and missing:
            actions += self.write_files(snapshot, missing)
        if actions:
            table = table or DeltaTable.create(
                self.path, schema, configuration=RETENTION, storage_options=delta_options(self.path)
            )
            mode = "overwrite" if has_other_columns else "append"
            columns = Schema.from_arrow(schema) if has_other_columns else table.schema()
            table.create_write_transaction(
                actions, mode, columns, commit_properties=fenced_commit_properties(self.path)
            )
            self.warehouse.storage.sync(f"{self.path}/_delta_log")
        return bool(actions)

    def last_commit_time(self) -> datetime:
        table = self.table()
        if not table:
            return datetime.now(UTC)
        [commit] = table.history(1)
        return datetime.fromtimestamp(commit["timestamp"] / 1000, UTC)

    def vacuum(self) -> None:
        """Delete the data files and the log entries that have outlived `RETENTION`."""
        if table := self.table():
            table.vacuum(dry_run=False, full=True)
            table.create_checkpoint()
            table.cleanup_metadata()

    def bar_late_commits(self) -> None:
        """Make an empty commit, so that a stalled process that has lost the lock cannot make its own."""
        bar_late_commits(self.path, self.schema, configuration=RETENTION)

    def new_path(self, source: str) -> str:
        """Return a new path for the table's file that mirrors the state's file `source`."""
        return f"{self.path}/{source[:FILE_ID_LENGTH]}-{new_name('.parquet')}"

    def added(self, path: str, rows: int) -> AddAction:
        """Flush a newly written file to disk, and return the Delta action that adds it to the table."""
        storage = self.warehouse.storage
        storage.sync(path)
        return AddAction(
            path=path.rpartition("/")[2],
            size=storage.size(path),
            partition_values={},
            modification_time=_now_milliseconds(),
            data_change=True,
            stats=json.dumps({"numRecords": rows}),
        )


def _file_names(table: DeltaTable | None) -> list[str]:
    return [uri.rpartition("/")[2] for uri in table.file_uris()] if table else []


def _now_milliseconds() -> int:
    return time.time_ns() // 10**6
