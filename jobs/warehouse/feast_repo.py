"""A Feast repository over the published vectors.

Feast answers with an ad's latest row, however old. So an ad that a night leaves out gets a row with the source
`retired` and no vector, offline and online; otherwise its last vector would pass as current for good.
"""

import json
import re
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

from gme_pipeline.jobs.fingerprint import fingerprint
from gme_pipeline.jobs.warehouse.feature_store import FeatureStore
from gme_pipeline.schemas import Settings
from gme_pipeline.schemas.declaration import Table
from gme_pipeline.schemas.tables import VECTORS

VIEW = "ad_embeddings"
IDS = VECTORS.only("ad_id")
TYPES: dict[pa.DataType, Any] = {
    pa.string(): String,
    pa.int32(): Int32,
    pa.int64(): Int64,
    pa.list_(pa.float32()): Array(Float32),
}
ONLINE_BATCH_ROWS = 50_000


class FeastRepo:
    def __init__(self, settings: Settings, store: FeatureStore) -> None:
        self.settings, self.store, self.warehouse = settings, store, store.warehouse
        self.folder = self.warehouse.path("feature_store", "feast")

    def sync(self, nights: list[str]) -> None:
        """Brings both stores to what the Delta table holds, from whatever state they are in."""
        self._export(nights)
        config = self._config()
        # Readers of the folder supply the password themselves.
        shared = re.sub(r'password=[^,"]*', "password=${REDIS_PASSWORD}", json.dumps(config, indent=2))
        self.warehouse.storage.write_text(f"{self.folder}/feature_store.yaml", shared)
        feast = Feast(config=RepoConfig(repo_path=Path(self.folder), **config))
        feast.apply(self._definitions())
        self._put_online(feast, nights[-1] if nights else None)

    def _export(self, nights: list[str]) -> None:
        """A parquet file a night: Feast cannot read a Delta table without downloading an extension."""
        warehouse, files, state = self.warehouse, self.store.files(), f"{self.folder}/exported.json"
        exported = json.loads(warehouse.storage.read_text(state) or "{}")
        wanted = {ds: fingerprint(files.get(ds), files.get(last)) for last, ds in pairwise(["", *nights])}
        warehouse.storage.write_text(state, json.dumps(dict(exported.items() & wanted.items())))
        self._replace(VECTORS, "offline/schema.parquet", VECTORS.arrow_schema.empty_table())
        for last, ds in pairwise(["", *nights]):
            if exported.get(ds) != wanted[ds]:
                self._replace(VECTORS, f"offline/{ds}.parquet", self._rows(ds, self.store.read(last)["ad_id"]))
        for name in {*warehouse.storage.names(f"{self.folder}/offline")} - {
            f"{ds}.parquet" for ds in (*nights, "schema")
        }:
            warehouse.storage.delete(f"{self.folder}/offline/{name}")
        warehouse.storage.write_text(state, json.dumps(wanted))

    def _put_online(self, feast: Feast, ds: str | None) -> None:
        listing = f"{self.folder}/online_ads.parquet"
        online = self.warehouse.read(IDS, [listing] if self.warehouse.storage.exists(listing) else [])
        rows = self._rows(ds, online["ad_id"])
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

    def _config(self) -> dict[str, Any]:
        redis = self.settings.feast and self.settings.feast.redis
        # Without skip_dedup, Redis would ignore a rerun or a rollback, whose timestamps are not newer.
        online = {"type": "redis", "connection_string": redis, "skip_dedup": True}
        return {
            "project": "gme",
            "provider": "local",
            "registry": f"{self.folder}/registry.db",
            "offline_store": {"type": "duckdb"},
            "online_store": online if redis else {"type": "sqlite", "path": f"{self.folder}/online.db"},
            "entity_key_serialization_version": 3,
        }

    def _definitions(self) -> list[Any]:
        ad = Entity(name="ad", join_keys=["ad_id"], value_type=ValueType.STRING)
        source = FileSource(
            name="published_vectors",
            path=f"{self.folder}/offline/*.parquet",
            file_format=ParquetFormat(),
            timestamp_field="event_timestamp",
        )
        fields = [
            Field(name=column.name, dtype=TYPES[column.type], description=column.meaning)
            for column in VECTORS.columns
            if column.name != "event_timestamp"
        ]
        return [ad, FeatureView(name=VIEW, entities=[ad], schema=fields, source=source)]
