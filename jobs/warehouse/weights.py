"""The Delta table `weights`: the online model's weights that are not folded into an ad's vector.

It mirrors one file of a snapshot, which is one version of the state, as a night or a refresh left it.
"""

from collections.abc import Iterable

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from deltalake.transaction import AddAction

from gme_pipeline.jobs.warehouse.state_table import StateTable
from gme_pipeline.jobs.warehouse.states import Snapshot, StateFolder
from gme_pipeline.schemas.tables import WEIGHTS


class WeightsTable(StateTable):
    declaration = WEIGHTS

    def sources(self, snapshot: Snapshot) -> list[str]:
        return [snapshot.weights]

    def write_files(self, snapshot: Snapshot, sources: list[str]) -> Iterable[AddAction]:
        rows = published_weights(StateFolder(self.warehouse, snapshot.ds), snapshot)
        path = self.new_path(snapshot.weights)
        with self.warehouse.storage.create(path) as stream:
            pq.write_table(rows, stream, write_statistics=False)
        return [self.added(path, len(rows))]

    def rewrite(self, snapshot: Snapshot | None) -> None:
        """Write the table anew and delete its earlier files at once, since they may name an erased user."""
        self.sync_to(snapshot, anew=True)
        kept = {*self.file_names()}
        for name in self.warehouse.storage.names(self.path):
            if name.endswith(".parquet") and name not in kept:
                self.warehouse.storage.delete(f"{self.path}/{name}")


def published_weights(folder: StateFolder, snapshot: Snapshot) -> pa.Table:
    """Return the snapshot's weights as rows of the table `weights`."""
    schema = WEIGHTS.arrow_schema
    stored_names = WEIGHTS.without("model_version", "as_of").arrow_schema.names
    rows = folder.rows(snapshot.weights, stored_names).filter(pc.field("weight").is_valid())
    rows = rows.append_column("model_version", pa.repeat(snapshot.model_version, len(rows)))
    rows = rows.append_column("as_of", pa.repeat(snapshot.as_of, len(rows)))
    return rows.select(schema.names).cast(schema)
