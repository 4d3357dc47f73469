"""The values that make ads siblings. Every value counts, also one that no old ad holds."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from scipy import sparse

from gme_pipeline.jobs.features.vocabulary import Vocabulary

EVERYONE, IS_TRAINED, POPULARITY, FIRST_FIELD = range(4)


def kinds_of(vocabulary: Vocabulary) -> list[tuple[str, bool]]:
    """Each attribute counts as a whole, and a text or list by its single values too."""
    ways = {"number": (), "category": (True,)}
    return [(each.name, way) for each in vocabulary.fields("attribute") for way in ways.get(each.type, (False, True))]


def values_of(ads: pa.Table, name: str, is_whole: bool) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The ad, the hash and the weight of each value. An ad's weights have length 1."""
    column = ads[name].combine_chunks() if name in ads.column_names else pa.nulls(len(ads), pa.string())
    if pa.types.is_list(column.type) and not is_whole:
        ad, values = pc.list_parent_indices(column), column.flatten()
    else:
        column = pc.binary_join(column, " ") if pa.types.is_list(column.type) else column
        ad, values = pc.indices_nonzero(column.is_valid()), column.drop_null()
    owner = ad.to_numpy().astype(np.int64)
    hashes = pd.util.hash_array(values.to_numpy(zero_copy_only=False), categorize=False)
    return owner, hashes, np.bincount(owner)[owner] ** -0.5


@dataclass(frozen=True)
class Traits:
    """Numbers the effects: three that all ads may have, one for each kind's unknown values, then the values'."""

    variances: np.ndarray  # of a value of each kind. A kind that predicts nothing has 0, and no effects.
    keys: np.ndarray
    kinds: np.ndarray  # of each key

    @property
    def first_value(self) -> int:
        return FIRST_FIELD + len(self.variances)

    def including(self, vocabulary: Vocabulary, ads: pa.Table) -> "Traits":
        keys, kinds = [self.keys], [self.kinds]
        for kind, _, held, _ in self._held(vocabulary, ads):
            keys.append(np.unique(held[self._index.get_indexer(held) < 0]))
            kinds.append(np.full(len(keys[-1]), kind, np.int32))
        return replace(self, keys=np.concatenate(keys), kinds=np.concatenate(kinds))

    def with_keys(self, keys: np.ndarray, kinds: np.ndarray) -> tuple["Traits", np.ndarray]:
        """Also the effect of each."""
        place, distinct = pd.factorize(np.append(self.keys, keys))
        all_kinds = np.empty(len(distinct), np.int32)
        all_kinds[place] = np.append(self.kinds, kinds)
        return replace(self, keys=distinct, kinds=all_kinds), self.first_value + place[len(self.keys) :]

    def of(self, vocabulary: Vocabulary, ads: pa.Table) -> sparse.csr_array:
        """[ads, effects]"""
        return self.keyed(vocabulary, ads)[0]

    def keyed(self, vocabulary: Vocabulary, ads: pa.Table) -> tuple[sparse.csr_array, pa.Array]:
        """Also each ad's keys of the values that have no effect of their own yet, in the order of its entries."""
        none = np.zeros(0, np.int32)
        parts = [(none, none.astype(np.uint64), none, none)]
        parts += [(ad, held, weight, np.full(len(ad), kind)) for kind, ad, held, weight in self._held(vocabulary, ads)]
        ad, held, weight, kind = map(np.concatenate, zip(*parts, strict=True))
        place = self._index.get_indexer(held)
        owner, keys = ad[place < 0], held[place < 0].view(np.int64)
        unknown = pa.ListArray.from_arrays(_ends(owner, len(ads)).astype(np.int32), keys[owner.argsort(stable=True)])
        effect = np.append(
            np.full(len(ads), EVERYONE), np.where(place < 0, FIRST_FIELD + kind, self.first_value + place)
        )
        ad, weight = np.append(np.arange(len(ads)), ad), np.append(np.ones(len(ads)), weight)
        order, shape = ad.argsort(stable=True), (len(ads), self.first_value + len(self.keys))
        return sparse.csr_array((weight[order], effect[order], _ends(ad, len(ads))), shape), unknown

    def _held(self, vocabulary: Vocabulary, ads: pa.Table) -> Iterator[tuple[int, np.ndarray, np.ndarray, np.ndarray]]:
        for kind, (name, is_whole) in enumerate(kinds_of(vocabulary)):
            if self.variances[kind]:
                ad, hashes, weight = values_of(ads, name, is_whole)
                yield kind, ad, hashes + np.uint64(kind), weight

    @cached_property
    def _index(self) -> pd.Index:
        return pd.Index(self.keys)


def _ends(owners: np.ndarray, ads: int) -> np.ndarray:
    return np.bincount(owners + 1, minlength=ads + 1).cumsum()
