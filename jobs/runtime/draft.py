"""A step's output until it is committed: write, audit, publish."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import pyarrow as pa

from gme_pipeline.jobs.gates.keeper import Gatekeeper
from gme_pipeline.jobs.runtime.step_list import Flags
from gme_pipeline.jobs.warehouse.manifests import Findings, Manifest
from gme_pipeline.jobs.warehouse.staging import Staging
from gme_pipeline.schemas.declaration import Table

if TYPE_CHECKING:
    from pyspark.sql import DataFrame


@dataclass
class Draft:
    """The output that a step has staged so far, with the gate that audits it and the step's findings."""

    ds: str
    flags: Flags
    staging: Staging
    gate: Gatekeeper
    findings: Findings
    previous: Manifest | None  # the manifest of the step's last run for this night
    digests: dict[str, str] = field(default_factory=dict)  # of the tables that later steps read

    def write_frame(self, table: Table, frame: "DataFrame", rebalance: bool = True) -> list[str]:
        """Stage the frame as the night's partition of the table, audit it, and return its files.

        With `rebalance`, Spark evens out the files' sizes. Without it, each of the frame's tasks writes one file.
        """
        from gme_pipeline.jobs.frames import cast_to_table, hadoop_path

        warehouse = self.staging.warehouse
        scratch = self.staging.scratch(table.name)
        rows = cast_to_table(frame, table)
        partitioned = rows.hint("rebalance") if rebalance else rows
        partitioned.write.parquet(hadoop_path(scratch))
        return self._place_and_audit(table, warehouse.parquet_files(scratch), warehouse.storage.install)

    def copy_files(self, table: Table, files: list[str]) -> list[str]:
        """Stage copies of these files as the night's partition, and audit them."""
        return self._place_and_audit(table, files, self.staging.warehouse.storage.copy)

    def write_batches(self, table: Table, batches: Iterable[pa.Table]) -> list[str]:
        """Stage the batches as the night's partition, in one file, and audit it."""
        folder = self._stage_partition(table)
        self.staging.warehouse.write(table, f"{folder}/part-00000.parquet", batches)
        return self._audit(table, folder)

    def _place_and_audit(self, table: Table, files: list[str], place: Callable[[str, str], None]) -> list[str]:
        folder = self._stage_partition(table)
        process_suffix = self.staging.warehouse.storage.process_suffix
        for number, file in enumerate(files):
            # In a bucket, a commit overwrites the partition's first file and deletes the earlier others. Those have
            # a name unique to their process, so that a stalled process cannot delete what a later one has written.
            suffix = process_suffix if number else ""
            place(file, f"{folder}/part-{number:05}{suffix}.parquet")
        return self._audit(table, folder)

    def _stage_partition(self, table: Table) -> str:
        return self.staging.stage(self.staging.warehouse.partition(table.name, self.ds))

    def _audit(self, table: Table, folder: str) -> list[str]:
        files = self.staging.warehouse.parquet_files(folder)
        digest = self.gate.audit(table, files)
        # A changed digest makes the later steps stale, so two kinds of table are left out. No step reads the
        # quarantine. The samples follow from the step's input, but a rerun may not write them again.
        if not table.name.startswith(("quarantine", "samples/")):
            self.digests[table.name] = digest
        return files
