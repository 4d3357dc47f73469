"""What ingest remembers between nights."""

from pydantic import BaseModel

from gme_pipeline.jobs.sources.listing import SourceFile
from gme_pipeline.jobs.warehouse.files import Warehouse

LEDGER = "ledger.json"


class FileRecord(BaseModel):
    bytes: int
    modified_ns: int
    ds: str | None
    days: list[str]  # on which its events fall
    read_through: str  # its events up to this day have been dealt with

    def describes(self, file: SourceFile) -> bool:
        return (self.bytes, self.modified_ns, self.ds) == (file.bytes, file.modified_ns, file.ds)

    @property
    def origins(self) -> set[str]:
        """The units in which its rows are replaced: its `{ds}`, else each of its days."""
        return {self.ds} if self.ds else set(self.days)


class Ledger(BaseModel):
    timezone: str
    mapping_key: str
    field_types: dict[str, str] = {}
    loads: int = 0
    loaded_after: dict[str, str] = {}  # by night: the newest night that had run when it first did
    files: dict[str, FileRecord] = {}

    @property
    def newest_night(self) -> str:
        return max(self.loaded_after, default="")


def read_ledger(warehouse: Warehouse) -> Ledger | None:
    text = warehouse.storage.read_text(warehouse.path(LEDGER))
    return Ledger.model_validate_json(text) if text else None
