"""The Delta table `current`.

A state stores its ads in files of consecutive rows, called blocks. The table has a file for each block, so a commit
rewrites only the blocks that differ.
"""

from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from deltalake.transaction import AddAction

from gme_pipeline.jobs.columns import list_column, list_matrix
from gme_pipeline.jobs.warehouse.published import published_rows
from gme_pipeline.jobs.warehouse.state_table import StateTable
from gme_pipeline.jobs.warehouse.states import Snapshot, StateFolder
from gme_pipeline.schemas.tables import CURRENT, with_effects

COVARIANCE_ENTRIES_PER_ROW_GROUP = 2**21


class Current(StateTable):
    declaration = CURRENT

    def sources(self, snapshot: Snapshot) -> list[str]:
        return snapshot.blocks

    def schema_for(self, snapshot: Snapshot) -> pa.Schema:
        return with_effects(CURRENT, snapshot.attributes).arrow_schema

    def write_files(self, snapshot: Snapshot, sources: list[str]) -> Iterable[AddAction]:
        folder = StateFolder(self.warehouse, snapshot.ds)
        prior_covariance = folder.arrays(snapshot.outlook)["covariance"]  # `outlook` is the file of shared parameters
        schema = self.schema_for(snapshot)

        def write(block: str) -> AddAction:
            [ads] = folder.blocks([block])
            path = self.new_path(block)
            options = {"use_dictionary": ["source", "model_version", "as_of"], "write_statistics": False}
            with self.warehouse.storage.create(path) as stream, pq.ParquetWriter(stream, schema, **options) as writer:
                ads_per_row_group = max(COVARIANCE_ENTRIES_PER_ROW_GROUP // prior_covariance.size, 1)
                for batch in ads.to_batches(ads_per_row_group):
                    rows = _current_rows(pa.table(batch), prior_covariance, snapshot)
                    writer.write_table(rows.select(schema.names).cast(schema))
            return self.added(path, len(ads))

        with ThreadPoolExecutor(min(pa.cpu_count(), 4)) as pool:
            return [*pool.map(write, sources)]


def _current_rows(ads: pa.Table, prior_covariance: np.ndarray, snapshot: Snapshot) -> pa.Table:
    """Return the rows of `current` for these ads of a state.

    An ad's covariance is the warm-up's prior, adjusted so that the variance of the ad's logit is the one in the state.
    That is a rank-one update along `direction`, the move of the ad's vector that raises its logit by about 1. It takes
    the logit's variance from `spread`, which it has under the prior, to the state's `variance`.
    """
    direction = list_matrix(ads["direction"], len(prior_covariance))
    variance_change = (ads["variance"].to_numpy() - ads["spread"].to_numpy()).astype(np.float32)
    covariance = prior_covariance + direction[:, :, None] * direction[:, None, :] * variance_change[:, None, None]
    rows = published_rows(ads, snapshot.model_version, snapshot.attributes)
    rows = rows.append_column("covariance", list_column(covariance.reshape(len(ads), -1)))
    return rows.append_column("attributes", ads["attributes"])
