"""The default graph: an edge's weight is the two ads' similarity times the neighbor's evidence and recency.

The earlier ads are those that can be neighbors. An ad's evidence grows with its impressions, and its recency decays
with the time since it was last shown.

An inverted index proposes candidates by their attribute values, and Faiss by their vectors.
The candidates are then weighed exactly.
"""

from typing import Any

import numpy as np
import pyarrow as pa
from scipy import sparse
from sparse_dot_topn import sp_matmul_topn

from gme_pipeline.jobs.graph.search import Search
from gme_pipeline.jobs.graph.similarity import value_matrix, vector_matrix
from gme_pipeline.schemas.sections import Graph

CANDIDATES_PER_NEIGHBOR = 4
PAIRS_AT_ONCE = 20_000


class WeightedSearch(Search):
    """A search of one block of earlier ads for each ad's heaviest edges."""

    def __init__(self, earlier: pa.Table, graph: Graph, seed: int) -> None:
        """Index a block of earlier ads."""
        super().__init__(earlier, graph, seed)
        self.neighbor_weights = self.earlier["evidence"].to_numpy() * self.earlier["recency"].to_numpy()
        neighbor_weights = self.neighbor_weights.astype(np.float32)
        posting_lists = (sparse.diags_array(neighbor_weights) @ self.earlier_values).T.tocsr()
        self.is_rare = np.diff(posting_lists.indptr) <= graph.max_holders  # that setting caps a posting list's length
        self.posting_lists = _truncate_posting_lists(posting_lists, graph.max_holders)
        self.vectors = vector_matrix(self.earlier)
        self.index = _vector_index(neighbor_weights[:, None] * self.vectors) if self.vectors.size else None

    def edges(self, ads: pa.Table) -> pa.Table:
        ad_values = value_matrix(ads, self.values)
        vectors = vector_matrix(ads)
        source, target = self._candidates(ad_values, vectors)
        is_other = self.own_places(ads)[source] != target  # an ad is not its own neighbor
        source = source[is_other]
        target = target[is_other]
        similarity = (ad_values[source].astype(float) * self.earlier_values[target]).sum(1)
        if self.index:
            for start in range(0, len(source), PAIRS_AT_ONCE):
                pairs = slice(start, start + PAIRS_AT_ONCE)
                similarity[pairs] += np.einsum("ij,ij->i", vectors[source[pairs]], self.vectors[target[pairs]])
        weight = similarity * self.neighbor_weights[target]
        is_edge = weight > 0
        return self.edge_table(ads, source[is_edge], target[is_edge], weight[is_edge])

    def _candidates(self, ad_values: sparse.csr_array, vectors: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the candidate edges as two arrays: rows of the ads, and rows of the earlier ads. No pair repeats."""
        wanted = min(CANDIDATES_PER_NEIGHBOR * self.graph.neighbors, len(self.ids))
        rare = sparse.csr_array(ad_values * self.is_rare)
        rare.eliminate_zeros()
        pairs = [np.zeros(0, np.int64)]  # a pair is one number: the ad's row * len(self.ids) + the earlier ad's row
        # The rare values get a search of their own. Otherwise the few ads that are kept for a popular value
        # would crowd out the ads that share a rare value too.
        queries = [ad_values, rare] if rare.nnz < ad_values.nnz else [ad_values]
        for values in queries:
            if not values.nnz:
                continue
            found = sp_matmul_topn(sparse.csr_matrix(values), self.posting_lists, wanted).tocoo()
            pairs.append(found.row.astype(np.int64) * len(self.ids) + found.col)
        if self.index:
            _, nearest = self.index.search(vectors, wanted)
            nearest_pairs = np.arange(len(vectors))[:, None] * len(self.ids) + nearest
            pairs.append(nearest_pairs[nearest >= 0])
        return np.divmod(np.unique(np.concatenate(pairs)), len(self.ids))


def _truncate_posting_lists(posting_lists: sparse.csr_array, most: int) -> sparse.csr_matrix:
    """Keep the `most` strongest ads of each posting list, so that a search's time does not grow with the catalog."""
    for value in np.flatnonzero(np.diff(posting_lists.indptr) > most):
        strengths = posting_lists.data[posting_lists.indptr[value] : posting_lists.indptr[value + 1]]
        strengths[(-strengths).argsort(stable=True)[most:]] = 0
    posting_lists.eliminate_zeros()
    return sparse.csr_matrix(posting_lists)


def _vector_index(vectors: np.ndarray) -> Any:
    """Return an exact Faiss index. Within one block, an approximate one saves little time and misses neighbors."""
    import faiss  # here, since most catalogs have no vectors

    index = faiss.IndexFlatIP(vectors.shape[1])
    index.add(vectors)
    return index
