"""The table `history`, whose last row for each live ad is that of `current`. Its writer holds the lock `STORE`."""

from datetime import datetime, timedelta

import pyarrow as pa
from pydantic import BaseModel

from gme_pipeline.jobs.warehouse.files import Warehouse
from gme_pipeline.jobs.warehouse.states import PUBLISHED, Snapshot, StateFolder, new_name
from gme_pipeline.schemas.tables import HISTORY


class Newest(BaseModel):
    snapshot: str
    as_of: datetime  # of any row


def history_rows(ads: pa.Table, model_version: str) -> pa.Table:
    return ads.append_column("model_version", pa.repeat(model_version, len(ads))).select(HISTORY.arrow_schema.names)


def keep_history(warehouse: Warehouse, snapshot: Snapshot) -> None:
    """Of a night, all of its rows; of a refresh, those that it changed."""
    folder, name = StateFolder(warehouse, snapshot.ds), f"refresh-{snapshot.id}"
    if not snapshot.parent:
        _keep_whole(warehouse, snapshot, "night", snapshot.as_of)
    elif snapshot.changes and not warehouse.storage.exists(_path(warehouse, snapshot, name)):
        warehouse.storage.install_copy(folder.path(snapshot.changes), _path(warehouse, snapshot, name))


def end_history_with(warehouse: Warehouse, snapshot: Snapshot) -> None:
    """If `current` goes back to before rows that it has had, all its rows are kept again, dated just after those."""
    marker, as_of = warehouse.path(PUBLISHED, "history.json"), snapshot.as_of
    try:
        newest = Newest.model_validate_json(warehouse.storage.read_text(marker) or "")
    except ValueError:
        newest = Newest(snapshot="", as_of=as_of)
    if newest.snapshot == snapshot.id:
        return
    if snapshot.parent:
        keep_history(warehouse, snapshot)
    if newest.as_of > as_of and newest.snapshot != snapshot.parent:
        as_of = newest.as_of + timedelta(microseconds=1)
        _keep_whole(warehouse, snapshot, f"reset-{as_of:%Y%m%dT%H%M%S%f}", as_of)
    warehouse.storage.write_text(marker, Newest(snapshot=snapshot.id, as_of=max(as_of, newest.as_of)).model_dump_json())


def _keep_whole(warehouse: Warehouse, snapshot: Snapshot, name: str, as_of: datetime) -> None:
    folder = StateFolder(warehouse, snapshot.ds)
    blocks = (
        x.drop_columns("as_of").append_column("as_of", pa.repeat(as_of, len(x))) for x in folder.blocks(snapshot.blocks)
    )
    warehouse.write(
        HISTORY, draft := folder.path(new_name()), (history_rows(x, snapshot.model_version) for x in blocks)
    )
    warehouse.storage.move(draft, _path(warehouse, snapshot, name))


def _path(warehouse: Warehouse, snapshot: Snapshot, name: str) -> str:
    return f"{warehouse.partition(HISTORY.name, snapshot.ds)}/{name}.parquet"
