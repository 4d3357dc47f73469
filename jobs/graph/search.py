"""What the weighted search and the paper's search for neighbors have in common.

The earlier ads are those that can be neighbors. A search covers one block of them, and the blocks' results are merged.
"""

from abc import ABC, abstractmethod

import numpy as np
import pandas as pd
import pyarrow as pa

from gme_pipeline.jobs.columns import indices_in, positions_in_groups, ragged_column
from gme_pipeline.jobs.graph.similarity import distinct_values, value_matrix
from gme_pipeline.schemas.sections import Graph
from gme_pipeline.schemas.tables import NEIGHBORS

# Of two edges with the same weight, the one with the lower `tie` ranks first.
CANDIDATE_EDGES = NEIGHBORS.arrow_schema.append(pa.field("tie", pa.int64()))


class Search(ABC):
    """A search for neighbors within one block of earlier ads, which it keeps in the order of their IDs' hashes."""

    def __init__(self, earlier: pa.Table, graph: Graph, seed: int) -> None:
        """Index `earlier`, which has some rows of the table `earlier_ads`."""
        self.graph = graph
        self.seed = seed
        hashes = self.hash_ids(earlier["ad_id"])
        order = hashes.argsort()
        self.hashes = hashes[order]
        self.earlier = earlier.take(order)
        self.ids = self.earlier["ad_id"].combine_chunks()
        self.values = distinct_values(earlier)  # labels of the form `attribute=value`
        self.earlier_values = value_matrix(self.earlier, self.values)  # sparse, [earlier ads, values]

    @abstractmethod
    def edges(self, ads: pa.Table) -> pa.Table:
        """Return the best edges of ads that `Similarity.describe` has described, with the columns `CANDIDATE_EDGES`."""

    def hash_ids(self, ids: pa.ChunkedArray) -> np.ndarray:
        """Return the IDs' seeded hashes. pandas takes the seed as a key of 16 characters."""
        return pd.util.hash_array(ids.to_numpy(), hash_key=f"{self.seed:016}", categorize=False)

    def own_places(self, ads: pa.Table) -> np.ndarray:
        """Return each ad's own row among the earlier ads, or -1 if it is not one of them."""
        return indices_in(ads["ad_id"], self.ids)

    def edge_table(self, ads: pa.Table, source: np.ndarray, target: np.ndarray, weight: np.ndarray) -> pa.Table:
        """Rank candidate edges, and return each ad's best with the columns `CANDIDATE_EDGES`.

        An edge leads from the row `source` of `ads` to the row `target` of the earlier ads.
        """
        tie = self.ties(self.hash_ids(ads["ad_id"])[source], target)
        best, rank = best_edges(source, weight, tie, self.graph.neighbors)
        source = source[best]
        target = target[best]
        shared = (value_matrix(ads, self.values)[source] * self.earlier_values[target]).sorted_indices()
        shared_counts = np.diff(shared.indptr)
        columns = {
            "ad_id": ads["ad_id"].take(source),
            "neighbor_id": self.ids.take(target),
            "rank": rank,
            "score": shared_counts,
            "shared": ragged_column(shared_counts, self.values.take(shared.indices)),
            "weight": weight[best],
            "tie": tie[best],
        }
        return pa.table(columns).cast(CANDIDATE_EDGES)

    def ties(self, ad_hash: np.ndarray, target: np.ndarray) -> np.ndarray:
        """Return a pseudo-random number for each pair, so that ties favor no earlier ad."""
        pair_hashes = pd.util.hash_array(self.hashes[target] ^ ad_hash)
        return (pair_hashes >> 1).astype(np.int64)  # Spark has no unsigned integers


def best_edges(source: np.ndarray, weight: np.ndarray, tie: np.ndarray, most: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the indices of each source's `most` best edges, in order of source and rank, and their ranks."""
    order = np.lexsort((tie, -weight, source))
    rank = positions_in_groups(source[order]) + 1
    is_kept = rank <= most
    return order[is_kept], rank[is_kept]
