"""Day files, which are the files of `impressions`, `daily_counts` and `origins`.

Each holds rows of one day that arrived together, and never changes.
"""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field

from pydantic import BaseModel

from gme_pipeline.jobs.days import shift_day
from gme_pipeline.jobs.errors import PipelineError
from gme_pipeline.jobs.fingerprint import fingerprint
from gme_pipeline.jobs.warehouse.files import Warehouse
from gme_pipeline.schemas.declaration import Table

DAY_FILE_PATH = re.compile(r"/ds=([\d-]{10})/(arrived-[\d-]{10}-load-\d+-part-\d+\.parquet)$")
REPLACED = "replaced"  # the folder of the rows that corrections took out of stored days
RECORD = "correction.json"
FIRST_DAY_FILE = "pruned_before.txt"  # the day before which `gme prune` has deleted impressions


@dataclass(frozen=True)
class DayFile:
    day: str
    name: str
    path: str
    bytes: int = field(default=0, compare=False)

    @property
    def arrived(self) -> str:
        """The first night that may use these rows."""
        return self.name.removeprefix("arrived-")[: len("YYYY-MM-DD")]

    @property
    def is_on_time(self) -> bool:
        """Whether these rows arrived by the night of their own day."""
        return self.arrived <= self.day

    @property
    def load(self) -> int:
        """The number of the load that wrote the file, from its name `arrived-YYYY-MM-DD-load-N-part-M.parquet`."""
        return int(self.name.split("-")[5])


class Correction(BaseModel):
    """The record of one correction, which is a load that removed or changed stored rows of a day.

    It is stored in a folder of `replaced/`, beside the day's earlier rows, for `gme restore`.
    """

    night: str  # the newest night that had run
    # The ledger's `mapping_key` and `since` at that time. Once either has changed, the rows cannot be restored.
    mapping_key: str
    ledger: int
    parts: dict[int, int]  # only its values are read: the ledger's keys of the parts that took the rows' place
    stream: str = "impressions"

    @classmethod
    def read(cls, warehouse: Warehouse, folder: str) -> "Correction":
        correction = warehouse.storage.read_json(f"{folder}/{RECORD}", cls)
        if not correction:
            raise PipelineError(
                f"{folder}/{RECORD} is missing or damaged. The rows that this correction replaced are beside it: "
                "put back in the log any that you need, and delete the folder."
            )
        return correction


def day_file_name(arrived: str, load: int, part: int) -> str:
    """Return a day file's file name. `part` only numbers the files of one load, and is not a part in the ledger."""
    return f"arrived-{arrived}-load-{load}-part-{part}.parquet"


def stored_day_files(warehouse: Warehouse, table: Table) -> list[DayFile]:
    sizes = warehouse.storage.sizes(warehouse.path(table.name))
    day_files = []
    for path, size in sizes.items():
        if match := DAY_FILE_PATH.search(path):
            day_files.append(DayFile(day=match[1], name=match[2], path=path, bytes=size))
    return day_files


def as_of(day_files: Iterable[DayFile], ds: str, window_days: int | None = None) -> list[DayFile]:
    """Return the day files that night `ds` may see, optionally only those of its last `window_days` days."""
    day_before_window = shift_day(ds, -window_days) if window_days else ""
    return [day_file for day_file in day_files if day_before_window < day_file.day <= ds and day_file.arrived <= ds]


def paths_of(day_files: Iterable[DayFile]) -> list[str]:
    return [day_file.path for day_file in day_files]


def digest_of(day_files: Iterable[DayFile]) -> str:
    return fingerprint(sorted((day_file.day, day_file.name) for day_file in day_files))
