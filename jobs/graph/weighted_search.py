"""The default graph: an edge's weight is the two ads' similarity times the neighbor's evidence and recency.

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
from gme_pipeline.schemas.settings import Graph

CANDIDATES_PER_NEIGHBOR = 4
# Up to this many vectors, comparing with all of them is as fast as an index.
MOST_COMPARED_VECTORS = 20_000
PROBED_CLUSTERS = 32
TRAINING_VECTORS_PER_CLUSTER = 40
PAIRS_AT_ONCE = 20_000


class WeightedSearch(Search):
    def __init__(self, earlier: pa.Table, graph: Graph, seed: int, builds_index: bool = True) -> None:
        """Building an index of the vectors does not pay for a few ads, so those are compared with every vector."""
        super().__init__(earlier, graph, seed)
        self.trust = self.earlier["evidence"].to_numpy() * self.earlier["recency"].to_numpy()
        trust = self.trust.astype(np.float32)
        holders = (sparse.diags_array(trust) @ self.held).T.tocsr()
        self.is_rare = np.diff(holders.indptr) <= graph.max_holders
        self.holders = _strongest(holders, graph.max_holders)
        self.vectors = vector_matrix(self.earlier)
        self.index = _vector_index(trust[:, None] * self.vectors, builds_index) if self.vectors.size else None

    def edges(self, ads: pa.Table) -> pa.Table:
        held = value_matrix(ads, self.values)
        vectors = vector_matrix(ads)
        source, target = self._candidates(held, vectors)
        is_other = self.own_places(ads)[source] != target
        source = source[is_other]
        target = target[is_other]
        similarity = (held[source].astype(float) * self.held[target]).sum(1)
        for start in range(0, len(source) if self.index else 0, PAIRS_AT_ONCE):
            pairs = slice(start, start + PAIRS_AT_ONCE)
            similarity[pairs] += np.einsum("ij,ij->i", vectors[source[pairs]], self.vectors[target[pairs]])
        weight = similarity * self.trust[target]
        return self.edge_table(ads, source[weight > 0], target[weight > 0], weight[weight > 0])

    def _candidates(self, held: sparse.csr_array, vectors: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return distinct pairs of an ad's row and an earlier ad's."""
        wanted = min(CANDIDATES_PER_NEIGHBOR * self.graph.neighbors, len(self.ids))
        rare = sparse.csr_array(held * self.is_rare)
        rare.eliminate_zeros()
        pairs = [np.zeros(0, np.int64)]
        # The few kept holders of a popular value would crowd out the ads that share a rare value too.
        searches = [held, rare] if rare.nnz < held.nnz else [held]
        for values in (values for values in searches if values.nnz):
            found = sp_matmul_topn(sparse.csr_matrix(values), self.holders, wanted).tocoo()
            pairs.append(found.row.astype(np.int64) * len(self.ids) + found.col)
        if self.index:
            _, nearest = self.index.search(vectors, wanted)
            pairs.append((np.arange(len(vectors))[:, None] * len(self.ids) + nearest)[nearest >= 0])
        return np.divmod(np.unique(np.concatenate(pairs)), len(self.ids))


def _strongest(holders: sparse.csr_array, most: int) -> sparse.csr_matrix:
    """Keep the strongest holders of each value, so that a search's time does not grow with the number of ads."""
    for value in np.flatnonzero(np.diff(holders.indptr) > most):
        strengths = holders.data[holders.indptr[value] : holders.indptr[value + 1]]
        strengths[(-strengths).argsort(stable=True)[most:]] = 0
    holders.eliminate_zeros()
    return sparse.csr_matrix(holders)


def _vector_index(vectors: np.ndarray, builds_index: bool) -> Any:
    import faiss  # here, since most catalogs have no vectors

    count, width = vectors.shape
    index: Any = faiss.IndexFlatIP(width)
    if builds_index and count > MOST_COMPARED_VECTORS:
        index = faiss.IndexIVFFlat(index, width, int(count**0.5), faiss.METRIC_INNER_PRODUCT)
        index.nprobe = PROBED_CLUSTERS
        index.cp.max_points_per_centroid = TRAINING_VECTORS_PER_CLUSTER
        index.train(vectors)
    index.add(vectors)
    return index
