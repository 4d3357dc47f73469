"""How long labels take to come, and so how much an impression without one says yet.

With F the share of labels that have come by its age and p the final click rate, a row without a label weighs
F (1 - p) / (1 - p F). The weighted click rate is then p at every age.
"""

from dataclasses import dataclass

import numpy as np

STEPS_PER_DOUBLING = 4
LEAST_SHARE = 0.01


def step_of(hours: np.ndarray) -> np.ndarray:
    """Ages on a scale that is fine for seconds as for weeks. Step 0 is a minute."""
    return STEPS_PER_DOUBLING * np.log2(np.maximum(hours * 60, 1))


def hours_at(step: np.ndarray) -> np.ndarray:
    return 2 ** (step / STEPS_PER_DOUBLING) / 60


@dataclass(frozen=True)
class Delay:
    shares: np.ndarray  # F, by step
    rate: float  # p

    @classmethod
    def learned(cls, delay: np.ndarray, age: np.ndarray, labels: np.ndarray, rate: float = 0) -> "Delay":
        """From so many `labels` that came within `delay` steps, to impressions that are at least `age` steps old.

        A young impression cannot show a long delay, so each step is judged on the impressions that have passed it.
        This is the Lynden-Bell estimator.
        """
        kept = []
        for step in range(1, int(delay.max(initial=0)) + 1):
            by_then = labels * (age >= step) * (delay <= step)
            kept.append((by_then[delay < step].sum() + 1) / (by_then.sum() + 1))
        return cls(np.cumprod([1, *kept[::-1]])[::-1].clip(LEAST_SHARE), rate)

    def share(self, hours: np.ndarray) -> np.ndarray:
        return np.interp(step_of(hours), np.arange(len(self.shares)), self.shares)

    def weight(self, hours: np.ndarray) -> np.ndarray:
        """Of an impression without a label."""
        return self.exposure(hours) / (1 - self.rate * self.share(hours))

    def exposure(self, hours: np.ndarray) -> np.ndarray:
        """The same, spread over all impressions of that age."""
        return self.share(hours) * (1 - self.rate)

    def hours_until(self, share: float) -> float:
        return float(hours_at(np.asarray(np.searchsorted(self.shares, share))))
