"""A step's output until it is committed: write, audit, publish."""

import time
from collections.abc import Iterable
from typing import TYPE_CHECKING

import pyarrow as pa

from jobs.console import say
from jobs.errors import GateFailed
from jobs.fingerprint import fingerprint
from jobs.gates.limit import Limit
from jobs.gates.usual import LOOK_BACK, share_limits
from jobs.night import Night
from jobs.warehouse.manifests import GateResult, Manifest
from jobs.warehouse.staging import Staging
from schemas.declaration import Table

if TYPE_CHECKING:
    from pyspark.sql import DataFrame


class Draft:
    def __init__(self, night: Night, staging: Staging, manifest: Manifest) -> None:
        self.night, self.staging, self.manifest = night, staging, manifest
        self.warehouse = night.warehouse
        self.previous = night.manifests.get(night.ds, manifest.step)
        self._digests: dict[str, str] = {}

    def write_frame(self, table: Table, frame: "DataFrame", files: int | None = None) -> list[str]:
        """Stages and audits the night's partition, in well-sized files unless their number is given."""
        from jobs.spark import conformed

        folder, scratch = self._partition(table), self.scratch(table)
        rows = conformed(frame, table)
        (rows.repartition(files, "draw") if files else rows.hint("rebalance")).write.parquet(scratch)
        for part, file in enumerate(self.warehouse.parquet_files(scratch)):
            self.warehouse.move(file, f"{folder}/part-{part:05}.parquet")
        return self._audited(table, folder)

    def write_batches(self, table: Table, batches: Iterable[pa.Table]) -> list[str]:
        folder = self._partition(table)
        self.warehouse.write(table, f"{folder}/part-00000.parquet", batches)
        return self._audited(table, folder)

    def scratch(self, table: Table) -> str:
        """An empty place that is not committed."""
        folder = f"{self.staging.folder}/scratch/{table.name}"
        self.warehouse.delete(folder)
        return folder

    def audit(self, table: Table, files: list[str]) -> str:
        """Holds the files to the table's declaration, and returns a digest of their rows."""
        started = time.monotonic()
        from jobs.gates.audit import audit_limits, audit_rows, profile_of

        profile = profile_of(table, files, f"{self.staging.folder}/spill")
        self.manifest.rows[table.name] = profile.rows
        results = audit_limits(table, profile.limits) + audit_rows(self.warehouse, table, files)
        self._judge(results, started)
        return profile.digest

    def require(self, table: Table, *limits: Limit) -> None:
        started = time.monotonic()
        from jobs.gates.audit import audit_limits

        results = audit_limits(table, list(limits))
        # What an operator accepted once stays accepted when the night is rerun.
        accepted = [gate for gate in self.previous.gates if gate.outcome == "accepted"] if self.previous else []
        hint = ""
        for limit, result in zip(limits, results, strict=True):
            if result.outcome == "failed" and limit.usual is not None:
                if self.night.accept_unusual or result.model_copy(update={"outcome": "accepted"}) in accepted:
                    result.outcome = "accepted"
                    self.warn(f"An operator accepted the unusual {limit.name}: {result.seen}.")
                else:
                    hint = " If the data is right, rerun with --accept-unusual."
        self._judge(results, started, hint)

    def require_usual_share(self, table: Table, name: str, cases: int, total: int, jump: float) -> None:
        earlier = self.night.manifests.before(self.night.ds, self.manifest.step, LOOK_BACK)
        self.require(table, *share_limits(self.manifest, earlier, name, cases, total, jump))

    def warn(self, message: str) -> None:
        self.manifest.warnings.append(message)
        say(f"  WARNING: {message}")

    def commit(self) -> None:
        manifest = self.manifest
        self._digests.pop("quarantine", None)  # no later step reads it
        manifest.token = fingerprint(
            manifest.after, manifest.settings_key, manifest.history, manifest.model_version, self._digests
        )
        target = self.night.manifests.path(manifest.ds, manifest.step)
        self.warehouse.write_text(self.staging.stage(target), manifest.model_dump_json(indent=2))
        self.staging.commit(mark=target)

    def _partition(self, table: Table) -> str:
        folder = self.staging.stage(self.warehouse.partition(table.name, self.night.ds))
        self.warehouse.delete(folder)
        return folder

    def _audited(self, table: Table, folder: str) -> list[str]:
        files = self.warehouse.parquet_files(folder)
        digest = self.audit(table, files)
        if not table.name.startswith("samples/"):  # they follow from the input, but are not always written
            self._digests[table.name] = digest
        return files

    def _judge(self, results: list[GateResult], started: float, hint: str = "") -> None:
        self.manifest.gates += results
        self.manifest.gate_seconds += time.monotonic() - started
        if failed := [result for result in results if result.outcome == "failed"]:
            findings = "; ".join(f"{result.expectation} saw {result.seen}" for result in failed)
            raise GateFailed(f"The gate of {failed[0].table} failed: {findings}. Nothing was changed.{hint}")
