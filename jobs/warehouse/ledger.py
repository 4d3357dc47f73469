"""The ledger: which files of an event source have been read, and what is stored of each day."""

from typing import NamedTuple

from pydantic import BaseModel

from gme_pipeline.jobs.warehouse.files import Warehouse

LEDGER = "ledger.json"
CLICK_LEDGER = "click_ledger.json"


class Part(BaseModel):
    """One file's rows of one day."""

    key: int  # identifies these rows in `origins`, and passes to the file's next version
    # Equal rows without a key are separate events within a batch, and one event across batches. With the setting
    # `overlap: merge`, each part starts as a batch of its own. Otherwise all start in batch 0.
    batch: int
    arrived: str  # the first night that may use these rows
    rows: int
    checksum: int  # the sum of the rows' hashes, so that those of several parts add up
    first: int = 0  # the span of their times, in microseconds since 1970
    last: int = 0
    is_replaced: bool = False  # by a newer file, so that it is not read again although it is still there


class Content(BaseModel):
    """A source file, identified by its digest whatever its name. It is remembered after the file is gone."""

    path: str  # the path at which it was read
    ds: str | None  # the day that `{ds}` matched in that path, if the source's pattern has one
    rows: dict[str, int]  # by day
    parts: dict[str, Part]  # by day, without the days that wait for a later night
    # The load that first read it, and the day and the second at which it was written. Newer files sort higher.
    age: tuple[int, str, int] = (0, "", 0)


class Sighting(BaseModel):
    """What was last seen under a file name: the file's metadata and the digest of its content."""

    stat: tuple[int, int, int]  # its size and its times of modification and change; while they stay, so does the digest
    content: str


class Hour(NamedTuple):
    """The totals of one hour of events. `rows` differs from `impressions` if rows are aggregated or weighted."""

    rows: int = 0
    impressions: float = 0
    clicks: float = 0
    # The same without the few ads that were clicked most above the average, so that one ad's spike fails no gate.
    calm_impressions: float = 0
    calm_clicks: float = 0


Hours = dict[int, Hour]  # by the hours since the day's midnight


class StoredDay(BaseModel):
    """The totals of one day's stored events, by which the gates compare days without reading them."""

    files: str = ""  # a digest of the stored files' names and sizes
    impressions: int = 0
    clicks: int = 0
    hours: Hours = {}

    @classmethod
    def from_hours(cls, hours: Hours, files: str = "") -> "StoredDay":
        impressions = round(sum(hour.impressions for hour in hours.values()))
        clicks = round(sum(hour.clicks for hour in hours.values()))
        return cls(files=files, impressions=impressions, clicks=clicks, hours=hours)


class Ledger(BaseModel):
    """The record of one event source. A load is one run of `ingest`, or one refresh, that reads some of its files."""

    timezone: str
    mapping_key: str  # a digest of the settings by which files are parsed; if it differs, all are read again
    field_types: dict[str, str] = {}  # the stored type of each feature
    loads: int = 0  # the number of the latest load
    since: int = 0  # the load after which the ledger was last rebuilt, and so forgot its parts
    loaded_after: dict[str, str] = {}  # for each night, the newest night that had run before its first run
    names: dict[str, Sighting] = {}  # by the file's path from the pattern's first wildcard on
    contents: dict[str, Content] = {}  # by the digest of the file's bytes
    days: dict[str, StoredDay] = {}

    @property
    def newest_night(self) -> str:
        return max(self.loaded_after, default="")


def read_ledger(warehouse: Warehouse, name: str = LEDGER) -> Ledger | None:
    return warehouse.storage.read_json(warehouse.path(name), Ledger)
