"""How good predictions are, and how sure we can be of it."""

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
    """`auc`: 0.5 is chance. `logloss`: lower is better. `calibration`: mean prediction over mean label.

    AUC is None without both clicks and non-clicks, and calibration without clicks.
    """

    auc: float | None
    logloss: float
    calibration: float | None


def row_losses(label: np.ndarray, probability: np.ndarray) -> np.ndarray:
    clipped = np.clip(probability.astype(np.float64), SMALLEST_PROBABILITY, 1 - SMALLEST_PROBABILITY)
    return -np.log(np.where(label > 0, clipped, 1 - clipped))


def scores(label: np.ndarray, probability: np.ndarray) -> Scores:
    from sklearn.metrics import roc_auc_score  # here, so that whoever only scores ads never loads it

    label, probability = _checked(label, probability)
    clicks = label.sum()
    return Scores(
        auc=float(roc_auc_score(label, probability)) if 0 < clicks < len(label) else None,
        logloss=float(row_losses(label, probability).mean()),
        calibration=float(probability.sum() / clicks) if clicks else None,
    )


def intervals(label: np.ndarray, probability: np.ndarray, group: np.ndarray, seed: int = 0) -> dict[str, Interval]:
    """95% bootstrap intervals that resample whole groups (ads), since one ad's rows err together.

    An interval is None with a single group, or when its figure is undefined in over a tenth of the resamples.
    """
    names, group = np.unique(group, return_inverse=True)
    return dict(
        zip(FIGURES, bootstrap(resampled_scores(label, probability, group), len(names), seed=seed), strict=True)
    )


def resampled_scores(label: np.ndarray, probability: np.ndarray, group: np.ndarray) -> Callable[[np.ndarray], tuple]:
    """The `FIGURES` as a function of how often each group, numbered from 0, is drawn."""
    label, probability = _checked(label, probability)
    # Counting by quantile of the prediction makes the AUC of a resample one sparse product, with no sort.
    edges = np.unique(np.quantile(probability, np.linspace(0, 1, AUC_BINS), method="nearest"))
    cells = np.searchsorted(edges, probability), group
    clicks = sparse.csr_array((label, cells), shape=(len(edges), group.max() + 1))
    others = sparse.csr_array((1 - label, cells), shape=clicks.shape)
    sums = np.stack([np.bincount(group, values) for values in (row_losses(label, probability), probability)])

    def figures(drawn: np.ndarray) -> tuple[float, ...]:
        yes, no, (loss, predicted) = clicks @ drawn, others @ drawn, sums @ drawn
        auc = yes @ (no.cumsum() - no / 2) / (yes.sum() * no.sum())
        return auc, loss / (yes.sum() + no.sum()), predicted / yes.sum()

    return figures


def mean_interval(values: np.ndarray, group: np.ndarray, tail: float = 0.025) -> Interval:
    group = np.unique(group, return_inverse=True)[1]
    sums, sizes = np.bincount(group, values), np.bincount(group)
    return bootstrap(lambda drawn: (sums @ drawn / (sizes @ drawn),), len(sizes), tail)[0]


def bootstrap(
    figures: Callable[[np.ndarray], tuple], groups: int, tail: float = 0.025, seed: int = 0
) -> list[Interval]:
    """An interval for each of the `figures`, which are given how often each group was drawn."""
    random = np.random.default_rng(seed)
    draws = (np.bincount(random.integers(groups, size=groups), minlength=groups) for _ in range(RESAMPLES))
    with np.errstate(divide="ignore", invalid="ignore"):
        defined = [each[np.isfinite(each)] for each in np.array([*map(figures, draws)]).T]
    return [
        tuple(np.quantile(each, [tail, 1 - tail]).tolist()) if groups > 1 and len(each) >= 0.9 * RESAMPLES else None
        for each in defined
    ]


def _checked(label: np.ndarray, probability: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    label, probability = np.asarray(label, np.float64), np.asarray(probability, np.float64)
    if not len(label) or label.shape != probability.shape:
        raise ValueError("scores need at least one row, and one probability per label")
    if not np.isfinite(probability).all():
        raise ValueError("probabilities must be finite")
    return label, probability
