"""The files of `impressions`, `daily_counts` and `origins`. Each is of one day and arrival, and never changes."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field

from pydantic import BaseModel

from gme_pipeline.jobs.days import shift_day
from gme_pipeline.jobs.fingerprint import fingerprint
from gme_pipeline.jobs.warehouse.files import Warehouse
from gme_pipeline.schemas.declaration import Table

SLICE_PATH = re.compile(r"/ds=([\d-]{10})/(arrived-[\d-]{10}-load-\d+-part-\d+\.parquet)$")
REPLACED, RECORD = "replaced", "correction.json"  # the folder of what corrections took out of stored days
FIRST_DAY_FILE = "pruned_before.txt"  # the day before which `gme prune` has deleted impressions


@dataclass(frozen=True)
class Slice:
    day: str
    name: str
    path: str
    bytes: int = field(default=0, compare=False)

    @property
    def arrived(self) -> str:
        return self.name.removeprefix("arrived-")[:10]

    @property
    def load(self) -> int:
        return int(self.name.split("-")[5])


class Correction(BaseModel):
    """The record of a folder of `replaced/`."""

    night: str  # the newest that had run
    mapping_key: str
    ledger: int  # its `since`
    parts: dict[int, int]  # its values are the keys of the parts that took the rows' place
    stream: str = "impressions"


def slice_name(arrived: str, load: int, part: int) -> str:
    return f"arrived-{arrived}-load-{load}-part-{part}.parquet"


def stored_slices(warehouse: Warehouse, table: Table) -> list[Slice]:
    sizes = warehouse.storage.sizes(warehouse.path(table.name))
    found = ((SLICE_PATH.search(path), path, size) for path, size in sizes.items())
    return [Slice(match[1], match[2], path, size) for match, path, size in found if match]


def as_of(slices: Iterable[Slice], ds: str, window_days: int | None = None) -> list[Slice]:
    before = shift_day(ds, -window_days) if window_days else ""
    return [each for each in slices if before < each.day <= ds and each.arrived <= ds]


def paths_of(slices: Iterable[Slice]) -> list[str]:
    return [each.path for each in slices]


def digest_of(slices: Iterable[Slice]) -> str:
    return fingerprint(sorted((each.day, each.name) for each in slices))
