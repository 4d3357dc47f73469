"""Taking ads into a state, with their neighbors and generated vectors."""

from functools import cached_property

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import torch
from torch import Tensor

from gme_core import Ads
from gme_core.data import FIRST_CODE, column_offsets
from gme_core.steering import lines_through
from gme_pipeline.jobs.features.catalog import listed
from gme_pipeline.jobs.features.encoder import with_vectors
from gme_pipeline.jobs.features.search import OldAds
from gme_pipeline.jobs.models.tensors import content_in, positions
from gme_pipeline.jobs.runtime.night import Night
from gme_pipeline.jobs.state.record import State, ad_rows, hour_of

KEPT = ("source", "impressions", "clicks", "shown", "clicked")  # of an ad that the catalog describes late


class Newcomers:
    """For one night's state and its refreshes. Neighbors are trained ads, by values that the model knows."""

    def __init__(self, night: Night, state: State) -> None:
        trained = pc.equal(state.ads["source"], "trained").to_numpy().nonzero()[0]
        self.night, self.settings, self.model = night, night.settings, state.online.model
        self.midnight = hour_of(night.settings.end_of_day(night.ds))
        self.old_ids, self.old_codes = (
            state.ads["ad_id"].take(trained).combine_chunks(),
            state.tensor("attributes", trained),
        )

    def admitted(self, state: State, ads: pa.Table, awaits_catalog: bool = False) -> State:
        """`ads` are rows of the catalog, or of the log. Those that the state has get what it lacked of them."""
        if not len(ads):
            return state
        ads = with_vectors(self.settings, ads.sort_by("ad_id"))
        ids, codes = ads["ad_id"].combine_chunks(), torch.from_numpy(self.model.vocabulary.encode("attribute", ads))
        vectors, neighbors = self._generated(ads, codes)
        lines = lines_through(self.model.core, vectors, codes, state.online.contexts)
        given = {"neighbors": neighbors, "awaits_catalog": np.full(len(ids), awaits_catalog)}
        rows = ad_rows(state.online, ads, codes, lines, lines.logit.numpy(), **given)
        place = state.places(ids)
        if len(known := (place >= 0).nonzero()[0]):
            again = rows.take(known)
            anew = {name: again[name].combine_chunks() for name in again.column_names if name not in KEPT}
            state = state.with_values(place[known], **anew)
        return State(state.online, pa.concat_tables([state.ads, rows.filter(place < 0)]), state.as_of)

    def without_inactive(self, state: State, catalog: pa.Table, rows: pa.Table) -> pa.Table:
        """An ad that is shown once more after `ads.active` has ended it does not come back by that."""
        if not self.settings.ads.active:
            return rows
        strangers = rows["ad_id"].filter(state.places(rows["ad_id"]) < 0)
        inactive = listed(self.night, strangers, catalog).filter(~pc.field("_is_active"))
        return rows.filter(~pc.field("ad_id").isin(inactive["ad_id"].combine_chunks()))

    def _generated(self, ads: pa.Table, codes: Tensor) -> tuple[Tensor, pa.Array]:
        ids, graph = ads["ad_id"].combine_chunks(), self.settings.graph
        neighbors, linked = np.full((len(ids), graph.neighbors), -1, np.int32), np.zeros(0, np.int64)
        if len(self.old_ids):
            edges = self._search.edges(self._searchable(ids, codes).to_batches()[0])
            linked, local = np.unique(positions(edges["neighbor_id"], self.old_ids), return_inverse=True)
            neighbors[positions(edges["ad_id"], ids).numpy(), edges["rank"].to_numpy() - 1] = len(ids) + local
        names, content = self.old_ids.take(linked), content_in(ads, self.model.core.layout.content)
        table = Ads(
            torch.cat([codes, self.old_codes[linked]]),
            torch.from_numpy(np.pad(neighbors, ((0, len(linked)), (0, 0)), constant_values=-1)),
            torch.cat([torch.full((len(ids),), -1), self._slots[linked]]),
            torch.cat([content, torch.zeros(len(linked), content.shape[1])]),
        )
        named = _lists(neighbors >= 0, names.take(neighbors[neighbors >= 0] - len(ids)))
        return self.model.core.generate(table, torch.arange(len(ids))), named

    @cached_property
    def _search(self) -> OldAds:
        graph = self.settings.graph
        return OldAds(self._searchable(self.old_ids, self.old_codes), graph.neighbors, graph.max_holders)

    @cached_property
    def _slots(self) -> Tensor:
        return positions(self.old_ids, self.model.ad_ids)

    def _searchable(self, ids: pa.Array, codes: Tensor) -> pa.Table:
        is_value, values = (codes >= FIRST_CODE).numpy(), (codes + column_offsets(self.model.core.layout.attributes))
        hashes = pd.util.hash_array(ids.to_numpy(zero_copy_only=False)).view(np.int64)
        return pa.table({"ad_id": ids, "hash": hashes, "values": _lists(is_value, pa.array(values.numpy()[is_value]))})


def lacking(state: State, catalog: pa.Table) -> pa.Table:
    """The rows of ads that the state does not know, or knows only from the log."""
    return catalog.filter(np.append(state.column("awaits_catalog"), True)[state.places(catalog["ad_id"])])


def first_rows(rows: pa.Table) -> pa.Table:
    return rows.take(pc.index_in(rows["ad_id"].unique(), rows["ad_id"].combine_chunks()))


def _lists(is_held: np.ndarray, values: pa.Array) -> pa.Array:
    return pa.ListArray.from_arrays(np.append(0, is_held.sum(1).cumsum()).astype(np.int32), values)
