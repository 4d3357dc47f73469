"""AUC, log loss and calibration, with bootstrap confidence intervals."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

import numpy as np
from scipy import sparse

METRIC_NAMES = ("auc", "logloss", "calibration")
RESAMPLES = 200
AUC_BINS = 1024
SMALLEST_PROBABILITY = 1e-7
Counts = TypeVar("Counts", float, np.ndarray)
Interval = tuple[float, float] | None  # the lower and the upper bound, or None if they are undefined


@dataclass(frozen=True)
class Scores:
    """The quality of some predictions.

    An `auc` of 0.5 is chance, a lower `logloss` is better, and `calibration` is the mean prediction over the mean
    label. AUC is None without both clicks and non-clicks, and calibration is None without clicks.
    """

    auc: float | None
    logloss: float
    calibration: float | None


def smoothed_rate(clicks: Counts, impressions: Counts) -> Counts:
    """Return a click rate that is never 0 or 1, so that it has a logit. It is the mean under Jeffreys' prior."""
    return (clicks + 0.5) / (impressions + 1)


def row_losses(label: np.ndarray, probability: np.ndarray) -> np.ndarray:
    """Return the log loss of each row."""
    clipped = np.clip(probability.astype(np.float64), SMALLEST_PROBABILITY, 1 - SMALLEST_PROBABILITY)
    return -np.log(np.where(label > 0, clipped, 1 - clipped))


def scores(label: np.ndarray, probability: np.ndarray) -> Scores:
    """Return the AUC, log loss and calibration of the predicted probabilities."""
    from sklearn.metrics import roc_auc_score  # imported here, so that inference never loads it

    label, probability = _validate_inputs(label, probability)
    clicks = label.sum()
    return Scores(
        auc=float(roc_auc_score(label, probability)) if 0 < clicks < len(label) else None,
        logloss=float(row_losses(label, probability).mean()),
        calibration=float(probability.sum() / clicks) if clicks else None,
    )


def intervals(label: np.ndarray, probability: np.ndarray, group: np.ndarray, seed: int = 0) -> dict[str, Interval]:
    """Return 95% bootstrap intervals that resample whole groups (ads), since one ad's errors are correlated.

    An interval is None with a single group, or when its metric is undefined in over a tenth of the resamples.
    """
    group_ids, group = np.unique(group, return_inverse=True)
    metrics_of = resample_scorer(label, probability, group)
    return dict(zip(METRIC_NAMES, bootstrap(metrics_of, len(group_ids), seed=seed), strict=True))


def resample_scorer(label: np.ndarray, probability: np.ndarray, group: np.ndarray) -> Callable[[np.ndarray], tuple]:
    """Return a function that computes the metrics from how often each group, numbered from 0, is in a resample."""
    label, probability = _validate_inputs(label, probability)
    # The predictions are put in quantile bins, so that a resample needs no sort. Its AUC is therefore approximate.
    edges = np.unique(np.quantile(probability, np.linspace(0, 1, AUC_BINS), method="nearest"))
    bin_and_group = np.searchsorted(edges, probability), group
    clicks = sparse.csr_array((label, bin_and_group), shape=(len(edges), group.max() + 1))
    non_clicks = sparse.csr_array((1 - label, bin_and_group), shape=clicks.shape)
    group_loss = np.bincount(group, row_losses(label, probability))
    group_expected_clicks = np.bincount(group, probability)

    def metrics_of(times_sampled: np.ndarray) -> tuple[float, ...]:
        bin_clicks = clicks @ times_sampled
        bin_non_clicks = non_clicks @ times_sampled
        loss = group_loss @ times_sampled
        expected_clicks = group_expected_clicks @ times_sampled
        non_clicks_below = bin_non_clicks.cumsum() - bin_non_clicks / 2  # a tie counts as half
        auc = bin_clicks @ non_clicks_below / (bin_clicks.sum() * bin_non_clicks.sum())
        return auc, loss / (bin_clicks.sum() + bin_non_clicks.sum()), expected_clicks / bin_clicks.sum()

    return metrics_of


def mean_interval(values: np.ndarray, group: np.ndarray, tail: float = 0.025) -> Interval:
    """Return a bootstrap interval for the mean of `values`, resampling whole groups."""
    group = np.unique(group, return_inverse=True)[1]
    sums = np.bincount(group, values)
    sizes = np.bincount(group)
    return bootstrap(lambda times_sampled: (sums @ times_sampled / (sizes @ times_sampled),), len(sizes), tail)[0]


def bootstrap(
    metrics_of: Callable[[np.ndarray], tuple], groups: int, tail: float = 0.025, seed: int = 0
) -> list[Interval]:
    """Return an interval for each result of `metrics_of`, a function of how often each group is in a resample.

    `groups` is their number. `tail` is the share that is cut from each end, so 0.025 gives a 95% interval.
    """
    random = np.random.default_rng(seed)
    resamples = (np.bincount(random.integers(groups, size=groups), minlength=groups) for _ in range(RESAMPLES))
    with np.errstate(divide="ignore", invalid="ignore"):
        resampled = np.array([metrics_of(times_sampled) for times_sampled in resamples])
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
