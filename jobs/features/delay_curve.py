"""Delayed-feedback correction: how long labels take to arrive, and how much an impression without one counts.

A label is the record of a click. With p the final click rate, and F the share of labels that have come by a row's age,
a row without a label weighs F (1 - p) / (1 - p F). The weighted click rate is then p at every age.
"""

from dataclasses import dataclass

import numpy as np

STEPS_PER_DOUBLING = 4
LEAST_SHARE = 0.01  # the floor on F, so that even the youngest impressions have some weight


def step_of(hours: np.ndarray) -> np.ndarray:
    """Return ages on a logarithmic scale that suits seconds as well as weeks. Step 0 is a minute."""
    return STEPS_PER_DOUBLING * np.log2(np.maximum(hours * 60, 1))


def step_sql(minutes: str) -> str:
    """Return `step_of` as SQL for both DuckDB and Spark, given an expression for the age in minutes."""
    return f"{STEPS_PER_DOUBLING} * log2(greatest({minutes}, 1))"


def hours_at(step: np.ndarray) -> np.ndarray:
    """Return the age in hours at each step, which is the inverse of `step_of`."""
    return 2 ** (step / STEPS_PER_DOUBLING) / 60


@dataclass(frozen=True)
class Delay:
    """The distribution of the labels' delays, and the click rate once all labels have arrived."""

    shares: np.ndarray  # F, by step
    rate: float  # p

    @classmethod
    def learned(cls, delay: np.ndarray, age: np.ndarray, labels: np.ndarray, rate: float = 0) -> "Delay":
        """Estimate the delay from counts of `labels` that came within `delay` steps, to impressions of `age` steps.

        The three arrays have an entry for each pair of a delay, rounded up, and an age, rounded down.
        A young impression cannot show a long delay, so each step is estimated from the impressions that have passed it.
        This is the Lynden-Bell estimator.
        """
        ratios = []  # of the labels that came within each step, the share that came before it
        for step in range(1, int(delay.max(initial=0)) + 1):
            by_then = labels * (age >= step) * (delay <= step)
            ratios.append((by_then[delay < step].sum() + 1) / (by_then.sum() + 1))
        # F is 1 at the last step, and each ratio leads from there one step back.
        shares = np.cumprod([1, *ratios[::-1]])[::-1]
        return cls(shares.clip(LEAST_SHARE), rate)

    def share(self, hours: np.ndarray) -> np.ndarray:
        """Return the share of labels that have arrived by each age."""
        return np.interp(step_of(hours), np.arange(len(self.shares)), self.shares)

    def weight(self, hours: np.ndarray) -> np.ndarray:
        """Return the weight of an impression of each age that has no label yet."""
        return self.exposure(hours) / (1 - self.rate * self.share(hours))

    def exposure(self, hours: np.ndarray) -> np.ndarray:
        """Return F (1 - p): the total weight of the rows without a label, per impression of each age."""
        return self.share(hours) * (1 - self.rate)

    def hours_until(self, share: float) -> float:
        """Return the age by which this share of the labels has arrived."""
        return float(hours_at(np.asarray(np.searchsorted(self.shares, share))))
