"""What ingest remembers between nights."""

from pydantic import BaseModel

from gme_pipeline.jobs.warehouse.files import Warehouse

LEDGER = "ledger.json"


class Part(BaseModel):
    """One file's rows of one day."""

    key: int  # names them in `origins`, and passes to the file's next version
    batch: int  # equal rows are separate events within a batch, and one event across batches
    arrived: str
    rows: int
    checksum: int
    superseded: bool = False  # other files have taken its rows over


class Content(BaseModel):
    """A file, known by its digest under whatever name. It is remembered when it is gone."""

    path: str  # at which it was read
    ds: str | None
    rows: dict[str, int]  # by day
    parts: dict[str, Part]  # of the days that have been dealt with


class Sighting(BaseModel):
    stat: tuple[int, int, int]  # while it is the same, no digest is taken
    content: str


class StoredDay(BaseModel):
    files: str  # a digest of their names and sizes
    impressions: int
    clicks: int


class ClickFile(BaseModel):
    stat: tuple[int, int, int]
    next_day: str | None  # the first of those that lay ahead when it was read


class Ledger(BaseModel):
    timezone: str
    mapping_key: str
    field_types: dict[str, str] = {}
    loads: int = 0
    since: int = 0  # the load after which it was last rebuilt, and so forgot its parts
    loaded_after: dict[str, str] = {}  # by night: the newest night that had run when it first did
    names: dict[str, Sighting] = {}
    contents: dict[str, Content] = {}
    days: dict[str, StoredDay] = {}
    clicks_key: str = ""
    click_files: dict[str, ClickFile] = {}  # by name

    @property
    def newest_night(self) -> str:
        return max(self.loaded_after, default="")


def read_ledger(warehouse: Warehouse) -> Ledger | None:
    try:
        return Ledger.model_validate_json(warehouse.storage.read_text(warehouse.path(LEDGER)) or "")
    except ValueError:
        return None
