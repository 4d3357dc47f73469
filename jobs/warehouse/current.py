"""The Delta table `current`. It has a file for each block of a state, so a commit rewrites only blocks that differ."""

from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from deltalake.transaction import AddAction

from gme_pipeline.jobs.columns import list_column
from gme_pipeline.jobs.warehouse.current_history import history_rows
from gme_pipeline.jobs.warehouse.state_table import StateTable
from gme_pipeline.jobs.warehouse.states import Snapshot, StateFolder
from gme_pipeline.schemas.tables import CURRENT

SCHEMA = CURRENT.arrow_schema
GROUP_NUMBERS = 2**21  # of covariances, in a row group


class Current(StateTable):
    declaration = CURRENT

    def sources(self, snapshot: Snapshot) -> list[str]:
        return snapshot.blocks

    def write_files(self, snapshot: Snapshot, sources: list[str]) -> Iterable[AddAction]:
        folder = StateFolder(self.warehouse, snapshot.ds)
        prior = folder.arrays(snapshot.outlook)["covariance"]

        def write(block: str) -> AddAction:
            [ads] = folder.blocks([block])
            path = self.new_path(block)
            options = {"use_dictionary": ["source", "model_version", "as_of"], "write_statistics": False}
            with self.warehouse.storage.create(path) as stream, pq.ParquetWriter(stream, SCHEMA, **options) as writer:
                for batch in ads.to_batches(max(GROUP_NUMBERS // prior.size, 1)):
                    writer.write_table(_rows(pa.table(batch), prior, snapshot.model_version))
            return self.added(path, len(ads))

        with ThreadPoolExecutor(min(pa.cpu_count(), 4)) as pool:
            return [*pool.map(write, sources)]


def _rows(ads: pa.Table, prior: np.ndarray, model_version: str) -> pa.Table:
    """The covariance is the warm-up's prior, with the variance of the ad's logit set to that of its level."""
    direction = ads["direction"].combine_chunks().flatten().to_numpy().reshape(len(ads), len(prior))
    change = (ads["variance"].to_numpy() - ads["spread"].to_numpy()).astype(np.float32)
    covariance = prior + direction[:, :, None] * direction[:, None, :] * change[:, None, None]
    rows = history_rows(ads, model_version).append_column("covariance", list_column(covariance.reshape(len(ads), -1)))
    return rows.append_column("attributes", ads["attributes"]).select(SCHEMA.names).cast(SCHEMA)
