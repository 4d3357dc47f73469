"""Impressions, boiled down to what they say of their ads' levels."""

from typing import NamedTuple

import numpy as np
from scipy.special import expit, logit


class Cells(NamedTuple):
    """Impressions of one ad at about one time, as so many equal ones that would tell as much."""

    ad: np.ndarray
    hour: np.ndarray
    logit: np.ndarray
    rows: np.ndarray
    clicks: np.ndarray

    @classmethod
    def of(
        cls, ad: np.ndarray, hour: np.ndarray, clicks: np.ndarray, logits: np.ndarray, rows: np.ndarray | float = 1
    ) -> "Cells":
        single = cls(ad, hour, logits.astype(np.float64), rows * np.ones(len(ad)), clicks)
        return single.merged(np.floor(hour), np.inf)

    @classmethod
    def joined(cls, *parts: "Cells") -> "Cells":
        return cls(*map(np.concatenate, zip(cls(np.zeros(0, np.int64), *np.zeros((4, 0))), *parts, strict=True)))

    def where(self, chosen: np.ndarray) -> "Cells":
        return Cells(*(column[chosen] for column in self))

    def merged(self, period: np.ndarray, half_life: float) -> "Cells":
        """One for each ad and period, which fades as its parts would have."""
        _, first, cell = np.unique((self.ad << 32) + period.astype(np.int64), return_index=True, return_inverse=True)
        later = self.hour - self.hour[first][cell]  # so that a cell alone keeps its hour to the last digit
        hour = self.hour[first] + np.bincount(cell, self.rows * later) / np.bincount(cell, self.rows)
        p, weight = expit(self.logit).clip(1e-6, 1 - 1e-6), 0.5 ** ((hour[cell] - self.hour) / half_life)
        sums = self.rows, self.rows * p, self.rows * p * (1 - p), self.clicks
        count, expected, information, clicks = (np.bincount(cell, weight * each) for each in sums)
        mean = expected / count
        rows = information / (mean * (1 - mean))
        return Cells(self.ad[first], hour, logit(mean), rows, (rows * mean + clicks - expected).clip(0, rows))
