"""What an executor does with a block of ads. It gets the model by broadcast, and opens no store."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from datetime import datetime
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from torch import Tensor

from gme_core import Ads
from gme_core.steering import Lines, lines_through, typical_logits
from gme_pipeline.jobs.columns import list_column
from gme_pipeline.jobs.models.loaded import LoadedModel
from gme_pipeline.jobs.models.tensors import content_in, positions, tensor_of
from gme_pipeline.jobs.state.online import OnlineModel
from gme_pipeline.jobs.state.opening import is_active, state_of
from gme_pipeline.jobs.state.record import COLUMNS, State
from gme_pipeline.jobs.steps.score.warming import Coverage, warm_up
from gme_pipeline.schemas.tables import COUNT, SMALL, TEXT

if TYPE_CHECKING:
    from pyspark import Broadcast

TALLIES = pa.schema({"used": COUNT, "neighbor_count": SMALL})
STARTS = pa.schema(
    [
        ("ad_id", TEXT),
        ("key", COUNT),  # a hash of all that the row follows from
        *(COLUMNS.field(name) for name in (*Lines._fields, "attributes")),
        *map(COLUMNS.field, ("generated", "prior_logit")),
        *dict.fromkeys(("is_trained", "is_covered", "is_finite"), pa.bool_()).items(),
        *TALLIES,
    ]
)
STATES = pa.schema([*COLUMNS, *TALLIES])
# Spark would take many times longer over their lists than over the bytes of an Arrow stream.
PACKED = pa.schema({"block": pa.binary(), "not_finite": COUNT, "is_active": pa.bool_()})


@dataclass(frozen=True)
class Given:
    model: LoadedModel
    contexts: Tensor
    old_codes: Tensor  # of the ads that may be neighbors, by their places
    old_slots: Tensor
    neighbors: int
    coverage: Coverage


def started(shared: "Broadcast[Given]", block: pa.Table, rows: pa.Table) -> pa.Table:
    """`STARTS`, and as it came the struct `ad`. `rows` has the block's warm-up rows, as the struct `row`."""
    given, block = shared.value, block.sort_by("ad_id")
    model, core, ads = given.model, given.model.core, pa.Table.from_struct_array(block["ad"])
    ids, everyone = block["ad_id"].combine_chunks(), torch.arange(len(block))
    codes, slots = torch.from_numpy(model.vocabulary.encode("attribute", ads)), positions(ids, model.ad_ids)
    edges = block["edges"].combine_chunks()  # each is a place times the number of neighbors, plus a rank from 0
    place, rank = np.divmod(edges.flatten().to_numpy(), given.neighbors)
    linked, local = np.unique(place, return_inverse=True)
    neighbors = np.full((len(ids) + len(linked), given.neighbors), -1, np.int32)
    neighbors[pc.list_parent_indices(edges).to_numpy(), rank] = len(ids) + local
    content = content_in(ads, core.layout.content)
    graph = Ads(
        torch.cat([codes, given.old_codes[linked]]),
        torch.from_numpy(neighbors),
        torch.cat([slots, given.old_slots[linked]]),
        torch.cat([content, torch.zeros(len(linked), content.shape[1])]),
    )
    cold, is_trained = core.generate(graph, everyone), (slots >= 0).numpy()

    vectors, used = torch.where(slots[:, None] >= 0, core.ad_vectors[slots], cold), torch.zeros_like(everyone)
    if len(rows):
        rows = pa.Table.from_struct_array(rows["row"])
        rows = rows.append_column("_row", pa.array(ad := positions(rows["ad_id"], ids).numpy())).filter(~is_trained[ad])
    if len(rows):
        warm_up(model, vectors, codes, used, rows.sort_by([("_row", "ascending"), ("draw", "ascending")]))
    impressions, clicks = ads["_impressions"].to_numpy(), ads["_clicks"].to_numpy()
    lines = lines_through(core, vectors, codes, given.contexts)
    prior_logit = lines.logit.clone()
    has_moved = (vectors != cold).any(1)
    prior_logit[has_moved] = typical_logits(core, cold[has_moved], codes[has_moved], given.contexts)
    tensors = lines._asdict() | {
        "attributes": codes,
        "generated": cold,
        "prior_logit": prior_logit,
        "is_finite": (vectors - cold).isfinite().all(1),
        "used": used,
    }
    columns = {name: list_column(x.numpy()) if x.ndim == 2 else x.numpy() for name, x in tensors.items()} | {
        "ad_id": ids,
        "key": block["key"],
        "is_trained": is_trained,
        "is_covered": is_trained | given.coverage.holds(ids, used.numpy(), impressions, clicks),
        "neighbor_count": (neighbors[: len(ids)] >= 0).sum(1),
    }
    return pa.table(columns).select(STARTS.names).cast(STARTS).append_column("ad", block["ad"])


def packed_states(
    shared: "Broadcast[OnlineModel]", midnight: datetime, block_ads: int, batches: Iterable[pa.RecordBatch]
) -> Iterator[pa.RecordBatch]:
    """Turn the ads' starts into `PACKED` blocks of `STATES`."""
    for starts in map(pa.table, batches):
        ads = pa.Table.from_struct_array(starts["ad"])
        lines = Lines(*(tensor_of(starts[name]) for name in Lines._fields))
        codes = tensor_of(starts["attributes"])
        state = state_of(shared.value, midnight, ads, codes, lines, starts)
        rows = pa.table([*state.ads.columns, *starts.select(TALLIES.names).columns], schema=STATES)
        activity = is_active(state)
        for are_active in (False, True):
            chosen = np.flatnonzero(activity == are_active)
            for start in range(0, len(chosen), block_ads):
                block = rows.take(chosen[start : start + block_ads])
                with pa.ipc.new_stream(sink := pa.BufferOutputStream(), STATES) as stream:
                    stream.write_table(block)
                cells = sink.getvalue().to_pybytes(), State(state.online, block, midnight).not_finite(), are_active
                yield pa.record_batch([[cell] for cell in cells], PACKED)
