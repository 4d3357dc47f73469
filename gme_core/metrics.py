"""AUC, log loss and calibration, with bootstrap confidence intervals."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy import sparse

FIGURES = ("auc", "logloss", "calibration")
RESAMPLES = 200
AUC_BINS = 1024
SMALLEST_PROBABILITY = 1e-7
Interval = tuple[float, float] | None


@dataclass(frozen=True)
class Scores:
    """The quality of some predictions.

    An `auc` of 0.5 is chance, a lower `logloss` is better, and `calibration` is the mean prediction over the mean
    label. AUC is None without both clicks and non-clicks, and calibration is None without clicks.
    """

    auc: float | None
    logloss: float
    calibration: float | None


def row_losses(label: np.ndarray, probability: np.ndarray) -> np.ndarray:
    """Return the log loss of each row."""
    clipped = np.clip(probability.astype(np.float64), SMALLEST_PROBABILITY, 1 - SMALLEST_PROBABILITY)
    return -np.log(np.where(label > 0, clipped, 1 - clipped))


def scores(label: np.ndarray, probability: np.ndarray) -> Scores:
    """Return the AUC, log loss and calibration of the predicted probabilities."""
    from sklearn.metrics import roc_auc_score  # here, so that whoever only scores ads never loads it

    label, probability = _validate_inputs(label, probability)
    clicks = label.sum()
    return Scores(
        auc=float(roc_auc_score(label, probability)) if 0 < clicks < len(label) else None,
        logloss=float(row_losses(label, probability).mean()),
        calibration=float(probability.sum() / clicks) if clicks else None,
    )


def intervals(label: np.ndarray, probability: np.ndarray, group: np.ndarray, seed: int = 0) -> dict[str, Interval]:
    """Return 95% bootstrap intervals that resample whole groups (ads), since one ad's errors are correlated.

    An interval is None with a single group, or when its figure is undefined in over a tenth of the resamples.
    """
    names, group = np.unique(group, return_inverse=True)
    figures = resampled_scores(label, probability, group)
    return dict(zip(FIGURES, bootstrap(figures, len(names), seed=seed), strict=True))


def resampled_scores(label: np.ndarray, probability: np.ndarray, group: np.ndarray) -> Callable[[np.ndarray], tuple]:
    """Return a function that computes the `FIGURES` from how often each group, numbered from 0, is drawn."""
    label, probability = _validate_inputs(label, probability)
    # Counting by quantile of the prediction makes the AUC of a resample one sparse product, with no sort.
    edges = np.unique(np.quantile(probability, np.linspace(0, 1, AUC_BINS), method="nearest"))
    bin_and_group = np.searchsorted(edges, probability), group
    clicks = sparse.csr_array((label, bin_and_group), shape=(len(edges), group.max() + 1))
    non_clicks = sparse.csr_array((1 - label, bin_and_group), shape=clicks.shape)
    sums = np.stack([np.bincount(group, values) for values in (row_losses(label, probability), probability)])

    def figures(drawn: np.ndarray) -> tuple[float, ...]:
        bin_clicks = clicks @ drawn
        bin_non_clicks = non_clicks @ drawn
        loss, predicted = sums @ drawn
        non_clicks_below = bin_non_clicks.cumsum() - bin_non_clicks / 2  # a tie counts as half
        auc = bin_clicks @ non_clicks_below / (bin_clicks.sum() * bin_non_clicks.sum())
        return auc, loss / (bin_clicks.sum() + bin_non_clicks.sum()), predicted / bin_clicks.sum()

    return figures


def mean_interval(values: np.ndarray, group: np.ndarray, tail: float = 0.025) -> Interval:
    """Return a bootstrap interval for the mean of `values`, resampling whole groups."""
    group = np.unique(group, return_inverse=True)[1]
    sums = np.bincount(group, values)
    sizes = np.bincount(group)
    return bootstrap(lambda drawn: (sums @ drawn / (sizes @ drawn),), len(sizes), tail)[0]


def bootstrap(
    figures: Callable[[np.ndarray], tuple], groups: int, tail: float = 0.025, seed: int = 0
) -> list[Interval]:
    """Return an interval for each result of `figures`, a function of how often each group was drawn."""
    random = np.random.default_rng(seed)
    draws = (np.bincount(random.integers(groups, size=groups), minlength=groups) for _ in range(RESAMPLES))
    with np.errstate(divide="ignore", invalid="ignore"):
        resampled = np.array([figures(drawn) for drawn in draws])
    bounds: list[Interval] = []
    for values in resampled.T:
        defined = values[np.isfinite(values)]
        if groups > 1 and len(defined) >= 0.9 * RESAMPLES:
            bounds.append(tuple(np.quantile(defined, [tail, 1 - tail]).tolist()))
        else:
            bounds.append(None)
    return bounds


def _validate_inputs(label: np.ndarray, probability: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    label = np.asarray(label, np.float64)
    probability = np.asarray(probability, np.float64)
    if not len(label) or label.shape != probability.shape:
        raise ValueError("scores need at least one row, and one probability per label")
    if not np.isfinite(probability).all():
        raise ValueError("probabilities must be finite")
    return label, probability
