"""The table `history`: every row that `current` has had, from the time at which it became visible.

Each commit of `current` appends one file, and no stored value ever changes. The writer holds the lock `STORE`.
A snapshot is one version of the state, as a night or a refresh left it, and `current` always mirrors one.
"""

from collections.abc import Iterable, Iterator
from datetime import UTC, datetime, timedelta
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from gme_pipeline.jobs.warehouse.files import Warehouse
from gme_pipeline.jobs.warehouse.published import published_rows
from gme_pipeline.jobs.warehouse.states import Snapshot, StateFolder
from gme_pipeline.schemas.declaration import Column, Table
from gme_pipeline.schemas.tables import HISTORY, REAL, RETIRED, with_effects

# A warehouse is being backfilled until it commits a state that is younger than this. Until then a row counts as visible
# from its state's own time, as if it had been published on time. From then on it counts from its commit.
PAST_AFTER = timedelta(days=2)
NO_SNAPSHOT = "none"  # the snapshot ID of a commit that left `current` empty
END_OF_TIME = datetime.max.replace(tzinfo=UTC)
TIME_FORMAT = "%Y%m%dT%H%M%S%f"


class Commit(NamedTuple):
    """One file of the table. Its name holds all these fields, so a listing is enough to continue the table."""

    visible_at: datetime
    snapshot: str  # the ID of the snapshot whose rows it has
    has_all_ads: bool  # or else only those that changed
    is_live: bool  # whether `visible_at` is wall-clock time, rather than the time of a backfilled state
    folder: str

    @classmethod
    def of_path(cls, path: str) -> "Commit":
        folder, _, file_name = path.removesuffix(".parquet").rpartition("/")
        time, snapshot, extent, clock = file_name.split("-")
        visible_at = datetime.strptime(time, TIME_FORMAT).replace(tzinfo=UTC)
        return cls(visible_at, snapshot, extent == "all", clock == "live", folder)

    @property
    def path(self) -> str:
        extent = "all" if self.has_all_ads else "changes"
        clock = "live" if self.is_live else "past"
        return f"{self.folder}/{self.visible_at.astimezone(UTC):{TIME_FORMAT}}-{self.snapshot}-{extent}-{clock}.parquet"


class History:
    def __init__(self, warehouse: Warehouse) -> None:
        self.warehouse = warehouse
        self.commits = sorted(map(Commit.of_path, warehouse.parquet_files(warehouse.path(HISTORY.name))))

    def ends_with(self, snapshot: Snapshot | None) -> bool:
        """Return whether the newest commit is of this snapshot."""
        last = self.commits[-1].snapshot if self.commits else NO_SNAPSHOT
        return last == (snapshot.id if snapshot else NO_SNAPSHOT)

    def declaration(self) -> Table:
        """Return the columns that every file has: the declared ones, and `effect_NAME` for each attribute so far."""
        effects = (name for name in self._stored_columns() if name not in HISTORY.arrow_schema.names)
        return HISTORY.with_columns(*(Column(name, REAL, "An attribute's effect.", required=False) for name in effects))

    def files_between(self, start: datetime, end: datetime) -> list[str]:
        """Return the files that hold every row that `current` had at some time of this span."""
        commits = [commit for commit in self.commits if commit.visible_at < end]
        full_commits = (
            index for index, commit in enumerate(commits) if commit.has_all_ads and commit.visible_at <= start
        )
        first_needed = max(full_commits, default=0)
        return [commit.path for commit in commits[first_needed:]]

    def append(self, snapshot: Snapshot | None, committed_at: datetime) -> None:
        """Add the snapshot's rows, which `current` has had since `committed_at`. Without one, all ads have left."""
        commit = self._next_commit(snapshot, committed_at)
        table = self._widen_for(snapshot.attributes if snapshot else [])
        if snapshot and not commit.has_all_ads:
            folder = StateFolder(self.warehouse, snapshot.ds)
            batches = self.warehouse.batches(table, [folder.path(snapshot.changes)] if snapshot.changes else [])
        else:
            batches = self._all_rows(snapshot)
        self._write(table, commit.path, (_with_as_of(rows, commit.visible_at) for rows in batches))
        self.commits.append(commit)

    def _next_commit(self, snapshot: Snapshot | None, committed_at: datetime) -> Commit:
        """Return the commit that will hold the snapshot. It is visible strictly later than the one before it.

        It has only the changed ads if the snapshot directly follows the last commit's, and no ad has left.
        """
        last = self.commits[-1] if self.commits else None
        earliest = last.visible_at + timedelta(microseconds=1) if last else datetime.fromtimestamp(0, UTC)
        as_of = snapshot.as_of if snapshot else earliest
        is_live = bool(last and last.is_live) or committed_at - as_of < PAST_AFTER
        visible_at = max(earliest, as_of, committed_at if is_live else as_of)
        if not snapshot:
            return Commit(visible_at, NO_SNAPSHOT, has_all_ads=True, is_live=is_live, folder=self.commits[-1].folder)
        has_all_ads = not last or last.snapshot != snapshot.parent or snapshot.drops_ads
        folder = self.warehouse.partition(HISTORY.name, snapshot.ds)
        return Commit(visible_at, snapshot.id, has_all_ads, is_live, folder)

    def _stored_columns(self) -> list[str]:
        return self.warehouse.parquet(self.commits[-1].path).schema_arrow.names if self.commits else []

    def _all_rows(self, snapshot: Snapshot | None) -> Iterator[pa.Table]:
        """Yield every ad's row, and then a row for each ad that has left."""
        ids = []
        if snapshot:
            for ads in StateFolder(self.warehouse, snapshot.ds).blocks(snapshot.blocks):
                ids += ads["ad_id"].chunks
                yield published_rows(ads, snapshot.model_version, snapshot.attributes)
        files_since_last_full_commit = self.files_between(END_OF_TIME, END_OF_TIME)
        earlier = self.warehouse.dataset(HISTORY, files_since_last_full_commit)
        served = earlier.to_table(["ad_id"], filter=pc.field("source") != RETIRED)["ad_id"].unique()
        gone = served.filter(pc.invert(pc.is_in(served, pa.chunked_array(ids, pa.string()))))
        yield pa.table({"ad_id": gone, "source": pa.repeat(RETIRED, len(gone))})

    def _widen_for(self, attributes: list[str]) -> Table:
        """Return the table's declaration with a column for each of these attributes' effects.

        The older files get any new column, as nulls, since pandas and Feast take the columns from one file.
        """
        table = self.declaration()
        added = with_effects(HISTORY, attributes).without(*table.arrow_schema.names)
        table = table.with_columns(*added.columns)
        # The newest file goes last, so that it tells whether all are done.
        if self._stored_columns() != table.arrow_schema.names:
            for commit in self.commits:
                self._write(table, commit.path, self.warehouse.batches(table, [commit.path]))
        return table

    def _write(self, table: Table, path: str, batches: Iterable[pa.Table]) -> None:
        """Write a file atomically, with nulls in any column that a batch lacks."""
        empty = table.arrow_schema.empty_table()
        filled = (pa.concat_tables([empty, rows], promote_options="permissive") for rows in batches)
        self.warehouse.replace_file(table, path, filled)


def _with_as_of(rows: pa.Table, time: datetime) -> pa.Table:
    undated = rows.select([name for name in rows.column_names if name != "as_of"])
    return undated.append_column("as_of", pa.repeat(time.astimezone(UTC), len(rows)))
