"""The paper's graph: an ad's neighbors are the old ads that share the most attribute values with it.

An ad's scores against a whole block of old ads are one row of small counters. Each of the ad's values adds 1 for every
ad in that value's posting list. No pair of ads is ever stored, however popular a value is, and every score is exact.
"""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gme_pipeline.jobs.graph.search import Search
from gme_pipeline.jobs.graph.similarity import value_matrix
from gme_pipeline.schemas.sections import Graph

# For a value that more than this share of the ads hold, adding a dense row is faster than visiting its posting list.
DENSE_SHARE = 1 / 128
# For an ad with a popular value, ties are broken within a sample of this many candidates.
TIE_SAMPLE = 256


class PaperSearch(Search):
    """An exact search of one block of old ads for those that share the most values with an ad."""

    def __init__(self, earlier: pa.Table, graph: Graph, seed: int) -> None:
        super().__init__(earlier, graph, seed)
        by_value = self.earlier_values.astype(bool).tocsc()
        self.posting_lists = np.split(by_value.indices.astype(np.intp), by_value.indptr[1:-1])
        ads_per_value = np.diff(by_value.indptr)
        self.is_popular = ads_per_value > graph.max_holders
        highest_score = np.diff(self.earlier_values.indptr).max(initial=1)  # the most values that any old ad holds
        self.score_type = np.min_scalar_type(highest_score)
        common = np.flatnonzero(ads_per_value > len(earlier) * DENSE_SHARE)
        dense_rows = by_value[:, common].T.toarray().astype(self.score_type)
        self.dense_rows = dict(zip(common.tolist(), dense_rows, strict=True))

    def edges(self, ads: pa.Table) -> pa.Table:
        """Return each ad's best edges, weighted by the share of the ad's values that the neighbor has too."""
        ad_values = value_matrix(ads, self.values)
        hashes = self.hash_ids(ads["ad_id"])
        own_rows = self.own_places(ads)
        has_popular = ad_values @ self.is_popular > 0
        scores = np.empty(len(self.ids), self.score_type)
        best = np.zeros((len(ads), self.graph.neighbors), np.intp)
        best_scores = np.zeros(best.shape)
        ads_with_values = np.flatnonzero(np.diff(ad_values.indptr)).tolist()
        for ad in ads_with_values:
            values = ad_values.indices[ad_values.indptr[ad] : ad_values.indptr[ad + 1]]
            self._count_shared_values(values.tolist(), scores)
            if own_rows[ad] >= 0:  # an ad is not its own neighbor
                scores[own_rows[ad]] = 0
            neighbors = self._best_neighbors(scores, hashes[ad], has_popular[ad])
            best[ad, : len(neighbors)] = neighbors
            best_scores[ad, : len(neighbors)] = scores[neighbors]
        source, rank = best_scores.nonzero()
        weight = best_scores[source, rank] / pc.list_value_length(ads["values"]).to_numpy()[source]
        return self.edge_table(ads, source, best[source, rank], weight)

    def _count_shared_values(self, values: list[int], scores: np.ndarray) -> None:
        """Overwrite `scores` with the number of these values that each old ad holds."""
        scores.fill(0)
        for value in values:
            row = self.dense_rows.get(value)
            if row is not None:
                scores += row
            else:
                scores[self.posting_lists[value]] += 1

    def _best_neighbors(self, scores: np.ndarray, ad_hash: np.ndarray, sample_ties: bool) -> np.ndarray:
        """Return the rows of the old ads with the highest positive scores, best first."""
        wanted = self.graph.neighbors
        cutoff_score = max(int(scores.max()), 1)
        is_high = scores >= cutoff_score
        while np.count_nonzero(is_high) < wanted and cutoff_score > 1:
            cutoff_score -= 1
            is_high = scores >= cutoff_score
        candidates = is_high.nonzero()[0]
        sample_size = max(TIE_SAMPLE, wanted)
        if sample_ties and len(candidates) > 2 * sample_size:
            # The block is in hash order, so a run from a start that the ad picks is a fair sample.
            start = int(ad_hash) % len(candidates)
            run = candidates.take(np.arange(start, start + sample_size), mode="wrap")
            # Only the ties at the cutoff are sampled. Every ad with a higher score stays.
            candidates = np.union1d(run, (scores > cutoff_score).nonzero()[0])
        # The scores are unsigned, so it takes `~` and not `-` to sort the highest first.
        order = np.lexsort((self.ties(ad_hash, candidates), ~scores[candidates]))
        return candidates[order[:wanted]]
