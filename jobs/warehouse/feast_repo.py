"""A Feast repository over the published vectors.

Feast answers with an ad's latest row, however old. So an ad that a night leaves out gets a row with the source
`retired` and no vector, offline and online; otherwise its last vector would pass as current for good.
"""

import json
import re
import sqlite3
from datetime import UTC, datetime
from itertools import pairwise
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
from feast import Entity, FeatureView, Field, FileSource, RepoConfig, ValueType
from feast import FeatureStore as Feast
from feast.data_format import ParquetFormat
from feast.types import Array, Float32, Int32, Int64, String
from google.protobuf.message import DecodeError

from gme_pipeline.jobs.console import say
from gme_pipeline.jobs.fingerprint import fingerprint
from gme_pipeline.jobs.warehouse.feast_mount import OFFLINE_FILES, STORE_TYPE, VIEW
from gme_pipeline.jobs.warehouse.feature_store import FeatureStore
from gme_pipeline.schemas import Settings
from gme_pipeline.schemas.declaration import Table
from gme_pipeline.schemas.tables import VECTORS

IDS = VECTORS.only("ad_id")
TYPES: dict[pa.DataType, Any] = {
    pa.string(): String,
    pa.int32(): Int32,
    pa.int64(): Int64,
    pa.list_(pa.float32()): Array(Float32),
}
ONLINE_BATCH_ROWS = 50_000
REGISTRY, ONLINE = "registry.db", "online.db"  # relative, so that readers may mount the folder anywhere


class FeastRepo:
    def __init__(self, settings: Settings, store: FeatureStore) -> None:
        self.settings, self.store, self.warehouse = settings, store, store.warehouse
        self.folder = self.warehouse.path("feature_store", "feast")

    def sync(self, nights: list[str]) -> None:
        """Brings both stores to what the Delta table holds, from whatever state they are in."""
        self._export(nights)
        redis = self.settings.feast.redis if self.settings.feast else None
        # Readers of the folder supply the password themselves.
        shared = _config(redis and re.sub(r"password=[^,]*", "password=${REDIS_PASSWORD}", redis))
        mounted = shared | {"offline_store": {"type": STORE_TYPE}}
        for name, config in (("feature_store.yaml", shared), ("mounted.yaml", mounted)):
            self.warehouse.storage.write_text(f"{self.folder}/{name}", json.dumps(config, indent=2))
        for _ in (REGISTRY, ONLINE):
            try:
                return self._apply(redis, nights)
            except (DecodeError, sqlite3.DatabaseError) as error:
                if isinstance(error, sqlite3.OperationalError):  # locked or full, not damaged
                    raise
                damaged = f"{self.folder}/{REGISTRY if isinstance(error, DecodeError) else ONLINE}"
                say(f"  WARNING: {damaged} was damaged, and is rebuilt.")
                self.warehouse.storage.delete(damaged)
        return self._apply(redis, nights)

    def _apply(self, redis: str | None, nights: list[str]) -> None:
        feast = Feast(self.folder, config=RepoConfig(repo_path=Path(self.folder), **_config(redis)))
        feast.apply(self._definitions())
        self._put_online(feast, nights[-1] if nights else None)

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

    def _put_online(self, feast: Feast, ds: str | None) -> None:
        try:
            online = self.warehouse.read(IDS, [f"{self.folder}/online_ads.parquet"])["ad_id"]
        except (FileNotFoundError, pa.ArrowInvalid):  # then any ad that was ever scored may be online
            scored = self.warehouse.parquet_files(self.warehouse.path(VECTORS.name))
            online = pa.chunked_array([self.warehouse.read(IDS, scored)["ad_id"].unique()])
        rows = self._rows(ds, online)
        self._replace(IDS, "online_ads.parquet", rows)  # first, so that a crash leaves no ad online but unlisted
        for start in range(0, len(rows), ONLINE_BATCH_ROWS):
            feast.write_to_online_store(VIEW, rows.slice(start, ONLINE_BATCH_ROWS).to_pandas(integer_object_nulls=True))
        self._replace(IDS, "online_ads.parquet", rows.filter(pc.field("source") != "retired"))

    def _rows(self, ds: str | None, earlier_ids: pa.ChunkedArray) -> pa.Table:
        """The night's vectors, and a retired row for each earlier ad that it lacks."""
        rows = self.store.read(ds or "").drop_columns("ds")
        gone = earlier_ids.filter(pc.invert(pc.is_in(earlier_ids, rows["ad_id"].combine_chunks())))
        valid_from = self.settings.end_of_day(ds) if ds else datetime.now(UTC)
        retired = {"source": pa.repeat("retired", len(gone)), "event_timestamp": pa.repeat(valid_from, len(gone))}
        return pa.concat_tables([rows, pa.table({"ad_id": gone, **retired})], promote_options="permissive")

    def _replace(self, table: Table, name: str, rows: pa.Table) -> None:
        self.warehouse.write(table, draft := f"{self.folder}/.draft", [rows])
        self.warehouse.storage.install(draft, f"{self.folder}/{name}")

    def _definitions(self) -> list[Any]:
        ad = Entity(name="ad", join_keys=["ad_id"], value_type=ValueType.STRING)
        source = FileSource(
            name="published_vectors",
            path=f"{self.folder}/{OFFLINE_FILES}",
            file_format=ParquetFormat(),
            timestamp_field="event_timestamp",
        )
        fields = [
            Field(name=column.name, dtype=TYPES[column.type], description=column.meaning)
            for column in VECTORS.columns
            if column.name != "event_timestamp"
        ]
        return [ad, FeatureView(name=VIEW, entities=[ad], schema=fields, source=source)]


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
