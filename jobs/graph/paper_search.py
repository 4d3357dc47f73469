"""The paper's graph: an ad's neighbors are the old ads that share the most attribute values with it.

An ad's scores against the whole block are one row of small counters, to which each of its values adds its holders.
No pair of ads is ever stored, however popular a value is, and every score is exact.
"""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gme_pipeline.jobs.graph.search import Search
from gme_pipeline.jobs.graph.similarity import value_matrix
from gme_pipeline.schemas.settings import Graph

DENSE_SHARE = 1 / 128  # from here on, adding a whole row of ones and zeros is faster than visiting the holders
TIE_SAMPLE = 256


class PaperSearch(Search):
    def __init__(self, earlier: pa.Table, graph: Graph, seed: int) -> None:
        super().__init__(earlier, graph, seed)
        by_value = self.held.astype(bool).tocsc()
        self.holders = np.split(by_value.indices.astype(np.intp), by_value.indptr[1:-1])
        holder_counts = np.diff(by_value.indptr)
        self.is_popular = holder_counts > graph.max_holders
        self.counter = np.min_scalar_type(np.diff(self.held.indptr).max(initial=1))
        common = np.flatnonzero(holder_counts > len(earlier) * DENSE_SHARE)
        self.rows = dict(zip(common.tolist(), by_value[:, common].T.toarray().astype(self.counter), strict=True))

    def edges(self, ads: pa.Table) -> pa.Table:
        """An edge's weight is the share of the ad's values that the neighbor has too."""
        held = value_matrix(ads, self.values)
        hashes = self.hash_ids(ads["ad_id"])
        own_places = self.own_places(ads)
        has_popular = held @ self.is_popular > 0
        scores = np.empty(len(self.ids), self.counter)
        best = np.zeros((len(ads), self.graph.neighbors), np.intp)
        best_scores = np.zeros(best.shape)
        for ad in np.flatnonzero(np.diff(held.indptr)).tolist():
            self._score(held.indices[held.indptr[ad] : held.indptr[ad + 1]].tolist(), scores)
            if own_places[ad] >= 0:
                scores[own_places[ad]] = 0
            found = self._best(scores, hashes[ad], has_popular[ad])
            best[ad, : len(found)] = found
            best_scores[ad, : len(found)] = scores[found]
        source, rank = best_scores.nonzero()
        weight = best_scores[source, rank] / pc.list_value_length(ads["values"]).to_numpy()[source]
        return self.edge_table(ads, source, best[source, rank], weight)

    def _score(self, values: list[int], scores: np.ndarray) -> None:
        scores.fill(0)
        for value in values:
            if (row := self.rows.get(value)) is not None:
                scores += row
            else:
                scores[self.holders[value]] += 1

    def _best(self, scores: np.ndarray, ad_hash: np.ndarray, sample_ties: bool) -> np.ndarray:
        neighbors = self.graph.neighbors
        lowest = max(int(scores.max()), 1)
        while np.count_nonzero(is_high := scores >= lowest) < neighbors and lowest > 1:
            lowest -= 1
        candidates = is_high.nonzero()[0]
        size = max(TIE_SAMPLE, neighbors)
        if sample_ties and len(candidates) > 2 * size:
            # The block is in hash order, so a run from a start that the ad picks is a fair sample.
            start = int(ad_hash) % len(candidates)
            run = candidates.take(np.arange(start, start + size), mode="wrap")
            candidates = np.union1d(run, (scores > lowest).nonzero()[0])
        return candidates[np.lexsort((self.ties(ad_hash, candidates), ~scores[candidates]))[:neighbors]]
