"""The Delta table `current`. It has a file for each block of a state, so a commit rewrites only blocks that differ."""

import json
import time
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow as pa
import pyarrow.dataset as pads
import pyarrow.parquet as pq
from deltalake import DeltaTable
from deltalake.transaction import AddAction, RemoveAction

from gme_pipeline.jobs.columns import list_column
from gme_pipeline.jobs.warehouse.current_history import history_rows
from gme_pipeline.jobs.warehouse.delta import in_turn, open_table
from gme_pipeline.jobs.warehouse.files import Warehouse
from gme_pipeline.jobs.warehouse.objects import delta_options
from gme_pipeline.jobs.warehouse.states import Snapshot, StateFolder, new_name
from gme_pipeline.schemas.tables import CURRENT

SCHEMA = CURRENT.arrow_schema
# A refresh replaces files every few minutes, so Delta's own week and month would fill a disk.
RETENTION = {"delta.deletedFileRetentionDuration": "interval 1 hours", "delta.logRetentionDuration": "interval 1 days"}
GROUP_NUMBERS = 2**21  # of covariances, in a row group


class Current:
    def __init__(self, warehouse: Warehouse) -> None:
        self.warehouse, self.path = warehouse, warehouse.path(CURRENT.name)

    def table(self) -> DeltaTable | None:
        return open_table(self.path)

    def dataset(self) -> pads.Dataset:
        table = self.table()
        return table.to_pyarrow_dataset() if table else pads.dataset(SCHEMA.empty_table())

    def follow(self, snapshot: Snapshot | None) -> None:
        """One commit brings the table from whatever it holds to the snapshot, or to no rows."""
        table = self.table()
        held = {name[:32]: name for uri in (table.file_uris() if table else ()) if (name := uri.rpartition("/")[2])}
        wanted = {name[:32]: name for name in (snapshot.blocks if snapshot else ())}
        actions: list[AddAction | RemoveAction] = [
            RemoveAction(path=held[block], data_change=True, deletion_timestamp=_now())
            for block in held.keys() - wanted
        ]
        if snapshot and (lacking := [name for block, name in wanted.items() if block not in held]):
            actions += self._written(snapshot, lacking)
        if actions:
            table = table or DeltaTable.create(
                self.path, SCHEMA, configuration=RETENTION, storage_options=delta_options(self.path)
            )
            table.create_write_transaction(actions, "append", table.schema(), commit_properties=in_turn(self.path))
            self.warehouse.storage.sync(f"{self.path}/_delta_log")

    def vacuum(self) -> None:
        if table := self.table():
            table.vacuum(dry_run=False, full=True)
            table.create_checkpoint()
            table.cleanup_metadata()

    def _written(self, snapshot: Snapshot, blocks: list[str]) -> Iterable[AddAction]:
        folder, storage = StateFolder(self.warehouse, snapshot.ds), self.warehouse.storage
        prior = folder.arrays(snapshot.outlook)["covariance"]

        def write(block: str) -> AddAction:
            [ads], path = folder.blocks([block]), f"{self.path}/{block[:32]}-{new_name('.parquet')}"
            options = {"use_dictionary": ["source", "model_version", "as_of"], "write_statistics": False}
            with storage.create(path) as stream, pq.ParquetWriter(stream, SCHEMA, **options) as writer:
                for batch in ads.to_batches(max(GROUP_NUMBERS // prior.size, 1)):
                    writer.write_table(_rows(pa.table(batch), prior, snapshot.model_version))
            storage.sync(path)
            size, stats = storage.fs.get_file_info(storage.inner(path)).size, json.dumps({"numRecords": len(ads)})
            return AddAction(path.rpartition("/")[2], size, {}, _now(), True, stats)

        with ThreadPoolExecutor(min(pa.cpu_count(), 4)) as pool:
            return [*pool.map(write, blocks)]


def _rows(ads: pa.Table, prior: np.ndarray, model_version: str) -> pa.Table:
    """The covariance is the warm-up's prior, with the variance of the ad's logit set to that of its level."""
    direction = ads["direction"].combine_chunks().flatten().to_numpy().reshape(len(ads), len(prior))
    change = (ads["variance"].to_numpy() - ads["spread"].to_numpy()).astype(np.float32)
    covariance = prior + direction[:, :, None] * direction[:, None, :] * change[:, None, None]
    rows = history_rows(ads, model_version).append_column("covariance", list_column(covariance.reshape(len(ads), -1)))
    return rows.append_column("attributes", ads["attributes"]).select(SCHEMA.names).cast(SCHEMA)


def _now() -> int:
    return time.time_ns() // 10**6
