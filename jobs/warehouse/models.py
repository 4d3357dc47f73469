"""The stored models: one folder of `models/` for each version."""

import hashlib
import json
from datetime import datetime
from typing import Any, Literal

import pyarrow as pa
from pydantic import BaseModel

from gme_pipeline.jobs.warehouse.files import FORMAT_VERSION, MODELS, Warehouse
from gme_pipeline.schemas.tables import AD_SPLIT

RECORD = "record.json"
VOCABULARY_FILE = "vocabulary.parquet"
AD_IDS_FILE = "ads.parquet"
EXPORTS = "exports"  # has a folder for each model, if `publish.export` is set
AD_IDS = AD_SPLIT.only("ad_id")


def training_day_of(version: str) -> str:
    """Return the date of the night that trained a model, with which its version starts."""
    return version[: len("YYYY-MM-DD")]


class ModelRecord(BaseModel):
    """What is stored beside a model's files: where it came from, and whether it may serve."""

    version: str
    format_version: int = FORMAT_VERSION
    ds: str  # trained on data through this night
    created_at: datetime
    verdict: Literal["passed", "rejected", "too_few_rows"]  # with too few rows to evaluate it, it serves all the same
    reason: str  # for the verdict
    generator: str
    model_key: str  # a digest of the settings that shape a model
    own_ranker: str | None = None  # a digest of the user's ranker, if it was trained for one
    device: str | None = None  # the device that trained it
    checksums: dict[str, str]  # by file name
    settings: dict[str, Any]


class Models:
    def __init__(self, warehouse: Warehouse) -> None:
        self.warehouse = warehouse

    def folder(self, version: str) -> str:
        return self.warehouse.path(MODELS, version)

    def versions(self) -> list[str]:
        return self.warehouse.storage.names(self.warehouse.path(MODELS))

    def record(self, version: str) -> ModelRecord | None:
        return self.warehouse.storage.read_json(f"{self.folder(version)}/{RECORD}", ModelRecord)

    def description(self, folder: str) -> dict[str, Any]:
        """Return gme_core's description of the model in `folder`, without loading torch."""
        return json.loads(self.warehouse.storage.read_text(f"{folder}/model.json") or "")

    def is_intact(self, record: ModelRecord) -> bool:
        """Tell whether every file that the record lists is there, with its checksum."""
        return record.checksums.items() <= self.checksums(self.folder(record.version)).items()

    def are_same(self, version: str, other: str) -> bool:
        """Return whether both versions have identical files and were trained for the same ranker."""
        first = self.record(version)
        second = self.record(other)
        if not first or not second:
            return False
        return first.checksums == second.checksums and first.own_ranker == second.own_ranker

    def checksums(self, folder: str) -> dict[str, str]:
        digests = {}
        for path in self.warehouse.storage.sizes(folder):
            with self.warehouse.storage.open(path) as stream:
                digests[path.removeprefix(f"{folder}/")] = hashlib.file_digest(stream, "sha256").hexdigest()
        return digests

    def ad_ids_file(self, version: str) -> str:
        return f"{self.folder(version)}/{AD_IDS_FILE}"

    def ad_ids(self, version: str) -> pa.Array:
        """Return the ads that the model has a trained vector for, in the order of its vectors."""
        return self.warehouse.read(AD_IDS, [self.ad_ids_file(version)])["ad_id"].combine_chunks()
