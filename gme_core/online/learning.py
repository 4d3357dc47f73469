"""Updating the online model's weights from events.

A key is one feature value that has a weight, and its family is the feature. Its slot is its row in a `Learner`.
"""

import numpy as np

from gme_core.online.kernels import EMPTY, SlotBatch, assign_slots, learn_rows
from gme_core.online.keys import ACTIVITY_KEYS, AGE_KEYS, BIAS_KEY, USER, Events, age_buckets, family_of
from gme_core.online.memory import aligned_zeros
from gme_core.online.weights import FIRST_HOUR, Weights, prior_rows

# Time is rounded down to about a minute, so that a busy key's decay is computed once for many rows.
TICKS_PER_HOUR = 64
FEWEST_SLOTS = 2**12


class Learner:
    """A mutable copy of some weights. How single impressions are cut into batches does not affect the result.

    `keys`, `family` and `posterior` have a row for each slot, and the first `count` slots are in use. `index` is a hash
    table from key to slot.
    """

    def __init__(self, weights: Weights) -> None:
        self.priors = weights.priors
        self.count = len(weights.keys)
        self.keys = weights.keys
        self.posterior = weights.posterior
        self._grow()  # this copies them, so `weights` never changes

    def learn(self, events: Events) -> None:
        batch = self.batch_of(events)
        learn_rows(self.posterior, self.family, self.priors, batch, start=0, end=len(events.ad))

    def weights(self) -> Weights:
        """Return an immutable copy of what has been learned so far."""
        order = self.keys[: self.count].argsort(stable=True)
        return Weights(self.priors, self.keys[order], self.posterior[order])

    def batch_of(self, events: Events) -> SlotBatch:
        """Give each key of the events a slot, and note when each ad was first shown."""
        ads = events.ads
        ad_slots = self._slots_of(ads.own)
        first_hour = self.posterior[ad_slots, FIRST_HOUR]
        np.minimum.at(first_hour, events.ad, events.hour)
        self.posterior[ad_slots, FIRST_HOUR] = first_hour
        context_slots = self._slots_of(events.context.keys)
        has_users = USER in self.family[: self.count]
        # Numba compiles its loop anew for other types, so they are fixed here. "C" is contiguous, and "W" writable.
        return SlotBatch(
            ad_slots=ad_slots,
            prior_logit=np.array(ads.prior_logit, float),
            shared_starts=np.array(ads.shared.starts, np.int64),
            shared_slots=self._slots_of(ads.shared.keys),
            shared_scales=np.array(ads.shared.scales, np.float32),
            ad=np.array(events.ad, np.int64),
            hour=np.floor(events.hour * TICKS_PER_HOUR) / TICKS_PER_HOUR,
            impressions=np.array(events.impressions, float),
            clicks=np.array(events.clicks, float),
            context_logit=np.array(events.context_logit, float),
            bias_slot=int(self._slots_of(BIAS_KEY)[0]),
            age_slots=self._slots_of(AGE_KEYS[age_buckets(events.hour - first_hour[events.ad])]),
            activity_slots=self._slots_of(ACTIVITY_KEYS if has_users else ACTIVITY_KEYS[:0]),
            context_starts=np.array(events.context.starts, np.int64),
            context_slots=context_slots,
            context_scales=np.require(events.context.scales, np.float32, ["C", "W"]),
        )

    def _slots_of(self, keys: np.ndarray) -> np.ndarray:
        """Return the slot of each key. An unknown key gets a new slot, which starts at its prior."""
        keys = np.require(keys, np.uint64, ["C", "W"])
        slots = np.empty(len(keys), np.uint32)
        start = 0
        while True:
            count_before = self.count
            keys_done, self.count = assign_slots(self.index, self.keys, count_before, keys[start:], slots[start:])
            new_slots = slice(count_before, self.count)
            self.posterior[new_slots] = prior_rows(self.priors, self.keys[new_slots])
            self.family[new_slots] = family_of(self.keys[new_slots])
            start += keys_done
            if start == len(keys):
                return slots
            self._grow()  # the tables filled up before all keys had a slot

    def _grow(self) -> None:
        """Copy the keys into tables with room for more."""
        capacity = max(FEWEST_SLOTS, 2 ** self.count.bit_length())  # the next power of two
        keys = np.array(self.keys[: self.count])
        posterior = aligned_zeros(capacity, self.posterior.shape[1])
        posterior[: self.count] = self.posterior[: self.count]
        self.posterior = posterior
        self.index = np.full(4 * capacity, EMPTY, np.int32)  # at most a quarter full, which keeps the probing short
        self.keys = np.zeros(capacity, np.uint64)
        # Inserting the keys in order into the empty tables gives each the slot that it had.
        assign_slots(self.index, self.keys, 0, keys, np.empty(len(keys), np.uint32))
        self.family = family_of(self.keys)
