"""The stored states behind `current`: each published night's, and what refreshes have made of it.

Files never change. A night's record lists the files of its state, so writing the record is the commit.
Whoever reads or changes them must hold the lock `STORE`.
"""

import uuid
from collections.abc import Iterable, Iterator
from datetime import datetime
from itertools import chain

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from pydantic import BaseModel, Field
from safetensors import SafetensorError
from safetensors import numpy as safetensors

from gme_pipeline.jobs.errors import PipelineError
from gme_pipeline.jobs.warehouse.files import Warehouse
from gme_pipeline.jobs.warehouse.ledger import Ledger

SCORED = "states"  # the folder of the states as `score` writes them
PUBLISHED = "feature_store/states"  # the folder that `publish` copies them to, and in which refreshes continue them
RECORD = "record.json"
SCORED_SNAPSHOT = "snapshot.json"
REFRESH_FAILURE = "refresh_failure.txt"  # why the last refresh failed, if it did
Stat = tuple[int, int, int]  # a source file's size, and its times of modification and change


def new_name(suffix: str = "") -> str:
    return uuid.uuid4().hex + suffix


class EventFile(BaseModel):
    name: str
    first: int  # the span of its events, in microseconds since 1970
    last: int


class StreamInbox(BaseModel):
    """The impressions, or the clicks, that refreshes have read since the night."""

    ledger: Ledger
    events: list[EventFile] = []  # each event once
    origins: list[str] = []  # the files that map those events to the source files that they came from
    watermark: datetime  # the time up to which the source is taken to be complete
    heard_at: datetime | None = None  # when it last showed a sign of life


class Inbox(BaseModel):
    """What refreshes have read since the night."""

    streams: dict[str, StreamInbox] = {}
    learned_until: datetime | None = None  # the events before it have been counted. Unset: start again from the night.
    labels: str | None = None  # the file of the impressions whose clicks have been counted
    # The whole days that have passed their gates, with their impressions plus clicks. If that sum changes, the day is
    # checked again.
    passed_days: dict[str, int] = {}
    quiet: list[str] = []  # the streams that have gone quiet
    catalogs: dict[str, Stat] = {}  # the catalog's files as they were last read
    later_ads: str | None = None  # the file of the catalog's ads that the night lacks
    is_inherited: bool = False  # from the state that served before, so that the next refresh reads the sources anew

    @property
    def files(self) -> set[str]:
        names = [self.labels, self.later_ads]
        for stream in self.streams.values():
            names += [*stream.origins, *(file.name for file in stream.events)]
        return {*filter(None, names)}


class Checkpoint(BaseModel):
    """The online weights from which a later night may continue."""

    weights: str  # the name of their file
    night: str  # the last night whose impressions the weights have learned
    history: str  # a digest of those impressions and their labels
    # The last day of each reused ad ID's earlier creative. It is kept here to outlast the catalogs that showed it.
    reused_ids: dict[str, str] = {}


class Snapshot(BaseModel):
    """One version of the state, as a night or a refresh left it. It names the files that hold the state."""

    id: str = Field(default_factory=new_name)
    parent: str | None = None  # the ID of the snapshot that a refresh made this one from
    ds: str
    as_of: datetime
    model_version: str
    attributes: list[str] = []  # the model's, in the order of the blocks' `attribute_effects`
    blocks: list[str]  # the files of the ads' rows
    listed: str | None = None  # a night's file of its catalog's active ad IDs, since a rerun may replace the catalog
    outlook: str  # the file of the online model's priors and other shared parameters
    weights: str = ""  # the online model's weights; empty only until a state of format 2 has been migrated
    checkpoint: Checkpoint | None = None  # of a night; its own file stays in the folder that `score` wrote
    serves_trained_vectors: bool = False  # whether `predict --date` takes the old ads' vectors from the model
    changes: str | None = None  # the file of the rows that differ from the parent's
    drops_ads: bool = False  # whether the parent has ads that it lacks
    inbox: Inbox = Inbox()

    @property
    def files(self) -> set[str]:
        names = (*self.blocks, self.outlook, self.weights, self.changes, self.listed)
        return {*filter(None, names)} | self.inbox.files


class Record(BaseModel):
    """A published night's own snapshot, and the latest one that refreshes have made from it."""

    night: Snapshot
    latest: Snapshot


class StateFolder:
    """The folder of one night's state files: by default the published one."""

    def __init__(self, warehouse: Warehouse, ds: str, folder: str | None = None) -> None:
        self.warehouse = warehouse
        self.storage = warehouse.storage
        self.ds = ds
        self.folder = folder or warehouse.partition(PUBLISHED, ds)

    @classmethod
    def scored(cls, warehouse: Warehouse, ds: str) -> "StateFolder":
        """Return the folder of the state that the night's `score` step wrote."""
        return cls(warehouse, ds, warehouse.partition(SCORED, ds))

    def path(self, name: str) -> str:
        return f"{self.folder}/{name}"

    def record(self) -> Record | None:
        return self.storage.read_json(self.path(RECORD), Record)

    def scored_snapshot(self) -> Snapshot | None:
        return self.storage.read_json(self.path(SCORED_SNAPSHOT), Snapshot)

    def commit(self, night: Snapshot, latest: Snapshot, *sources: str) -> None:
        """Commit a new record: copy missing files from the folders `sources`, write it, and delete unlisted files."""
        wanted = night.files | latest.files
        present = set(self.storage.names(self.folder))
        for name in wanted - present:
            paths = [f"{source}/{name}" for source in sources]
            source_path = next(filter(self.storage.exists, paths[:-1]), paths[-1])
            self.storage.install_copy(source_path, self.path(name))
        self.storage.write_text(self.path(RECORD), Record(night=night, latest=latest).model_dump_json())
        for name in present - wanted - {RECORD}:
            self.storage.delete(self.path(name))

    def forget_refreshes(self) -> None:
        """Go back to the night's own snapshot, and delete the files that only refreshes needed."""
        record = self.record()
        if record and record.latest != record.night:
            self.commit(record.night, record.night, self.folder)

    def forget_inbox(self) -> None:
        """Drop the events that refreshes have read. The next one starts again from the night."""
        if record := self.record():
            # `publish` needs the later ads, to carry them over to the next night's state.
            inbox = Inbox(later_ads=record.latest.inbox.later_ads, is_inherited=True)
            self.commit(record.night, record.latest.model_copy(update={"inbox": inbox}), self.folder)

    def write_block(self, rows: pa.Table) -> str:
        """Write a block of ads as an Arrow file, and return its name."""
        name = new_name(".arrow")
        with self.storage.create(self.path(name)) as stream, pa.ipc.new_file(stream, rows.schema) as writer:
            writer.write_table(rows)
        return name

    def blocks(self, names: list[str]) -> Iterator[pa.Table]:
        for name in names:
            try:
                with self.storage.open(self.path(name)) as stream:
                    yield pa.ipc.open_file(stream).read_all()
            except (FileNotFoundError, pa.ArrowInvalid):
                raise self._damage_error(name) from None

    def write_rows(self, parts: Iterable[pa.Table]) -> str:
        """Write one or more tables as a parquet file, in which `gme forget` can find a user, and return its name."""
        name = new_name(".parquet")
        parts = iter(parts)
        first = next(parts)
        # The online model's weights are written this way, and only these two of their columns repeat much.
        options = {"write_statistics": False, "use_dictionary": ["field", "crossed_field"]}
        with self.storage.create(self.path(name)) as stream, pq.ParquetWriter(stream, first.schema, **options) as file:
            for rows in chain([first], parts):
                file.write_table(rows)
        return name

    def rows(self, name: str, columns: list[str]) -> pa.Table:
        try:
            with self.warehouse.parquet(self.path(name)) as file:
                return file.read(columns)
        except (OSError, pa.ArrowInvalid):
            raise self._damage_error(name) from None

    def write_arrays(self, arrays: dict[str, np.ndarray]) -> str:
        name = new_name(".safetensors")
        with self.storage.create(self.path(name)) as stream:
            stream.write(safetensors.save({key: np.array(array, order="C") for key, array in arrays.items()}))
        return name

    def arrays(self, name: str) -> dict[str, np.ndarray]:
        try:
            with self.storage.open(self.path(name)) as stream:
                return safetensors.load(stream.read())
        except (FileNotFoundError, SafetensorError):
            raise self._damage_error(name) from None

    def _damage_error(self, name: str) -> PipelineError:
        return PipelineError(f"{self.path(name)} is missing or damaged. Run `gme run --date {self.ds}`.")
