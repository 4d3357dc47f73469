"""A Feast repository over the published vectors.

Feast answers with an ad's latest row, however old. So an ad that a night leaves out gets a row with the source
`retired` and no vector, offline and online; otherwise its last vector would pass as current for good.
"""

import inspect
import json
import os
import sqlite3
from datetime import UTC, datetime
from itertools import pairwise
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
from feast import Entity, FeatureView, Field, FileSource, RepoConfig, ValueType
from feast import FeatureStore as Feast
from feast.data_format import ParquetFormat
from feast.types import Array, Float32, Float64, Int32, Int64, String
from google.protobuf.message import DecodeError

from gme_pipeline.jobs.console import say
from gme_pipeline.jobs.errors import PipelineError
from gme_pipeline.jobs.fingerprint import fingerprint
from gme_pipeline.jobs.warehouse.current import Current
from gme_pipeline.jobs.warehouse.feast_mount import CURRENT_VIEW, OFFLINE_FILES, STORE_TYPE, VIEW
from gme_pipeline.jobs.warehouse.feature_store import FeatureStore
from gme_pipeline.jobs.warehouse.states import Snapshot, StateFolder
from gme_pipeline.schemas import Settings
from gme_pipeline.schemas.declaration import Table
from gme_pipeline.schemas.redis_address import options_of
from gme_pipeline.schemas.tables import HISTORY, VECTORS

IDS = VECTORS.only("ad_id")
TYPES: dict[pa.DataType, Any] = {
    pa.string(): String,
    pa.int32(): Int32,
    pa.int64(): Int64,
    pa.float64(): Float64,
    pa.list_(pa.float32()): Array(Float32),
}
ONLINE_BATCH_ROWS = 50_000
REGISTRY, ONLINE = "registry.db", "online.db"  # relative, so that readers may mount the folder anywhere
SYNCED = "online_current.txt"  # the snapshot that the view `current` holds online


class FeastRepo:
    def __init__(self, settings: Settings, store: FeatureStore) -> None:
        self.settings, self.store, self.warehouse = settings, store, store.warehouse
        self.folder = self.warehouse.path("feature_store", "feast")

    def sync(self, nights: list[str] | None, snapshot: Snapshot | None) -> None:
        """Brings both stores to what the Delta tables hold, from whatever state. `nights` is None if unchanged."""
        redis = self.settings.feast.redis if self.settings.feast else None
        shared = _config(redis and _without_passwords(redis))
        if nights is not None or not self.warehouse.storage.exists(f"{self.folder}/{REGISTRY}"):
            self._export(nights := self.store.nights() if nights is None else nights)
        mounted = shared | {"offline_store": {"type": STORE_TYPE}}
        for name, config in (("feature_store.yaml", shared), ("mounted.yaml", mounted)):
            self.warehouse.storage.write_text(f"{self.folder}/{name}", json.dumps(config, indent=2))
        for _ in (REGISTRY, ONLINE):
            try:
                return self._apply(redis, nights, snapshot)
            except (DecodeError, sqlite3.DatabaseError) as error:
                if isinstance(error, sqlite3.OperationalError):  # locked or full, not damaged
                    raise
                damaged = f"{self.folder}/{REGISTRY if isinstance(error, DecodeError) else ONLINE}"
                say(f"  WARNING: {damaged} was damaged, and is rebuilt.")
                self.warehouse.storage.delete(damaged)
                self.warehouse.storage.delete(f"{self.folder}/{SYNCED}")
                nights = self.store.nights() if nights is None else nights
        return self._apply(redis, nights, snapshot)

    def _apply(self, redis: str | None, nights: list[str] | None, snapshot: Snapshot | None) -> None:
        with self.warehouse.storage.on_disk(self.folder, REGISTRY, ONLINE, changing=True) as folder:
            feast = Feast(str(folder), config=RepoConfig(repo_path=folder, **_config(redis)))
            feast.apply(self._definitions())
            if nights is not None:
                self._put_night(feast, nights[-1] if nights else None)
            self._put_current(feast, snapshot)
        if snapshot:
            self.warehouse.storage.write_text(f"{self.folder}/{SYNCED}", snapshot.id)

    def _export(self, nights: list[str]) -> None:
        """A parquet file a night: Feast cannot read a Delta table without downloading an extension."""
        warehouse, files, state = self.warehouse, self.store.files(), f"{self.folder}/exported.json"
        try:
            exported = json.loads(warehouse.storage.read_text(state) or "")
        except ValueError:  # absent or damaged: every night is exported
            exported = {}
        wanted = {ds: fingerprint(files.get(ds), files.get(last)) for last, ds in pairwise(["", *nights])}
        warehouse.storage.write_text(state, json.dumps(dict(exported.items() & wanted.items())))
        self._replace(VECTORS, "offline/schema.parquet", VECTORS.arrow_schema.empty_table())
        for last, ds in pairwise(["", *nights]):
            if exported.get(ds) != wanted[ds] or not warehouse.storage.exists(f"{self.folder}/offline/{ds}.parquet"):
                self._replace(VECTORS, f"offline/{ds}.parquet", self._rows(ds, self.store.read(last)["ad_id"]))
        for name in {*warehouse.storage.names(f"{self.folder}/offline")} - {
            f"{ds}.parquet" for ds in (*nights, "schema")
        }:
            warehouse.storage.delete(f"{self.folder}/offline/{name}")
        warehouse.storage.write_text(state, json.dumps(wanted))

    def _put_night(self, feast: Feast, ds: str | None) -> None:
        rows = self._rows(ds, self._listed("online_ads.parquet", VECTORS))
        self._put_online(feast, VIEW, rows, "online_ads.parquet", rows)

    def _put_current(self, feast: Feast, snapshot: Snapshot | None) -> None:
        """Only a refresh's changes, if the store holds the snapshot before it."""
        storage, marker, listing = self.warehouse.storage, f"{self.folder}/{SYNCED}", "online_current.parquet"
        synced, dataset = storage.read_text(marker), Current(self.warehouse).dataset()
        if snapshot and synced == snapshot.id:
            return
        storage.delete(marker)
        if snapshot and synced and synced == snapshot.parent and not snapshot.drops_ads:
            folder = StateFolder(self.warehouse, snapshot.ds)
            rows = self.warehouse.read(HISTORY, [folder.path(snapshot.changes)] if snapshot.changes else [])
            listed = dataset.to_table(["ad_id", "source"])
        else:
            rows, now = dataset.to_table(HISTORY.arrow_schema.names), datetime.now(UTC)
            listed = rows = _with_retired(rows, self._listed(listing, HISTORY), "as_of", now)
        self._put_online(feast, CURRENT_VIEW, rows, listing, listed)

    def _listed(self, listing: str, source: Table) -> pa.ChunkedArray:
        try:
            return self.warehouse.read(IDS, [f"{self.folder}/{listing}"])["ad_id"]
        except (FileNotFoundError, pa.ArrowInvalid):  # then any ad that ever had a vector may be online
            files = self.warehouse.parquet_files(self.warehouse.path(source.name))
            return pa.chunked_array([self.warehouse.read(IDS, files)["ad_id"].unique()])

    def _put_online(self, feast: Feast, view: str, rows: pa.Table, listing: str, listed: pa.Table) -> None:
        self._replace(IDS, listing, listed)  # first, so that a crash leaves no ad online but unlisted
        for start in range(0, len(rows), ONLINE_BATCH_ROWS):
            self.warehouse.storage.require_turn()
            feast.write_to_online_store(view, rows.slice(start, ONLINE_BATCH_ROWS).to_pandas(integer_object_nulls=True))
        self._replace(IDS, listing, listed.filter(pc.field("source") != "retired"))

    def _rows(self, ds: str | None, earlier_ids: pa.ChunkedArray) -> pa.Table:
        valid_from = self.settings.end_of_day(ds) if ds else datetime.now(UTC)
        return _with_retired(self.store.read(ds or "").drop_columns("ds"), earlier_ids, "event_timestamp", valid_from)

    def _replace(self, table: Table, name: str, rows: pa.Table) -> None:
        self.warehouse.write(table, draft := f"{self.folder}/.draft", [rows])
        self.warehouse.storage.move(draft, f"{self.folder}/{name}")

    def _definitions(self) -> list[Any]:
        ad = Entity(name="ad", join_keys=["ad_id"], value_type=ValueType.STRING)
        return [ad, self._view(ad, VIEW, VECTORS, "event_timestamp"), self._view(ad, CURRENT_VIEW, HISTORY, "as_of")]

    def _view(self, ad: Entity, name: str, table: Table, time: str) -> FeatureView:
        storage = self.warehouse.storage
        source = FileSource(
            name="published_vectors" if name == VIEW else "history",
            path=storage.prefix + os.path.normpath(f"{storage.inner(self.folder)}/{OFFLINE_FILES[name]}"),
            file_format=ParquetFormat(),
            timestamp_field=time,
        )
        columns = (column for column in table.columns if column.name != time)
        fields = [Field(name=each.name, dtype=TYPES[each.type], description=each.meaning) for each in columns]
        return FeatureView(name=name, entities=[ad], schema=fields, source=source)


def _with_retired(rows: pa.Table, earlier_ids: pa.ChunkedArray, time: str, since: datetime) -> pa.Table:
    """With a retired row for each earlier ad that they lack."""
    gone = earlier_ids.filter(pc.invert(pc.is_in(earlier_ids, rows["ad_id"].combine_chunks())))
    retired = {"ad_id": gone, "source": pa.repeat("retired", len(gone)), time: pa.repeat(since, len(gone))}
    return pa.concat_tables([rows, pa.table(retired)], promote_options="permissive")


def _without_passwords(connection: str) -> str:
    """Return the connection string for readers of the folder, who supply each password from their environment."""
    from redis import Redis

    options = options_of(connection)
    # An unknown option may be a misspelled `password`, or what follows a comma in one.
    if options.keys() - inspect.signature(Redis).parameters.keys():
        raise PipelineError("feast.redis has an option that Redis does not know, or a password with a comma.")
    hosts = [part for part in connection.split(",") if "=" not in part]
    options |= {name: f"${{REDIS_{name.upper()}}}" for name in options if "password" in name}
    return ",".join([*hosts, *(f"{name}={value}" for name, value in options.items())])


def _config(redis: str | None) -> dict[str, Any]:
    # Without skip_dedup, Redis would ignore a rerun or a rollback, whose timestamps are not newer.
    online = {"type": "redis", "connection_string": redis, "skip_dedup": True}
    return {
        "project": "gme",
        "provider": "local",
        "registry": REGISTRY,
        "offline_store": {"type": "duckdb"},
        "online_store": online if redis else {"type": "sqlite", "path": ONLINE},
        "entity_key_serialization_version": 3,
    }
