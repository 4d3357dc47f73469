"""The Delta table `current`. It has a file for each block of a state, so a commit rewrites only blocks that differ."""

from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from deltalake.transaction import AddAction

from gme_pipeline.jobs.columns import list_column
from gme_pipeline.jobs.warehouse.published import published_rows
from gme_pipeline.jobs.warehouse.state_table import StateTable
from gme_pipeline.jobs.warehouse.states import Snapshot, StateFolder
from gme_pipeline.schemas.tables import CURRENT, with_effects

GROUP_NUMBERS = 2**21  # the covariance entries that one row group may hold


class Current(StateTable):
    declaration = CURRENT

    def sources(self, snapshot: Snapshot) -> list[str]:
        return snapshot.blocks

    def schema_for(self, snapshot: Snapshot) -> pa.Schema:
        return with_effects(CURRENT, snapshot.attributes).arrow_schema

    def write_files(self, snapshot: Snapshot, sources: list[str]) -> Iterable[AddAction]:
        folder = StateFolder(self.warehouse, snapshot.ds)
        prior = folder.arrays(snapshot.outlook)["covariance"]
        schema = self.schema_for(snapshot)

        def write(block: str) -> AddAction:
            [ads] = folder.blocks([block])
            path = self.new_path(block)
            options = {"use_dictionary": ["source", "model_version", "as_of"], "write_statistics": False}
            with self.warehouse.storage.create(path) as stream, pq.ParquetWriter(stream, schema, **options) as writer:
                for batch in ads.to_batches(max(GROUP_NUMBERS // prior.size, 1)):
                    rows = _current_rows(pa.table(batch), prior, snapshot)
                    writer.write_table(rows.select(schema.names).cast(schema))
            return self.added(path, len(ads))

        with ThreadPoolExecutor(min(pa.cpu_count(), 4)) as pool:
            return [*pool.map(write, sources)]


def _current_rows(ads: pa.Table, prior: np.ndarray, snapshot: Snapshot) -> pa.Table:
    """Return the rows of `current` for these ads of a state.

    An ad's covariance is the warm-up's prior, adjusted so that the variance of the ad's logit is the one in the state.
    """
    direction = ads["direction"].combine_chunks().flatten().to_numpy().reshape(len(ads), len(prior))
    variance_change = (ads["variance"].to_numpy() - ads["spread"].to_numpy()).astype(np.float32)
    covariance = prior + direction[:, :, None] * direction[:, None, :] * variance_change[:, None, None]
    rows = published_rows(ads, snapshot.model_version, snapshot.attributes)
    rows = rows.append_column("covariance", list_column(covariance.reshape(len(ads), -1)))
    return rows.append_column("attributes", ads["attributes"])
