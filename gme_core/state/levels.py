"""Each ad's level: how far its logit lies from its generated vector's.

    level = own effect + its values' effects + its age's effect + everyone's effect

Each effect has a Gaussian prior. A click counts half after a half-life, so that the effects can drift.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.special import expit, logit

from gme_core.effects import Counts, Curvature, Design, most_probable

AGES = 2.0 ** np.arange(9)  # in hours: the effect of age may take a step at each
AGE_VARIANCE, COMMON_VARIANCE = 0.02, 0.25
HALF_LIVES = (24.0, 24.0 * 4, 24.0 * 16)
DAYS_TO_LEARN_ON = 3


class Cells(NamedTuple):
    """Impressions of one ad at about one time, as so many equal ones that would tell as much."""

    ad: np.ndarray
    hour: np.ndarray
    logit: np.ndarray
    rows: np.ndarray
    clicks: np.ndarray

    @classmethod
    def of(cls, ad: np.ndarray, hour: np.ndarray, label: np.ndarray, logits: np.ndarray) -> "Cells":
        _, first, cell = np.unique(ad + (np.floor(hour).astype(np.int64) << 32), return_index=True, return_inverse=True)
        p = expit(logits.astype(np.float64)).clip(1e-6, 1 - 1e-6)
        count, times, expected, information, clicks = (np.bincount(cell, w) for w in (None, hour, p, p - p * p, label))
        mean = expected / count
        rows = information / (mean * (1 - mean))
        return cls(ad[first], times / count, logit(mean), rows, (rows * mean + clicks - expected).clip(0, rows))

    def where(self, chosen: np.ndarray) -> "Cells":
        return Cells(*(column[chosen] for column in self))


class Levels:
    def __init__(self, traits: Sequence[sparse.csr_array], variances: Sequence[float], born: np.ndarray) -> None:
        """Each of `traits` is [ads, effects], with one variance. `born` is each ad's first hour, or infinity."""
        parts = [*zip(traits, variances, strict=True), (sparse.csr_array(np.ones((len(born), 1))), COMMON_VARIANCE)]
        self.traits, self.born = sparse.hstack([part for part, each in parts if each], format="csr"), born.copy()
        priors = (np.full(part.shape[1], each) for part, each in parts if each)
        self.variance = np.concatenate([*priors, np.full(len(AGES), AGE_VARIANCE)])
        self.effects, self.half_life = np.zeros(len(self.variance)), HALF_LIVES[1]
        self.cells = Cells(np.zeros(0, np.int64), *np.zeros((4, 0)))

    def observe(self, cells: Cells) -> None:
        self.cells = Cells(*map(np.concatenate, zip(self.cells, cells, strict=True)))
        np.minimum.at(self.born, cells.ad, cells.hour)

    def learn_half_life(self, now: float) -> None:
        """The one with which each of the last days would have been predicted best from the days before it."""
        day = (now - self.cells.hour) // 24

        def loss(half_life: float, back: int) -> float:
            later = self.cells.where(day == back)
            effects, _ = self._fit(self.cells.where(day > back), now - 24 * (back + 1), half_life)
            logits = later.logit + self._design(later) @ effects
            return later.rows @ np.logaddexp(0, logits) - later.clicks @ logits

        if days := np.unique(day)[:-1][:DAYS_TO_LEARN_ON].tolist():
            self.half_life = min(HALF_LIVES, key=lambda half_life: sum(loss(half_life, back) for back in days))

    def ahead(self, now: float, hours: float) -> tuple[np.ndarray, np.ndarray]:
        """Each ad's most probable level over the coming `hours`, and how much less sure it is than those observed."""
        self.effects, curvature = self._fit(self.cells, now, self.half_life)
        is_past = (((now + hours - self.born)[:, None] - AGES) / hours).clip(0, 1)
        # An ad that is yet to be shown will be as old as others were in their first such hours.
        age = self.cells.hour - self.born[self.cells.ad]
        if (young := self.cells.rows * (age < hours)).any():
            is_past[self.born == np.inf] = young @ (age[:, None] >= AGES) / young.sum()
        design = Design(np.arange(len(self.born)), self.traits, sparse.csr_array(is_past))
        own = np.bincount(self.cells.ad, curvature.information, len(self.born))
        # The diagonal misses that an ad's rows pin down the sum of its effects, if none of them alone.
        variance = 1 / (1 / (design.squared @ (1 / curvature.diagonal)) + own)
        return design @ self.effects, variance - own @ variance / max(own.sum(), 1e-9)

    def _design(self, cells: Cells) -> Design:
        is_past = (cells.hour - self.born[cells.ad])[:, None] >= AGES
        return Design(cells.ad, self.traits, sparse.csr_array(is_past, dtype=float))

    def _fit(self, cells: Cells, now: float, half_life: float) -> tuple[np.ndarray, Curvature]:
        weight = 0.5 ** ((now - cells.hour) / half_life)
        counts = Counts(cells.logit, weight * cells.rows, weight * cells.clicks)
        return most_probable(self._design(cells), counts, self.variance, self.effects)
