"""What `gme rollback` has withdrawn. It changes only under the feature store's lock.

The record says which nights and models are out now. Beside it lies every set of vectors that was withdrawn from a
night, since a rerun can make the same ones under any token.
"""

from contextlib import suppress

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pydantic import BaseModel

from gme_pipeline.jobs.console import say
from gme_pipeline.jobs.errors import PipelineError
from gme_pipeline.jobs.warehouse.files import Warehouse
from gme_pipeline.jobs.warehouse.manifests import Manifests
from gme_pipeline.jobs.warehouse.models import Models
from gme_pipeline.schemas.tables import AD_EMBEDDINGS, VECTORS

FOLDER = "withdrawn"
FILE, SPARE = "withdrawn.json", f"{FOLDER}/spare.json"
ROUNDING = 1e-5  # another processor, or number of threads, moves the last digits
MOST_ROUNDING = 0.01  # and the search for a level magnifies that for a few ads


class Withdrawals(BaseModel):
    models: list[str] = []
    nights: dict[str, str] = {}  # with the token of the vectors, if known

    @classmethod
    def read(cls, warehouse: Warehouse) -> "Withdrawals":
        if found := _parsed(warehouse, FILE) or _parsed(warehouse, SPARE):
            return found
        return _inferred(warehouse) if _was_written(warehouse) else cls()

    def write(self, warehouse: Warehouse) -> None:
        for name in (SPARE, FILE):
            warehouse.storage.write_text(warehouse.path(name), self.model_dump_json(indent=2))


class WithdrawnVectors:
    """One night's, with a file for each time that it was rolled back."""

    def __init__(self, warehouse: Warehouse, ds: str) -> None:
        self.warehouse, self.ds, self.folder = warehouse, ds, warehouse.partition(FOLDER, ds)

    def files(self) -> list[str]:
        """Oldest first."""
        return self.warehouse.parquet_files(self.folder)

    def add(self, rows: pa.Table) -> None:
        if not self.include(rows):
            self.warehouse.write(VECTORS, draft := f"{self.folder}/.draft", [rows])
            self.warehouse.storage.move(draft, f"{self.folder}/part-{len(self.files()):05}.parquet")

    def include(self, rows: pa.Table) -> bool:
        return any(_are_same(self.read(file), rows) for file in self.files())

    def read(self, file: str) -> pa.Table:
        try:
            return self.warehouse.read(VECTORS, [file])
        except pa.ArrowInvalid:
            raise PipelineError(
                f"{file} is damaged, so what was withdrawn from night {self.ds} is not known. "
                f"Delete it, and run `gme rollback --date {self.ds} --undo` if the night may be published again."
            ) from None

    def forget(self) -> None:
        self.warehouse.storage.delete(self.folder)


def is_damaged(warehouse: Warehouse) -> bool:
    return _was_written(warehouse) and not _parsed(warehouse, FILE)


def needs_repair(warehouse: Warehouse) -> bool:
    return is_damaged(warehouse) or _parsed(warehouse, FILE) != _parsed(warehouse, SPARE)


def repair_withdrawals(warehouse: Warehouse) -> Withdrawals:
    """Call it before a withdrawn night is scored anew: until then its `vectors` are the withdrawn ones."""
    withdrawn = Withdrawals.read(warehouse)
    if needs_repair(warehouse):
        if is_damaged(warehouse):
            out = ", ".join([*withdrawn.nights, *withdrawn.models]) or "nothing"
            say(f"  WARNING: {warehouse.path(FILE)} was damaged, and is rebuilt. Withdrawn: {out}.")
        for ds in withdrawn.nights:
            kept, files = WithdrawnVectors(warehouse, ds), warehouse.files(VECTORS, ds)
            if files and not kept.files():
                kept.add(warehouse.read(VECTORS, files))
        withdrawn.write(warehouse)
    return withdrawn


def _was_written(warehouse: Warehouse) -> bool:
    return any(warehouse.storage.exists(warehouse.path(name)) for name in (FILE, SPARE))


def _parsed(warehouse: Warehouse, name: str) -> Withdrawals | None:
    with suppress(ValueError):
        return Withdrawals.model_validate_json(warehouse.storage.read_text(warehouse.path(name)) or "")
    return None


def _inferred(warehouse: Warehouse) -> Withdrawals:
    """From what does not serve. It errs towards withdrawing, which `--undo` reverses."""
    from gme_pipeline.jobs.warehouse.feature_store import FeatureStore  # which imports this module

    store, manifests, models = FeatureStore(warehouse), Manifests(warehouse), Models(warehouse)
    filled = store.files()
    published = [each for ds in manifests.nights() if ds not in filled and (each := manifests.get(ds, "publish"))]
    gone = [each.ds for each in published if each.rows[AD_EMBEDDINGS.name]]
    serving = {*map(store.model_version, filled), *(each.model_version for each in published if each.ds not in gone)}
    idle = [record for version in models.versions() if version not in serving and (record := models.record(version))]
    return Withdrawals(
        models=[record.version for record in idle if record.verdict != "rejected"],
        nights=dict.fromkeys(sorted({*gone, *warehouse.days(FOLDER)} - filled.keys()), ""),
    )


def _are_same(one: pa.Table, other: pa.Table) -> bool:
    one, other = (rows.select(["ad_id", "embedding"]).sort_by("ad_id") for rows in (one, other))
    first, second = (pc.list_flatten(rows["embedding"]).to_numpy() for rows in (one, other))
    return (
        one["ad_id"].equals(other["ad_id"])
        and first.shape == second.shape
        and np.abs(first - second).sum() <= ROUNDING * first.size
        and np.allclose(first, second, ROUNDING, MOST_ROUNDING)
    )
