"""Taking ads into a state, with their neighbors and generated vectors."""

from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gme_pipeline.jobs.features.catalog import catalog_rows
from gme_pipeline.jobs.features.encoder import with_vectors
from gme_pipeline.jobs.graph.rule import LocalGraph
from gme_pipeline.jobs.runtime.night import Night
from gme_pipeline.jobs.state.record import State, ad_rows, hour_of
from gme_pipeline.jobs.state.vectors import BLOCK_ADS, VectorMaker, with_edges

KEPT = ("source", "impressions", "clicks", "shown", "clicked")  # of an ad that the catalog describes late


class AdAdmitter:
    """It serves one night's state and that state's refreshes."""

    def __init__(self, night: Night, state: State) -> None:
        self.night = night
        self.settings = night.settings
        self.model = state.online.model
        self.contexts = state.online.contexts
        self.midnight = hour_of(night.settings.end_of_day(night.ds))

    def admit(self, state: State, ads: pa.Table, awaits_catalog: bool = False) -> State:
        """`ads` are rows of the catalog, or of the log. Those that the state has get what it lacked of them."""
        if not len(ads):
            return state
        ads = with_vectors(self.settings, ads.sort_by("ad_id"))
        ids = ads["ad_id"].combine_chunks()
        for name in ("_impressions", "_clicks"):
            ads = ads.append_column(name, pa.repeat(0, len(ads)))
        blocks = []
        for start in range(0, len(ads), BLOCK_ADS):
            block = ads.slice(start, BLOCK_ADS)
            block = self._maker.embed(with_edges(block, self._graph.edges(block)))
            awaits = np.full(len(block), awaits_catalog)
            blocks.append(ad_rows(state.online, block, neighbors=block["_neighbor_ids"], awaits_catalog=awaits))
        rows = pa.concat_tables(blocks)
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
        inactive = catalog_rows(self.night, strangers, catalog).filter(~pc.field("_is_active"))
        return rows.filter(~pc.field("ad_id").isin(inactive["ad_id"].combine_chunks()))

    @cached_property
    def _maker(self) -> VectorMaker:
        return VectorMaker.of_night(self.night, self.model, self.contexts)

    @cached_property
    def _graph(self) -> LocalGraph:
        return LocalGraph(self.night)


def rows_to_admit(state: State, catalog: pa.Table) -> pa.Table:
    """The rows of ads that the state does not know, or knows only from the log."""
    return catalog.filter(np.append(state.column("awaits_catalog"), True)[state.places(catalog["ad_id"])])


def first_rows(rows: pa.Table) -> pa.Table:
    return rows.take(pc.index_in(rows["ad_id"].unique(), rows["ad_id"].combine_chunks()))
