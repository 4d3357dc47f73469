"""What `gme rollback` has withdrawn. It changes only under the feature store's lock.

The record says which nights and models are withdrawn now. Beside it lies every set of vectors that was withdrawn from a
night. Their token, the digest in the manifest of `score`, is not enough to know them by: a rerun with other settings
has another token, but can make the same vectors.
"""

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
FILE = "withdrawn.json"
SPARE = f"{FOLDER}/spare.json"  # a second copy, in case the first is damaged
# Two sets of vectors are the same if their numbers differ by at most this much on average, and at the worst.
MEAN_TOLERANCE = 1e-5  # another processor, or number of threads, moves the last digits
LARGEST_TOLERANCE = 0.01  # the search that moves a vector to its ad's logit magnifies that for a few ads


class Withdrawals(BaseModel):
    models: list[str] = []
    nights: dict[str, str] = {}  # the token of each night's withdrawn vectors, if known

    @classmethod
    def read(cls, warehouse: Warehouse) -> "Withdrawals":
        found = _read_record(warehouse, FILE) or _read_record(warehouse, SPARE)
        if found:
            return found
        return _infer_withdrawals(warehouse) if _was_written(warehouse) else cls()

    def write(self, warehouse: Warehouse) -> None:
        for name in (SPARE, FILE):
            warehouse.storage.write_text(warehouse.path(name), self.model_dump_json(indent=2))


class WithdrawnVectors:
    """The vectors withdrawn from one night, with a file for each time that it was rolled back."""

    def __init__(self, warehouse: Warehouse, ds: str) -> None:
        self.warehouse = warehouse
        self.ds = ds
        self.folder = warehouse.partition(FOLDER, ds)

    def files(self) -> list[str]:
        """Return the files of withdrawn vectors, oldest first."""
        return self.warehouse.parquet_files(self.folder)

    def add(self, rows: pa.Table) -> None:
        if not self.contains(rows):
            self.warehouse.replace_file(VECTORS, f"{self.folder}/part-{len(self.files()):05}.parquet", [rows])

    def contains(self, rows: pa.Table) -> bool:
        """Return whether these vectors equal a withdrawn set, up to rounding."""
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
    return _was_written(warehouse) and not _read_record(warehouse, FILE)


def needs_repair(warehouse: Warehouse) -> bool:
    return is_damaged(warehouse) or _read_record(warehouse, FILE) != _read_record(warehouse, SPARE)


def repair_withdrawals(warehouse: Warehouse) -> Withdrawals:
    """Return the withdrawals, after rewriting their record and its spare if either is damaged or they differ.

    Call this before a withdrawn night is scored again: until then its `vectors` are the withdrawn ones.
    """
    withdrawn = Withdrawals.read(warehouse)
    if needs_repair(warehouse):
        if is_damaged(warehouse):
            listing = ", ".join([*withdrawn.nights, *withdrawn.models]) or "nothing"
            say(f"  WARNING: {warehouse.path(FILE)} was damaged, and is rebuilt. Withdrawn: {listing}.")
        for ds in withdrawn.nights:
            withdrawn_vectors = WithdrawnVectors(warehouse, ds)
            files = warehouse.files(VECTORS, ds)
            if files and not withdrawn_vectors.files():
                withdrawn_vectors.add(warehouse.read(VECTORS, files))
        withdrawn.write(warehouse)
    return withdrawn


def _was_written(warehouse: Warehouse) -> bool:
    return any(warehouse.storage.exists(warehouse.path(name)) for name in (FILE, SPARE))


def _read_record(warehouse: Warehouse, name: str) -> Withdrawals | None:
    return warehouse.storage.read_json(warehouse.path(name), Withdrawals)


def _infer_withdrawals(warehouse: Warehouse) -> Withdrawals:
    """Infer the withdrawals from what is not being served. This errs towards withdrawing, which `--undo` reverses."""
    from gme_pipeline.jobs.warehouse.feature_store import FeatureStore  # imported late, since it imports this module

    store = FeatureStore(warehouse)
    manifests = Manifests(warehouse)
    models = Models(warehouse)
    nights_with_rows = store.files()
    candidates = (manifests.get(ds, "publish") for ds in manifests.nights() if ds not in nights_with_rows)
    published_without_rows = [manifest for manifest in candidates if manifest]
    # A night that published rows, and has none in the store now, was rolled back.
    removed_nights = [manifest.ds for manifest in published_without_rows if manifest.rows[AD_EMBEDDINGS.name]]
    serving_versions = {store.model_version(ds) for ds in nights_with_rows}
    serving_versions |= {
        manifest.model_version for manifest in published_without_rows if manifest.ds not in removed_nights
    }
    idle_records = [models.record(version) for version in models.versions() if version not in serving_versions]
    withdrawn_nights = {*removed_nights, *warehouse.days(FOLDER)} - nights_with_rows.keys()
    return Withdrawals(
        models=[record.version for record in idle_records if record and record.verdict != "rejected"],
        nights=dict.fromkeys(sorted(withdrawn_nights), ""),  # their tokens are not known
    )


def _are_same(one: pa.Table, other: pa.Table) -> bool:
    one, other = (rows.select(["ad_id", "embedding"]).sort_by("ad_id") for rows in (one, other))
    numbers, other_numbers = (pc.list_flatten(rows["embedding"]).to_numpy() for rows in (one, other))
    return (
        one["ad_id"].equals(other["ad_id"])
        and numbers.shape == other_numbers.shape
        and np.abs(numbers - other_numbers).sum() <= MEAN_TOLERANCE * numbers.size
        and np.allclose(numbers, other_numbers, rtol=MEAN_TOLERANCE, atol=LARGEST_TOLERANCE)
    )
