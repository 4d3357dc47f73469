"""Keys, and the impressions that carry them.

A key stands for one feature value that has a weight in the online model. It is a 64-bit number. Its top bits name its
family, which is one feature or one cross of two, such as the brand, or the user with the placement. The other bits are
a hash of its value.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

FAMILY_BITS = 10
# These families exist for every log: the global bias, the ad's age, the ad, the user, and the user's activity, which is
# their number of impressions so far. The caller numbers its own from FIRST_FAMILY on.
BIAS, AGE, AD, USER, ACTIVITY, FIRST_FAMILY = range(6)
# An ad's age has one key below the first of these hours, one between any two, and one above the last.
AGE_EDGES = 2.0 ** np.arange(11)


def keys_of(family: int, hashes: np.ndarray) -> np.ndarray:
    """Return the keys of a family's values, given the values' hashes."""
    return (hashes >> np.uint64(FAMILY_BITS)) | np.uint64(family << (64 - FAMILY_BITS))


def family_of(keys: np.ndarray) -> np.ndarray:
    return (keys >> np.uint64(64 - FAMILY_BITS)).astype(np.int16)


def hash_numbers(numbers: np.ndarray) -> np.ndarray:
    """Return well-spread hashes of whole numbers, by the finalizer of SplitMix64."""
    hashes = numbers.astype(np.uint64)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        hashes ^= hashes >> np.uint64(shift)
        hashes *= np.uint64(factor)
    return hashes ^ (hashes >> np.uint64(31))


def hash_pairs(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return the hashes of crosses, given those of their two values."""
    return hash_numbers(first + np.uint64(3) * second)  # the factor makes the order of the two matter


BIAS_KEY = keys_of(BIAS, hash_numbers(np.zeros(1)))
# A user who has had at least 2 ** n impressions, and fewer than twice that, also has the n-th of these keys.
ACTIVITY_BUCKETS = 16
ACTIVITY_KEYS = keys_of(ACTIVITY, hash_numbers(np.arange(ACTIVITY_BUCKETS)))
AGE_KEYS = keys_of(AGE, hash_numbers(np.arange(len(AGE_EDGES) + 1)))


def activity_buckets(impressions: Any) -> Any:
    """Return the index in `ACTIVITY_KEYS` for each user's number of impressions, which must be at least 1.

    It takes an array, or in the compiled loops one number.
    """
    return np.int64(np.minimum(np.log2(impressions), ACTIVITY_BUCKETS - 1))


def age_buckets(age_hours: np.ndarray) -> np.ndarray:
    """Return the index in `AGE_KEYS` of the bucket in which each age falls."""
    return np.searchsorted(AGE_EDGES, age_hours, side="right")


class KeyLists(NamedTuple):
    """A list of keys for each ad or impression. List `i` runs from `starts[i]` to `starts[i + 1]`.

    A key's weight enters the logit multiplied by the key's scale.
    """

    starts: np.ndarray
    keys: np.ndarray
    scales: np.ndarray

    @classmethod
    def from_blocks(cls, count: int, blocks: Sequence[tuple[np.ndarray, np.ndarray]]) -> "KeyLists":
        """Join blocks of keys and scales, each of the shape [count, width]. A scale of 0 marks padding."""
        # The empty first block allows for there being no others.
        keys = np.hstack([np.zeros((count, 0), np.uint64), *(keys for keys, _ in blocks)])
        scales = np.hstack([np.zeros((count, 0), np.float32), *(scales for _, scales in blocks)], dtype=np.float32)
        is_key = scales != 0
        starts = np.append(0, is_key.sum(1).cumsum())
        return cls(starts, keys[is_key], scales[is_key])

    @property
    def owners(self) -> np.ndarray:
        """Return for each key the number of its list."""
        return np.arange(len(self.starts) - 1).repeat(np.diff(self.starts))

    def where(self, is_kept: np.ndarray) -> "KeyLists":
        """Return the same lists with only the keys marked in `is_kept`."""
        kept_before = np.append(0, is_kept.cumsum())
        return KeyLists(kept_before[self.starts], self.keys[is_kept], self.scales[is_kept])

    def extended(self, other: "KeyLists") -> "KeyLists":
        """Append to each list the corresponding one of `other`."""
        ends = self.starts[1:][other.owners]  # for each key of `other`, the end of the list that it joins
        keys = np.insert(self.keys, ends, other.keys)
        return KeyLists(self.starts + other.starts, keys, np.insert(self.scales, ends, other.scales))

    def sums(self, values: np.ndarray) -> np.ndarray:
        """Sum `values`, which has an entry for each key, within each list."""
        return np.bincount(self.owners, weights=values, minlength=len(self.starts) - 1)


class AdKeys(NamedTuple):
    """What the online model knows of some ads before it sees their clicks."""

    own: np.ndarray  # each ad's key of the family AD
    shared: KeyLists  # the keys of its attribute values, which other ads may hold too
    prior_logit: np.ndarray  # the ranker's logit for the ad, averaged over some typical contexts
    neighbors: KeyLists  # its neighbors' own keys, with the edges' weights as their scales

    @classmethod
    def without_neighbors(cls, own: np.ndarray, shared: KeyLists, prior_logit: np.ndarray) -> "AdKeys":
        return cls(own, shared, prior_logit, KeyLists.from_blocks(len(own), []))


class Events(NamedTuple):
    """Rows to learn from, in order of time. A row stands for any positive number of impressions."""

    ads: AdKeys
    ad: np.ndarray  # each row's index in `ads`
    hour: np.ndarray  # each row's time, in hours since 1970
    impressions: np.ndarray
    clicks: np.ndarray
    context_logit: np.ndarray  # how far the ranker's logit for the row lies above its ad's `prior_logit`
    context: KeyLists  # the keys of the context, the user and the crosses
