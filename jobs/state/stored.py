"""A state as files, and back."""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gme_pipeline.jobs.models.loaded import LoadedModel, load_model
from gme_pipeline.jobs.runtime.night import Night
from gme_pipeline.jobs.state.outlook import Outlook
from gme_pipeline.jobs.state.record import COLUMNS, KEYS, State
from gme_pipeline.jobs.state.traits import FIRST_FIELD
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


def saved_with_rest(folder: StateFolder, state: State, rest: Iterable[pa.Table]) -> Snapshot:
    """Of a night whose other ads, with their `KEYS`, are never all in memory."""
    snapshot = saved(folder, replace(state, ads=state.ads[: (whole := len(state.ads) // BLOCK_ADS * BLOCK_ADS)]))
    pending = state.ads[whole:].append_column(KEYS, pa.nulls(len(state.ads) - whole, KEYS.type))
    for ads in rest:
        pending = pa.concat_tables([pending, ads])
        while len(pending) >= BLOCK_ADS:
            snapshot.blocks.append(folder.write_block(pending[:BLOCK_ADS].combine_chunks()))
            pending = pending[BLOCK_ADS:]
    snapshot.blocks += [folder.write_block(ads.combine_chunks()) for ads in filter(len, [pending])]
    return snapshot


def load_outlook(night: Night, snapshot: Snapshot) -> Outlook:
    arrays = StateFolder(night.warehouse, snapshot.ds).arrays(snapshot.outlook)
    return Outlook.from_arrays(load_model(night, snapshot.model_version), arrays)


def load_state(night: Night, snapshot: Snapshot) -> State:
    blocks = [*StateFolder(night.warehouse, snapshot.ds).blocks(snapshot.blocks)]
    ads = pa.concat_tables(block.select(COLUMNS.names) for block in blocks)
    state = State(load_outlook(night, snapshot), ads, snapshot.as_of)
    keys = [pc.list_flatten(block[KEYS.name]).to_numpy() for block in blocks if KEYS.name in block.column_names]
    return _with_own_effects(state, np.concatenate(keys).view(np.uint64)) if keys else state


def _with_own_effects(state: State, keys: np.ndarray) -> State:
    """Executors cannot number the values that no shown ad holds, so they leave their `keys`."""
    outlook, held = state.outlook, state.ads["traits"].combine_chunks()
    effects = np.array(held.flatten())
    is_unknown = (effects >= FIRST_FIELD) & (effects < outlook.traits.first_value)
    traits, effects[is_unknown] = outlook.traits.with_keys(keys, effects[is_unknown] - FIRST_FIELD)
    levels = outlook.levels.widened(traits.variances[traits.kinds[len(outlook.traits.keys) :]], len(state.ads))
    ads = state.ads.set_column(
        COLUMNS.get_field_index("traits"), "traits", pa.ListArray.from_arrays(held.offsets, effects)
    )
    return State(replace(outlook, traits=traits, levels=levels), ads, state.as_of)


def nights_outlook(night: Night, model: LoadedModel) -> Outlook | None:
    """Of a published night, before any refresh."""
    record = FeatureStore(night.warehouse).state([night.ds])
    if not record:
        return None
    return Outlook.from_arrays(model, StateFolder(night.warehouse, night.ds).arrays(record.night.outlook))
