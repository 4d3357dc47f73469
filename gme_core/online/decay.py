"""How a weight's posterior returns to its prior while no event touches its key.

Each formula takes numbers or arrays, so that both the compiled loops and the predictions use it.
"""

from typing import Any

import numpy as np

LASTING_HALF_LIFE_DAYS = 180
LOG_HALF = np.log(0.5)


def decay_after(time: Any, half_life: Any) -> Any:
    """Return the factor by which a posterior mean shrinks in this time."""
    return np.exp(LOG_HALF * time / half_life)


def midnights_between(earlier_hour: Any, later_hour: Any) -> Any:
    """Return the days by which a lasting part decays. It does so once a day, which saves most rows an exponential."""
    return np.floor(later_hour / 24) - np.floor(earlier_hour / 24)


def decayed_variance(variance: Any, prior_variance: Any, decay: Any) -> Any:
    return variance + (1 - decay**2) * (prior_variance - variance)


def decayed_loading(loading: Any, decay: Any) -> Any:
    return loading + (1 - decay) * (1 - loading)
