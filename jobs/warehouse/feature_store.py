"""The Delta table of each night's published vectors, and the sync of the other published tables with the state.

Whoever changes any of them must hold the lock `STORE`.
"""

from datetime import UTC, datetime
from importlib.util import find_spec
from pathlib import Path

import pyarrow as pa
import pyarrow.dataset as pads
from deltalake import write_deltalake

from gme_pipeline.jobs.errors import PipelineError
from gme_pipeline.jobs.warehouse.current import Current
from gme_pipeline.jobs.warehouse.delta import LazyDeltaTable, bar_late_commits, fenced_commit_properties
from gme_pipeline.jobs.warehouse.files import Warehouse
from gme_pipeline.jobs.warehouse.history import History
from gme_pipeline.jobs.warehouse.manifests import Manifests
from gme_pipeline.jobs.warehouse.objects import delta_options
from gme_pipeline.jobs.warehouse.states import Record, Snapshot, StateFolder
from gme_pipeline.jobs.warehouse.weights import WeightsTable
from gme_pipeline.jobs.warehouse.withdrawals import Withdrawals
from gme_pipeline.schemas import Settings
from gme_pipeline.schemas.tables import AD_EMBEDDINGS, VECTORS

SCHEMA = AD_EMBEDDINGS.arrow_schema.insert(1, pa.field("ds", pa.string()))


class FeatureStore(LazyDeltaTable):
    def __init__(self, warehouse: Warehouse) -> None:
        super().__init__(warehouse.path(AD_EMBEDDINGS.name), SCHEMA)
        self.warehouse = warehouse

    def read(self, ds: str) -> pa.Table:
        return self.dataset().to_table(filter=pads.field("ds") == ds).cast(SCHEMA)

    def files(self) -> dict[str, list[str]]:
        """Return the names of each night's files, which change whenever its rows do."""
        table = self.table()
        if not table:
            return {}
        names_by_night: dict[str, list[str]] = {}
        for uri in sorted(table.file_uris()):
            folder, name = uri.split("/")[-2:]
            ds = folder[-len("YYYY-MM-DD") :]
            names_by_night.setdefault(ds, []).append(name)
        return names_by_night

    def nights(self) -> list[str]:
        """Return the nights that are published and not withdrawn, oldest first.

        A night without new ads counts, though it has no rows.
        """
        manifests = Manifests(self.warehouse)
        withdrawn = Withdrawals.read(self.warehouse)
        with_rows = self.files()
        without_rows = []
        for ds in set(manifests.nights()) - with_rows.keys() - withdrawn.nights.keys():
            published = manifests.get(ds, "publish")
            if published and not published.rows[AD_EMBEDDINGS.name] and published.model_version not in withdrawn.models:
                without_rows.append(ds)
        return sorted([*with_rows, *without_rows])

    def model_version(self, ds: str) -> str | None:
        """Return the version of the model that made a published night's vectors."""
        if rows := self.dataset().head(1, columns=["model_version"], filter=pads.field("ds") == ds):
            return rows["model_version"][0].as_py()
        published = Manifests(self.warehouse).get(ds, "publish")
        return published.model_version if published else None

    def replace(self, ds: str, vector_files: list[str]) -> None:
        """Replace the night's rows with those of these files of `vectors`, in one commit."""
        batches = (
            batch
            for rows in self.warehouse.batches(VECTORS, vector_files)
            for batch in rows.add_column(1, "ds", pa.repeat(ds, len(rows))).cast(SCHEMA).to_batches()
        )
        rows = pa.RecordBatchReader.from_batches(SCHEMA, batches)
        write_deltalake(
            self.table() or self.path,
            rows,
            mode="overwrite",
            partition_by=["ds"],
            predicate=f"ds = '{ds}'",
            storage_options=delta_options(self.path),
            commit_properties=fenced_commit_properties(self.path),
        )
        self._flush_to_disk(self.warehouse.partition(AD_EMBEDDINGS.name, ds))

    def remove(self, nights: list[str]) -> None:
        if nights and (table := self.table()):
            table.delete(
                f"ds IN ({', '.join(map(repr, nights))})", commit_properties=fenced_commit_properties(self.path)
            )
            self._flush_to_disk()

    def bar_late_commits(self) -> None:
        """Make any stalled `publish` fail to commit. A command such as a rollback needs this if it commits nothing."""
        bar_late_commits(self.path, SCHEMA, partition_by=["ds"])
        Current(self.warehouse).bar_late_commits()
        WeightsTable(self.warehouse).bar_late_commits()

    def _flush_to_disk(self, *folders: str) -> None:
        """Flush these folders and the Delta log to disk, which delta-rs does not do."""
        for folder in filter(self.warehouse.storage.exists, (*folders, f"{self.path}/_delta_log")):
            self.warehouse.storage.sync(folder)

    def state(self, nights: list[str]) -> Record | None:
        """Return the record of the state of the last of the published `nights`.

        Return None if that night has no state, or one of another model than its published vectors.
        """
        record = StateFolder(self.warehouse, nights[-1]).record() if nights else None
        return record if record and self.model_version(nights[-1]) in (None, record.night.model_version) else None

    def sync_tables(self, settings: Settings, nights: list[str], have_changed: bool = True) -> None:
        """Bring `weights`, `current`, `history` and any Feast store to the latest state of the published `nights`.

        A refresh passes `have_changed=False`, since it changes no night's vectors, and Feast need not get them again.
        """
        record = self.state(nights)
        snapshot = record.latest if record else None
        # The weights go first, so that a server that follows `current` finds those of its model.
        WeightsTable(self.warehouse).sync_to(snapshot)
        history = self.sync_with_history(snapshot)
        if settings.feast:
            if not find_spec("feast"):
                raise PipelineError("The `feast` setting needs the feast extra: pip install 'feast[duckdb,redis]'.")
            from gme_pipeline.jobs.warehouse.feast_repo import FeastRepo

            FeastRepo(settings, self, history).sync(nights if have_changed else None)

    def sync_with_history(self, snapshot: Snapshot | None) -> History:
        """Bring `current` to the snapshot, and note in `history` since when it has had those rows."""
        current = Current(self.warehouse)
        has_changed = current.sync_to(snapshot)
        history = History(self.warehouse)
        if not history.ends_with(snapshot):
            # If the table had the rows already, a command was killed between the two writes.
            history.append(snapshot, datetime.now(UTC) if has_changed else current.last_commit_time())
        return history

    def finish_history(self) -> None:
        """Add to `history` the rows that a killed command had committed to `current`. Call it before any change."""
        record = self.state(self.nights())
        if record and not History(self.warehouse).ends_with(record.latest):
            self.sync_with_history(record.latest)


def read_vectors(warehouse: str | Path, ds: str | None = None) -> pa.Table:
    """Return the published vectors of night `ds`, or by default of the latest night."""
    store = FeatureStore(Warehouse(warehouse))
    nights = store.nights()
    if not nights or (ds and ds not in nights):
        which_night = f" {ds}" if ds else ""
        raise LookupError(f"{store.path} has no published night{which_night}")
    return store.read(ds or nights[-1])


def read_current(warehouse: str | Path) -> pa.Table:
    """Return the table `current`, as of one commit."""
    current = Current(Warehouse(warehouse))
    rows = current.dataset().to_table()
    if not len(rows):
        raise LookupError(f"{current.path} has no rows")
    return rows
