"""The sync of Feast's offline and online stores with the published tables.

Feast answers with an ad's latest row, however old. So an ad that a night leaves out gets a row with the source
`retired` and no vector, offline and online; otherwise its last vector would pass as current for good.

One view has the nights' vectors. The other has the rows of `current`, which refreshes update, and is filled from
`history`. There a row's `as_of` is its commit's `visible_at`: the time from which it was served.
"""

import json
import sqlite3
from datetime import UTC, datetime
from itertools import pairwise

import pyarrow as pa
import pyarrow.compute as pc
from feast import FeatureStore as Feast
from google.protobuf.message import DecodeError

from gme_pipeline.jobs.console import say
from gme_pipeline.jobs.fingerprint import fingerprint
from gme_pipeline.jobs.warehouse import duck
from gme_pipeline.jobs.warehouse.feast_mount import CURRENT_VIEW, NIGHTLY_VIEW
from gme_pipeline.jobs.warehouse.feast_registry import FOLDER, ONLINE, REGISTRY, open_feast
from gme_pipeline.jobs.warehouse.feature_store import FeatureStore
from gme_pipeline.jobs.warehouse.history import History
from gme_pipeline.schemas import Settings
from gme_pipeline.schemas.declaration import Table
from gme_pipeline.schemas.tables import RETIRED, VECTORS

AD_IDS_ONLY = VECTORS.only("ad_id")
ONLINE_BATCH_ROWS = 50_000
ONLINE_ADS_FILE = "online_ads.parquet"  # the ads that the view `ad_embeddings` may hold online
SYNC_MARKER_FILE = "online_current.txt"  # which store was last written, and up to which time of `history`
LAST_ROWS = "FROM history QUALIFY row_number() OVER (PARTITION BY ad_id ORDER BY as_of DESC) = 1"


class FeastRepo:
    def __init__(self, settings: Settings, store: FeatureStore, history: History) -> None:
        self.settings = settings
        self.store = store
        self.history = history
        self.warehouse = store.warehouse
        self.folder = self.warehouse.path(FOLDER)

    def sync(self, nights: list[str] | None) -> None:
        """Bring both stores to what the tables hold, from whatever state.

        `nights` are the published nights, or None if neither they nor their vectors have changed since the last sync.
        """
        for _ in (REGISTRY, ONLINE):  # one retry for each file that may be damaged
            try:
                return self._sync_once(nights)
            except (DecodeError, sqlite3.DatabaseError) as error:
                is_user_repo = self.settings.feast and self.settings.feast.repo
                if is_user_repo or isinstance(error, sqlite3.OperationalError):  # locked or full, not damaged
                    raise
                damaged = f"{self.folder}/{REGISTRY if isinstance(error, DecodeError) else ONLINE}"
                say(f"  WARNING: {damaged} was damaged, and is rebuilt.")
                self.warehouse.storage.delete(damaged)
                self.warehouse.storage.delete(f"{self.folder}/{SYNC_MARKER_FILE}")
        return self._sync_once(nights)

    def _sync_once(self, nights: list[str] | None) -> None:
        assert self.settings.feast
        storage = self.warehouse.storage
        marker = f"{self.folder}/{SYNC_MARKER_FILE}"
        with open_feast(self.settings.feast, self.warehouse, self.history.declaration()) as feast:
            destination = _destination_of(feast)
            written_to, _, synced_until = (storage.read_text(marker) or "").partition(" ")
            if written_to != destination:  # a store that has not been written yet needs everything
                synced_until = ""
                nights = self.store.nights() if nights is None else nights
            if nights is not None:
                self._export_offline(nights)
                self._write_night_online(feast, nights[-1] if nights else None)
            newest = self._write_current_online(feast, synced_until)
        storage.write_text(marker, f"{destination} {newest}")

    def _export_offline(self, nights: list[str]) -> None:
        """Write a parquet file for each night, since Feast cannot read Delta without downloading an extension."""
        storage = self.warehouse.storage
        files = self.store.files()
        digests_path = f"{self.folder}/exported.json"
        exported = storage.read_json(digests_path, dict[str, str]) or {}  # if damaged, every night is exported
        # A night's file depends on the night before too, whose ads it may retire.
        wanted = {ds: fingerprint(files.get(ds), files.get(previous)) for previous, ds in pairwise(["", *nights])}
        still_valid = dict(exported.items() & wanted.items())
        storage.write_text(digests_path, json.dumps(still_valid))  # so that a crash leaves no outdated digest
        # An empty file gives Feast the columns even if no night is published.
        self._replace_file(VECTORS, "offline/schema.parquet", VECTORS.arrow_schema.empty_table())
        for previous, ds in pairwise(["", *nights]):
            if exported.get(ds) != wanted[ds] or not storage.exists(f"{self.folder}/offline/{ds}.parquet"):
                rows = self._night_rows(ds, self.store.read(previous)["ad_id"])
                self._replace_file(VECTORS, f"offline/{ds}.parquet", rows)
        wanted_names = {f"{stem}.parquet" for stem in (*nights, "schema")}
        for name in set(storage.names(f"{self.folder}/offline")) - wanted_names:
            storage.delete(f"{self.folder}/offline/{name}")
        storage.write_text(digests_path, json.dumps(wanted))

    def _write_night_online(self, feast: Feast, ds: str | None) -> None:
        """Write the night's vectors to the online store, and retire the ads there that the night lacks."""
        rows = self._night_rows(ds, self._online_ids())
        # The list is written first, so that a crash leaves no ad online but unlisted.
        self._replace_file(AD_IDS_ONLY, ONLINE_ADS_FILE, rows)
        for start in range(0, len(rows), ONLINE_BATCH_ROWS):
            self._write_online(feast, NIGHTLY_VIEW, rows.slice(start, ONLINE_BATCH_ROWS))
        self._replace_file(AD_IDS_ONLY, ONLINE_ADS_FILE, rows.filter(pc.field("source") != RETIRED))

    def _write_current_online(self, feast: Feast, synced_until: str) -> str:
        """Write each ad's last row since `synced_until` to the online store, and return the newest commit's time."""
        commits = [commit for commit in self.history.commits if f"{commit.visible_at:%FT%T.%f}" > synced_until]
        if not commits:
            return synced_until
        table = self.history.declaration()
        with duck.connect() as connection:
            connection.register("history", self.warehouse.dataset(table, [commit.path for commit in commits]))
            for batch in connection.sql(LAST_ROWS).to_arrow_reader(ONLINE_BATCH_ROWS):
                self._write_online(feast, CURRENT_VIEW, pa.table(batch).cast(table.arrow_schema))
        return f"{commits[-1].visible_at:%FT%T.%f}"

    def _online_ids(self) -> pa.ChunkedArray:
        """Return the IDs of the ads that may have a vector in the online store."""
        try:
            return self.warehouse.read(AD_IDS_ONLY, [f"{self.folder}/{ONLINE_ADS_FILE}"])["ad_id"]
        except (FileNotFoundError, pa.ArrowInvalid):  # then any ad that ever had a vector may be online
            files = self.warehouse.parquet_files(self.warehouse.path(VECTORS.name))
            return pa.chunked_array([self.warehouse.read(AD_IDS_ONLY, files)["ad_id"].unique()])

    def _write_online(self, feast: Feast, view: str, rows: pa.Table) -> None:
        self.warehouse.storage.require_leases()
        feast.write_to_online_store(view, rows.to_pandas(integer_object_nulls=True))

    def _night_rows(self, ds: str | None, earlier_ids: pa.ChunkedArray) -> pa.Table:
        """Return the night's rows, plus a retired row for each earlier ad that they lack. Without `ds`, all retire."""
        valid_from = self.settings.end_of_day(ds) if ds else datetime.now(UTC)
        rows = self.store.read(ds or "").drop_columns("ds")
        gone = earlier_ids.filter(pc.invert(pc.is_in(earlier_ids, rows["ad_id"].combine_chunks())))
        retired = {
            "ad_id": gone,
            "source": pa.repeat(RETIRED, len(gone)),
            "event_timestamp": pa.repeat(valid_from, len(gone)),
        }
        return pa.concat_tables([rows, pa.table(retired)], promote_options="permissive")

    def _replace_file(self, table: Table, name: str, rows: pa.Table) -> None:
        self.warehouse.replace_file(table, f"{self.folder}/{name}", [rows])


def _destination_of(feast: Feast) -> str:
    """Return a digest of the project and its online store. It also changes if our views were deleted and made anew."""
    online = feast.config.online_store
    address = [part for part in getattr(online, "connection_string", "").split(",") if "password" not in part]
    created = [str(feast.get_feature_view(name).created_timestamp) for name in (NIGHTLY_VIEW, CURRENT_VIEW)]
    return fingerprint(feast.project, online.type, address, getattr(online, "path", ""), created)
