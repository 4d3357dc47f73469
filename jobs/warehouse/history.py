"""The files of `impressions` and `daily_counts`. Each holds one day's events from one arrival, and never changes."""

from collections.abc import Iterable
from dataclasses import dataclass

from gme_pipeline.jobs.days import shifted
from gme_pipeline.jobs.fingerprint import fingerprint
from gme_pipeline.jobs.warehouse.files import Warehouse
from gme_pipeline.schemas.declaration import Table

FIRST_DAY_FILE = "pruned_before.txt"  # the day before which `gme prune` has deleted impressions


@dataclass(frozen=True)
class Slice:
    day: str
    name: str
    path: str

    @property
    def arrived(self) -> str:
        return self.name.removeprefix("arrived-")[:10]


def slice_name(arrived: str, load: int, part: int) -> str:
    return f"arrived-{arrived}-load-{load}-part-{part}.parquet"


def stored_slices(warehouse: Warehouse, table: Table) -> list[Slice]:
    paths = warehouse.parquet_files(warehouse.path(table.name))
    return [Slice(path.split("/")[-2].removeprefix("ds="), path.split("/")[-1], path) for path in paths]


def as_of(slices: Iterable[Slice], ds: str, window_days: int | None = None) -> list[Slice]:
    before = shifted(ds, -window_days) if window_days else ""
    return [each for each in slices if before < each.day <= ds and each.arrived <= ds]


def paths_of(slices: Iterable[Slice]) -> list[str]:
    return [each.path for each in slices]


def digest_of(slices: Iterable[Slice]) -> str:
    return fingerprint(sorted((each.day, each.name) for each in slices))
