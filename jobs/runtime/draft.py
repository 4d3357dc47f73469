"""A step's output until it is committed: write, audit, publish."""

from collections.abc import Iterable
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
    ds: str
    flags: Flags
    staging: Staging
    gate: Gatekeeper
    findings: Findings
    previous: Manifest | None  # of the step's last run for this night
    digests: dict[str, str] = field(default_factory=dict)  # of the tables that later steps read

    def write_frame(self, table: Table, frame: "DataFrame", files: int | None = None) -> list[str]:
        """Stages and audits the night's partition, in well-sized files unless their number is given."""
        from gme_pipeline.jobs.frames import conformed, hadoop_path

        warehouse, folder, scratch = self.staging.warehouse, self._partition(table), self.staging.scratch(table.name)
        rows = conformed(frame, table)
        (rows.repartition(files, "draw") if files else rows.hint("rebalance")).write.parquet(hadoop_path(scratch))
        for part, file in enumerate(warehouse.parquet_files(scratch)):
            # The first is always overwritten. The others may be deleted, so no later holder's may have their names.
            warehouse.storage.install(file, f"{folder}/part-{part:05}{warehouse.storage.holder * bool(part)}.parquet")
        return self._audited(table, folder)

    def write_batches(self, table: Table, batches: Iterable[pa.Table]) -> list[str]:
        folder = self._partition(table)
        self.staging.warehouse.write(table, f"{folder}/part-00000.parquet", batches)
        return self._audited(table, folder)

    def _partition(self, table: Table) -> str:
        return self.staging.stage(self.staging.warehouse.partition(table.name, self.ds))

    def _audited(self, table: Table, folder: str) -> list[str]:
        files = self.staging.warehouse.parquet_files(folder)
        digest = self.gate.audit(table, files)
        # No step reads the quarantine. Samples follow from the input, but are not always written.
        if not table.name.startswith(("quarantine", "samples/")):
            self.digests[table.name] = digest
        return files
