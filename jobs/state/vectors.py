"""Each ad's vector before the online model moves it. Nights and refreshes make it here, a block of ads at a time.

Codes are the vocabulary's integers for an ad's attribute values. An ad's slot is its row in the model's table of
trained vectors, or -1 if it has none. A vector's typical logit is the network's mean logit for it over the `contexts`.
"""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from torch import Tensor

from gme_core import Ads, Rows
from gme_core.projection import shift_directions, typical_logits
from gme_pipeline.jobs.columns import list_column, positions_in_groups, ragged_column
from gme_pipeline.jobs.models.loaded import LoadedModel
from gme_pipeline.jobs.models.tensors import content_in, old_ids, positions, tensor_of
from gme_pipeline.jobs.runtime.night import Night
from gme_pipeline.jobs.warehouse.files import rows_of_ads
from gme_pipeline.schemas.tables import ADS

# A block holds about this many ads or warm-up rows at most.
BLOCK_ADS = 20_000
BLOCK_ROWS = 200_000


@dataclass(frozen=True)
class VectorMaker:
    """All that it takes to make ads' vectors with one model. It opens no store, so that Spark can broadcast it."""

    model: LoadedModel
    contexts: Tensor
    # The old or trained ads in the night's catalog, which are the neighbors that the generator reads.
    old_ids: pa.Array
    old_codes: Tensor
    old_slots: Tensor

    @classmethod
    def of_night(cls, night: Night, model: LoadedModel, contexts: Tensor) -> "VectorMaker":
        table = ADS.with_fields(night.settings.ads.embedded_attributes)
        old_or_trained_ids = pa.concat_arrays([model.ad_ids, old_ids(night)])
        old_ads = rows_of_ads(night.dataset(table), table.arrow_schema.names, old_or_trained_ids)
        ids = old_ads["ad_id"].combine_chunks()
        codes = torch.from_numpy(model.vocabulary.encode("attribute", old_ads))
        return cls(model, contexts, ids, codes, positions(ids, model.ad_ids))

    def embed(self, ads: pa.Table, warm_up_rows: pa.Table | None = None) -> pa.Table:
        """Return `ads` with the columns that a state is made from, and without their content vectors, such as a text's.

        `ads` are rows of a catalog that have their `_neighbor_ids`.
        An ad starts from its trained vector if it has one, and otherwise from its generated one, warmed up on its rows.
        """
        model = self.model
        core = model.core
        ids = ads["ad_id"].combine_chunks()
        codes = torch.from_numpy(model.vocabulary.encode("attribute", ads))
        slots = positions(ids, model.ad_ids)
        generated = core.generate(self._with_old_neighbors(ads, codes, slots), torch.arange(len(ads)))
        vectors = torch.where(slots[:, None] >= 0, core.ad_vectors[slots], generated)
        warm_up_counts = torch.zeros(len(ads), dtype=torch.int64)
        rows = None
        if warm_up_rows:
            untrained_ids = ids.filter(slots.numpy() < 0)
            rows = warm_up_rows.filter(pc.field("ad_id").isin(untrained_ids))
        if rows:
            rows = rows.sort_by([("ad_id", "ascending"), ("draw", "ascending")])
            warmed, ad, counts = positions(rows["ad_id"], ids).unique(return_inverse=True, return_counts=True)
            impressions = Rows(ad, model.context(rows), tensor_of(rows["label"]).float())
            vectors[warmed] = core.warm_up(vectors[warmed], codes[warmed], impressions)
            warm_up_counts[warmed] = counts

        directions = shift_directions(core, vectors, codes, self.contexts)
        # This is the generated vector's typical logit. It is computed anew only for the ads that start from another.
        prior_logit = directions.logit.clone()
        has_moved = (vectors != generated).any(1)
        prior_logit[has_moved] = typical_logits(core, generated[has_moved], codes[has_moved], self.contexts)
        added = {
            **directions._asdict(),
            "codes": codes,
            "generated": generated,
            "prior_logit": prior_logit,
            "warm_up_rows": warm_up_counts,
            "is_trained": slots >= 0,
            "is_finite": (vectors - generated).isfinite().all(1),
        }
        ads = ads.drop_columns([field.name for field in core.layout.content if field.name in ads.column_names])
        for name, tensor in added.items():
            column = list_column(tensor.numpy()) if tensor.ndim == 2 else [tensor.numpy()]
            ads = ads.append_column(f"_{name}", column)
        return ads

    def _with_old_neighbors(self, ads: pa.Table, codes: Tensor, slots: Tensor) -> Ads:
        """Return the generator's input: the ads, followed by their old neighbors."""
        neighbor_lists = ads["_neighbor_ids"].combine_chunks()
        # These four arrays have an entry for each edge. `rank` is the edge's position in its ad's list.
        ad = pc.list_parent_indices(neighbor_lists).to_numpy()
        rank = positions_in_groups(ad)
        old_row = positions(neighbor_lists.flatten(), self.old_ids).numpy()
        is_old = old_row >= 0
        neighbor_rows, neighbor_index = np.unique(old_row[is_old], return_inverse=True)
        neighbors = np.full((len(ads) + len(neighbor_rows), rank.max(initial=0) + 1), -1, np.int32)
        neighbors[ad[is_old], rank[is_old]] = len(ads) + neighbor_index
        content = content_in(ads, self.model.core.layout.content)
        return Ads(
            torch.cat([codes, self.old_codes[neighbor_rows]]),
            torch.from_numpy(neighbors),
            torch.cat([slots, self.old_slots[neighbor_rows]]),
            torch.cat([content, torch.zeros(len(neighbor_rows), content.shape[1])]),
        )


def with_edges(ads: pa.Table, edges: pa.Table) -> pa.Table:
    """Add each ad's `_neighbor_ids` and `_edge_weights`, best first, from its rows of the table `neighbors`."""
    ad = positions(edges["ad_id"], ads["ad_id"].combine_chunks()).numpy()
    order = np.lexsort((edges["rank"].to_numpy(), ad))
    counts = np.bincount(ad, minlength=len(ads))
    ads = ads.append_column("_neighbor_ids", ragged_column(counts, edges["neighbor_id"].take(order).combine_chunks()))
    return ads.append_column("_edge_weights", ragged_column(counts, edges["weight"].take(order).combine_chunks()))
