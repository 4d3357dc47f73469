"""What an executor does with a block of ads. It gets the model by broadcast, and opens no store."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from datetime import datetime
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from scipy.special import expit
from torch import Tensor

from gme_core import Ads
from gme_core.state.steering import Lines, lines_through, typical_logits
from gme_pipeline.jobs.columns import list_column
from gme_pipeline.jobs.models.loaded import LoadedModel
from gme_pipeline.jobs.models.tensors import content_in, positions, tensor_of
from gme_pipeline.jobs.state.opening import NIGHT_HOURS, sources
from gme_pipeline.jobs.state.outlook import Outlook
from gme_pipeline.jobs.state.record import COLUMNS, KEYS, State, ad_rows, hour_of
from gme_pipeline.jobs.steps.score.warming import are_covered, warm_up
from gme_pipeline.schemas.declaration import FLOATS
from gme_pipeline.schemas.tables import COUNT, SMALL, TEXT

if TYPE_CHECKING:
    from pyspark import Broadcast

TALLIES = pa.schema({"used": COUNT, "neighbor_count": SMALL})
STARTS = pa.schema(
    [
        ("ad_id", TEXT),
        ("key", COUNT),  # a hash of all that the row follows from
        *(COLUMNS.field(name) for name in (*Lines._fields, "attributes")),
        ("cold", FLOATS),
        ("cold_logit", pa.float32()),
        ("moved", pa.float32()),  # the length of the warm-up
        *dict.fromkeys(("is_trained", "is_covered"), pa.bool_()).items(),
        *TALLIES,
    ]
)
RESTING = pa.schema([*COLUMNS, KEYS, *TALLIES])
# Spark would take many times longer over their lists than over the bytes of an Arrow stream.
PACKED = pa.schema({"resting": pa.binary(), "not_finite": COUNT, "is_unborn": pa.bool_()})


@dataclass(frozen=True)
class Given:
    model: LoadedModel
    contexts: Tensor
    old_codes: Tensor  # of the ads that may be neighbors, by their places
    old_slots: Tensor
    neighbors: int
    rows_per_ad: int
    labels_lag: bool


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
    cold_logit, shown = torch.zeros(len(ids)), torch.tensor(impressions > 0)
    cold_logit[shown] = typical_logits(core, cold[shown], codes[shown], given.contexts)
    tensors = lines_through(core, vectors, codes, given.contexts)._asdict() | {
        "attributes": codes,
        "cold": cold,
        "cold_logit": cold_logit,
        "moved": (vectors - cold).norm(dim=1),
        "used": used,
    }
    columns = {name: list_column(x.numpy()) if x.ndim == 2 else x.numpy() for name, x in tensors.items()} | {
        "ad_id": ids,
        "key": block["key"],
        "is_trained": is_trained,
        "is_covered": is_trained | are_covered(used.numpy(), impressions, clicks, given.rows_per_ad, given.labels_lag),
        "neighbor_count": (neighbors[: len(ids)] >= 0).sum(1),
    }
    return pa.table(columns).select(STARTS.names).cast(STARTS).append_column("ad", block["ad"])


def lines_in(starts: pa.Table) -> Lines:
    return Lines(*(tensor_of(starts[name]) for name in Lines._fields))


def rested(
    shared: "Broadcast[Outlook]", midnight: datetime, block_ads: int, batches: Iterable[pa.RecordBatch]
) -> Iterator[pa.RecordBatch]:
    """`PACKED` blocks of `RESTING`, from the starts of ads without recent rows, and whether each `is_older`."""
    outlook = shared.value
    for starts in map(pa.table, batches):
        ads, lines = pa.Table.from_struct_array(starts["ad"]), lines_in(starts)
        held, keys = outlook.traits.keyed(outlook.model.vocabulary, ads)
        born, impressions = np.where(starts["is_older"].to_numpy(), -np.inf, np.inf), ads["_impressions"].to_numpy()
        known = {"source": sources(starts["is_trained"].to_numpy(), impressions), "impressions": impressions}
        rows = ad_rows(starts["ad_id"], tensor_of(starts["attributes"]), lines, held, born=born, **known)
        belief = outlook.levels.of_resting(held, born, hour_of(midnight), NIGHT_HOURS)
        level = outlook.mean_level(belief, expit(lines.logit.numpy() + outlook.offset))
        state = State(outlook, rows, midnight).moved(np.arange(len(rows)), level, belief.variance)
        resting = pa.table([*state.ads.columns, keys, *starts.select(TALLIES.names).columns], schema=RESTING)
        for is_unborn in (False, True):
            chosen = np.flatnonzero((born == np.inf) == is_unborn)
            for start in range(0, len(chosen), block_ads):
                block = resting.take(chosen[start : start + block_ads])
                with pa.ipc.new_stream(sink := pa.BufferOutputStream(), RESTING) as stream:
                    stream.write_table(block)
                cells = sink.getvalue().to_pybytes(), State(outlook, block, midnight).not_finite(), is_unborn
                yield pa.record_batch([[cell] for cell in cells], PACKED)
