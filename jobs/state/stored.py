"""Saving a state as files, and loading it again.

A `Snapshot` lists the files of one version of a state. Its `outlook` is the file of the online model's parameters.
"""

from collections.abc import Iterable, Iterator
from datetime import datetime

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gme_pipeline.jobs.models.loaded import LoadedModel, load_model
from gme_pipeline.jobs.runtime.night import Night
from gme_pipeline.jobs.state.checkpoints import history_digest
from gme_pipeline.jobs.state.online import OnlineModel
from gme_pipeline.jobs.state.online_files import read_online_model, write_parameters, write_weights
from gme_pipeline.jobs.state.record import State
from gme_pipeline.jobs.state.replay import Replayed
from gme_pipeline.jobs.warehouse.feature_store import FeatureStore
from gme_pipeline.jobs.warehouse.states import Checkpoint, Snapshot, StateFolder
from gme_pipeline.schemas.tables import ADS, LIVENESS_COLUMNS

ADS_PER_FILE = 10_000


def save_night(night: Night, folder: StateFolder, replayed: Replayed, ads: Iterable[pa.Table]) -> Snapshot:
    """Write a night's state. Its `ads` come in tables of any size, and are never all in memory."""
    blocks = [folder.write_block(block.combine_chunks()) for block in _whole_blocks(ads)]
    snapshot = _write_snapshot(folder, replayed.online, night.end_of_day, blocks)
    is_active = pc.field("_is_active").is_null() | pc.field("_is_active")
    active_ids = night.dataset(ADS.with_columns(*LIVENESS_COLUMNS)).to_table(["ad_id"], filter=is_active)
    snapshot.listed = folder.write_rows([active_ids])
    # If clicks come late, the checkpoint that the next night continues from lags behind, and has weights of its own.
    checkpoint_file = write_weights(folder, replayed.checkpoint) if replayed.online.pending else snapshot.weights
    history = history_digest(night, replayed.checkpoint_night)
    snapshot.checkpoint = Checkpoint(
        weights=checkpoint_file, night=replayed.checkpoint_night, history=history, reused_ids=replayed.reused_ids
    )
    return snapshot


def save_refresh(folder: StateFolder, state: State, base: Snapshot, changed: np.ndarray) -> Snapshot:
    """Write what differs from the `base`: the blocks of the rows `changed`, and the online model."""
    block_files = dict(enumerate(base.blocks))
    for number in np.unique(changed // ADS_PER_FILE).tolist():
        block_files[number] = folder.write_block(state.ads.slice(number * ADS_PER_FILE, ADS_PER_FILE).combine_chunks())
    return _write_snapshot(folder, state.online, state.as_of, [*block_files.values()])


def _write_snapshot(folder: StateFolder, online: OnlineModel, as_of: datetime, block_files: list[str]) -> Snapshot:
    """Write the online model, and return a snapshot that lists its files and the ads'."""
    return Snapshot(
        ds=folder.ds,
        as_of=as_of,
        model_version=online.model.version,
        attributes=online.attribute_names,
        blocks=block_files,
        outlook=write_parameters(folder, online),
        weights=write_weights(folder, online),
    )


def _whole_blocks(tables: Iterable[pa.Table]) -> Iterator[pa.Table]:
    """Recut tables of any size into blocks of `ADS_PER_FILE` rows. The last may be shorter."""
    buffered = None
    for table in tables:
        buffered = table if buffered is None else pa.concat_tables([buffered, table])
        while len(buffered) >= ADS_PER_FILE:
            yield buffered[:ADS_PER_FILE]
            buffered = buffered[ADS_PER_FILE:]
    if buffered:
        yield buffered


def load_online_model(night: Night, snapshot: Snapshot, model: LoadedModel | None = None) -> OnlineModel:
    """Read a published snapshot's online model. Pass its frozen `model` if that is loaded already."""
    return _online_model_in(night, StateFolder(night.warehouse, snapshot.ds), snapshot, model)


def _online_model_in(
    night: Night, folder: StateFolder, snapshot: Snapshot, model: LoadedModel | None = None
) -> OnlineModel:
    model = model or load_model(night, snapshot.model_version)
    return read_online_model(folder, model, snapshot.outlook, snapshot.weights)


def load_state(night: Night, snapshot: Snapshot, folder: StateFolder | None = None) -> State:
    """Read a snapshot's state from the `folder`, which by default is that of the published state."""
    folder = folder or StateFolder(night.warehouse, snapshot.ds)
    online = _online_model_in(night, folder, snapshot)
    return State(online, pa.concat_tables(folder.blocks(snapshot.blocks)), snapshot.as_of)


def nights_online_model(night: Night, model: LoadedModel) -> OnlineModel | None:
    """Return a published night's online model as it was before any refresh, unless that night has no state."""
    record = FeatureStore(night.warehouse).state([night.ds])
    return load_online_model(night, record.night, model) if record else None
