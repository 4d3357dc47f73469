"""Impressions whose clicks may still come. They count for more as they age, and each click counts when it comes.

Times are in hours since the Unix epoch. `features/delay_curve.py` has the weight of an impression of each age.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from scipy.special import expit, logit

from gme_pipeline.jobs.features.delay_curve import Delay, step_of

# An impression stops waiting at the age by which this share of all clicks has come.
COMPLETE_SHARE = 0.999
LEAST_RATE = 1e-4  # a click rate of 0 has no logit


class Totals(NamedTuple):
    """Impressions summed by ad. Each row has their mean hour, and the ranker's mean effect of their contexts."""

    key: np.ndarray  # a hash of the ad's ID, which names its weight in the online model
    hour: np.ndarray
    impressions: np.ndarray
    clicks: np.ndarray
    context_logit: np.ndarray

    @classmethod
    def concatenate(cls, *parts: "Totals") -> "Totals":
        """Return the parts one after another. Without any, return empty totals."""
        empty = cls(np.zeros(0, np.uint64), *np.zeros((4, 0)))  # the keys, and the four columns of floats
        return cls(*map(np.concatenate, zip(empty, *parts, strict=True)))

    def where(self, chosen: np.ndarray) -> "Totals":
        return Totals(*(column[chosen] for column in self))

    def impressions_of(self, keys: np.ndarray) -> np.ndarray:
        """Return the summed impressions of each of these ads, whose `keys` are sorted."""
        matching = self.where(np.isin(self.key, keys))
        return np.bincount(np.searchsorted(keys, matching.key), matching.impressions, len(keys))

    def merge(self, period: np.ndarray | float, base: float) -> "Totals":
        """Return one row for each ad and period. Contexts are averaged as click rates, on top of the logit `base`."""
        # Keys are 64-bit hashes, so a key plus a small number identifies the pair.
        groups = self.key + np.broadcast_to(period, self.key.shape).astype(np.uint64)
        _, first, group = np.unique(groups, return_index=True, return_inverse=True)
        impressions = np.bincount(group, self.impressions)
        mean_rate = np.bincount(group, self.impressions * expit(base + self.context_logit)) / impressions
        hour = np.bincount(group, self.impressions * self.hour) / impressions
        return Totals(self.key[first], hour, impressions, np.bincount(group, self.clicks), logit(mean_rate) - base)


@dataclass(frozen=True)
class Pending:
    """The delayed-feedback correction: the impressions that are `waiting` for clicks, and the clicks' `delay`."""

    delay: Delay
    waiting: Totals
    counted_until: float  # the watermark: the model has learned the impressions with their weights at this hour
    are_scored: bool = False  # if so, their `context_logit` is a whole logit: that of the logged ranker

    @property
    def base_logit(self) -> float:
        """Return the logit to which the waiting impressions' `context_logit` is added."""
        return 0.0 if self.are_scored else logit(max(self.delay.rate, LEAST_RATE))

    def add(self, shown: Totals) -> "Pending":
        """Add impressions that were learned with their weights at `counted_until`, and drop any that are too old."""
        waiting = Totals.concatenate(self.waiting, shown._replace(clicks=np.zeros(len(shown.key))))
        is_after_watermark = waiting.hour > self.counted_until
        may_get_clicks = self.delay.share(self.counted_until - waiting.hour) < COMPLETE_SHARE
        waiting = waiting.where(is_after_watermark | may_get_clicks)
        # Impressions of about the same age get the same correction, so an ad needs a few dozen rows at most.
        # Those from after the clicks' watermark have no age yet, and are kept apart by the quarter of an hour.
        age = self.counted_until - waiting.hour
        age_group = np.where(age >= 0, step_of(age) // 2, np.floor(waiting.hour * 4))
        return replace(self, waiting=waiting.merge(age_group, self.base_logit))

    def advance(self, now: float, shown: Totals, clicked: Totals) -> tuple["Pending", Totals]:
        """Return what is pending at `now`, and each ad's new evidence. `shown` and `clicked` came in meanwhile.

        The evidence is the ad's new clicks, and the weight that its impressions have gained by ageing.
        """

        def exposure(age: np.ndarray) -> np.ndarray:
            return self.delay.exposure(age) * (age >= 0)

        waiting = Totals.concatenate(self.waiting, shown)
        earlier_exposure = np.append(exposure(self.counted_until - self.waiting.hour), np.zeros(len(shown.key)))
        gained = waiting._replace(impressions=waiting.impressions * (exposure(now - waiting.hour) - earlier_exposure))
        unmerged = Totals.concatenate(gained.where(gained.impressions > 0), clicked)
        evidence = unmerged.merge(period=0, base=self.base_logit)
        return replace(self, counted_until=now).add(shown), evidence
