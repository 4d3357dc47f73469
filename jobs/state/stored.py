"""A state as files, and back."""

import numpy as np
import pyarrow as pa

from gme_pipeline.jobs.models.loaded import LoadedModel, load_model
from gme_pipeline.jobs.runtime.night import Night
from gme_pipeline.jobs.state.outlook import Outlook
from gme_pipeline.jobs.state.record import State
from gme_pipeline.jobs.warehouse.feature_store import FeatureStore
from gme_pipeline.jobs.warehouse.states import Snapshot, StateFolder

BLOCK_ADS = 10_000


def saved(
    folder: StateFolder, state: State, parent: Snapshot | None = None, changed: np.ndarray | None = None
) -> Snapshot:
    """Writes what differs from the `parent`: the blocks of the rows `changed`, and the outlook."""
    blocks = dict(enumerate(parent.blocks if parent else []))
    for block in np.unique((np.arange(len(state.ads)) if changed is None else changed) // BLOCK_ADS).tolist():
        blocks[block] = folder.write_block(state.ads.slice(block * BLOCK_ADS, BLOCK_ADS).combine_chunks())
    return Snapshot(
        parent=parent.id if parent else None,
        ds=folder.ds,
        as_of=state.as_of,
        model_version=state.outlook.model.version,
        blocks=[*blocks.values()],
        outlook=folder.write_arrays(state.outlook.to_arrays()),
    )


def load_outlook(night: Night, snapshot: Snapshot) -> Outlook:
    arrays = StateFolder(night.warehouse, snapshot.ds).arrays(snapshot.outlook)
    return Outlook.from_arrays(load_model(night, snapshot.model_version), arrays)


def load_state(night: Night, snapshot: Snapshot) -> State:
    ads = pa.concat_tables(StateFolder(night.warehouse, snapshot.ds).blocks(snapshot.blocks))
    return State(load_outlook(night, snapshot), ads, snapshot.as_of)


def nights_outlook(night: Night, model: LoadedModel) -> Outlook | None:
    """Of a published night, before any refresh."""
    record = FeatureStore(night.warehouse).state([night.ds])
    if not record:
        return None
    return Outlook.from_arrays(model, StateFolder(night.warehouse, night.ds).arrays(record.night.outlook))
