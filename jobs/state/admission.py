"""Adding ads to a state, with their neighbors and generated vectors."""

from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gme_pipeline.jobs.days import hour_of
from gme_pipeline.jobs.features.catalog import catalog_rows
from gme_pipeline.jobs.features.encoder import with_vectors
from gme_pipeline.jobs.graph.rule import GraphRule, LocalGraph, earlier_ads_of
from gme_pipeline.jobs.runtime.night import Night
from gme_pipeline.jobs.state.record import State, ad_rows
from gme_pipeline.jobs.state.vectors import BLOCK_ADS, VectorMaker, with_edges

# The columns that an ad keeps when the catalog describes it only after the log has shown it.
KEPT = ("source", "impressions", "clicks", "shown", "clicked")


class AdAdmitter:
    """An admitter adds new ads to one night's state, and to the states that refreshes make from it."""

    def __init__(self, night: Night, state: State) -> None:
        self.night = night
        self.settings = night.settings
        self.model = state.online.model
        self.contexts = state.online.contexts
        self.midnight = hour_of(night.end_of_day)

    def admit(self, state: State, ads: pa.Table, awaits_catalog: bool = False) -> State:
        """Return the state with these `ads`, which are rows of the catalog or of the log.

        An ad that the state already has is described anew, and keeps only its columns `KEPT`.
        `awaits_catalog` marks ads that only the log has shown so far, so that the catalog may describe them later.
        """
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
        new_rows = pa.concat_tables(blocks)
        state_rows = state.rows_of(ids)
        known_indices = (state_rows >= 0).nonzero()[0]
        if len(known_indices):
            redescribed = new_rows.take(known_indices)
            replaced = {
                name: redescribed[name].combine_chunks() for name in redescribed.column_names if name not in KEPT
            }
            state = state.with_values(state_rows[known_indices], **replaced)
        return State(state.online, pa.concat_tables([state.ads, new_rows.filter(state_rows < 0)]), state.as_of)

    def without_inactive(self, state: State, catalog: pa.Table, rows: pa.Table) -> pa.Table:
        """Drop the rows of ads that `ads.active` has ended, so that one more impression does not bring an ad back."""
        if not self.settings.ads.active:
            return rows
        unknown_ids = rows["ad_id"].filter(state.rows_of(rows["ad_id"]) < 0)
        inactive = catalog_rows(self.night, unknown_ids, catalog).filter(~pc.field("_is_active"))
        return rows.filter(~pc.field("ad_id").isin(inactive["ad_id"].combine_chunks()))

    @cached_property
    def _maker(self) -> VectorMaker:
        return VectorMaker.of_night(self.night, self.model, self.contexts)

    @cached_property
    def _graph(self) -> LocalGraph:
        return LocalGraph(GraphRule.of_night(self.night), earlier_ads_of(self.night))


def rows_to_admit(state: State, catalog: pa.Table) -> pa.Table:
    """Return the catalog's rows of the ads that the state does not know, or knows only from the log."""
    is_wanted = np.append(state.column("awaits_catalog"), True)  # an unknown ad's row of -1 picks the last entry
    return catalog.filter(is_wanted[state.rows_of(catalog["ad_id"])])


def first_rows(rows: pa.Table) -> pa.Table:
    """Return the first row of each ad."""
    return rows.take(pc.index_in(rows["ad_id"].unique(), rows["ad_id"].combine_chunks()))
