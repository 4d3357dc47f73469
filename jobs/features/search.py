"""The neighbor search within one block of old ads. A night runs it on Spark's executors.

An ad's scores against the whole block are one row of small counters, to which each of its values
adds its holders: a ready-made row of ones and zeros if it has many, else a short list. No pair of
ads is ever stored, however popular a value is, and every score is exact.
"""

from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray
from scipy import sparse

if TYPE_CHECKING:
    from pyspark import Broadcast

DENSE_SHARE = 1 / 128  # from here on, adding a whole row is faster than visiting the holders
TIE_SAMPLE = 256
BATCH_ADS = 10_000


def search(
    block: "Broadcast[pa.Table]", neighbors: int, max_holders: int, batches: Iterable[pa.RecordBatch]
) -> Iterator[pa.RecordBatch]:
    if len(block.value):
        old = OldAds(block.value, neighbors, max_holders)
        for batch in batches:
            for start in range(0, len(batch), BATCH_ADS):
                yield old.edges(batch.slice(start, BATCH_ADS))


class OldAds:
    def __init__(self, old: pa.Table, neighbors: int, max_holders: int) -> None:
        """`old`, like the batches searched, has `ad_id`, `hash` and `values`, a list without repeats."""
        old = old.sort_by([("hash", "ascending"), ("ad_id", "ascending")])
        self.neighbors = neighbors
        self.ids = old["ad_id"].combine_chunks()
        self.hashes = _mixed(old["hash"].to_numpy().view(np.uint64))
        self.values = pc.unique(pc.list_flatten(old["values"])).sort()
        self.held = self._matrix(old)
        by_value = self.held.tocsc()
        self.holders = np.split(by_value.indices.astype(np.intp), by_value.indptr[1:-1])
        holder_counts = np.diff(by_value.indptr)
        self.is_popular = holder_counts > max_holders
        self.counter = np.min_scalar_type(np.diff(self.held.indptr).max(initial=1))
        common = np.flatnonzero(holder_counts > len(old) * DENSE_SHARE)
        self.rows = dict(zip(common.tolist(), by_value[:, common].T.toarray().astype(self.counter), strict=True))

    def edges(self, ads: pa.RecordBatch) -> pa.RecordBatch:
        held = self._matrix(ads)
        hashes = ads["hash"].to_numpy().view(np.uint64)
        itself = pc.index_in(ads["ad_id"], self.ids).fill_null(-1).to_numpy()
        has_popular = held @ self.is_popular
        scores = np.empty(len(self.ids), self.counter)
        best = np.full((len(ads), self.neighbors), -1)
        for ad in np.flatnonzero(np.diff(held.indptr)).tolist():
            self._score(held.indices[held.indptr[ad] : held.indptr[ad + 1]].tolist(), scores)
            if itself[ad] >= 0:
                scores[itself[ad]] = 0
            found = self._best(scores, hashes[ad], has_popular[ad])
            best[ad, : len(found)] = found

        source, rank = np.nonzero(best >= 0)
        target = best[source, rank]
        shared = held[source].multiply(self.held[target]).tocsr().sorted_indices()
        return pa.record_batch(
            {
                "ad_id": ads["ad_id"].take(source),
                "neighbor_id": self.ids.take(target),
                "rank": (rank + 1).astype(np.int32),
                "score": np.diff(shared.indptr).astype(np.float64),
                "shared": pa.ListArray.from_arrays(shared.indptr.astype(np.int32), self.values.take(shared.indices)),
                "tie": (_mixed(self.hashes[target] ^ hashes[source]) >> 1).astype(np.int64),
            }
        )

    def _score(self, values: list[int], scores: NDArray) -> None:
        scores.fill(0)
        for value in values:
            if (row := self.rows.get(value)) is not None:
                scores += row
            else:
                scores[self.holders[value]] += 1

    def _best(self, scores: NDArray, ad_hash: np.uint64, sample_ties: bool) -> NDArray[np.intp]:
        level = max(int(scores.max()), 1)
        while np.count_nonzero(enough := scores >= level) < self.neighbors and level > 1:
            level -= 1
        candidates = enough.nonzero()[0]
        size = max(TIE_SAMPLE, self.neighbors)
        if sample_ties and len(candidates) > 2 * size:
            # The block is in hash order, so a run from a start that the ad picks is a fair sample.
            start = int(ad_hash) % len(candidates)
            run = candidates.take(np.arange(start, start + size), mode="wrap")
            candidates = np.union1d(run, (scores > level).nonzero()[0])
        ties = _mixed(self.hashes[candidates] ^ ad_hash)
        return candidates[np.lexsort((ties, ~scores[candidates]))[: self.neighbors]]

    def _matrix(self, ads: pa.Table | pa.RecordBatch) -> sparse.csr_array:
        """Ads by the block's values."""
        codes = np.asarray(pc.index_in(pc.list_flatten(ads["values"]), self.values).fill_null(-1))
        owners = np.asarray(pc.list_parent_indices(ads["values"]))
        known = codes >= 0
        cells = (np.ones(known.sum(), bool), (owners[known], codes[known]))
        return sparse.csr_array(cells, shape=(len(ads), len(self.values)))


def _mixed(bits: NDArray) -> NDArray:
    """The SplitMix64 finalizer, on uint64."""
    bits = (bits ^ (bits >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> 27)) * np.uint64(0x94D049BB133111EB)
    return bits ^ (bits >> 31)
