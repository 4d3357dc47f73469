"""How good predictions are, and how sure we can be of it."""

from dataclasses import dataclass

import numpy as np
from scipy import sparse
from sklearn.metrics import roc_auc_score

RESAMPLES = 200
AUC_BINS = 1024
SMALLEST_PROBABILITY = 1e-7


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
    label, probability = _checked(label, probability)
    clicks = label.sum()
    return Scores(
        auc=float(roc_auc_score(label, probability)) if 0 < clicks < len(label) else None,
        logloss=float(row_losses(label, probability).mean()),
        calibration=float(probability.sum() / clicks) if clicks else None,
    )


def intervals(
    label: np.ndarray, probability: np.ndarray, group: np.ndarray, seed: int = 0
) -> dict[str, tuple[float, float] | None]:
    """95% bootstrap intervals that resample whole groups (ads), since one ad's rows err together.

    An interval is None with a single group, or when its figure is undefined in over a tenth of the resamples.
    """
    label, probability = _checked(label, probability)
    names, group = np.unique(group, return_inverse=True)
    if len(names) < 2:
        return dict.fromkeys(("auc", "logloss", "calibration"))
    # Counting by quantile of the prediction makes the AUC of a resample one sparse product, with no sort.
    edges = np.unique(np.quantile(probability, np.linspace(0, 1, AUC_BINS), method="nearest"))
    cells = np.searchsorted(edges, probability), group
    clicks = sparse.csr_array((label, cells), shape=(len(edges), len(names)))
    others = sparse.csr_array((1 - label, cells), shape=clicks.shape)
    sums = np.stack([np.bincount(group, values) for values in (row_losses(label, probability), probability)])

    random = np.random.default_rng(seed)
    figures = np.empty((RESAMPLES, 3))
    with np.errstate(divide="ignore", invalid="ignore"):
        for resample in figures:
            drawn = np.bincount(random.integers(len(names), size=len(names)), minlength=len(names))
            yes, no, (loss, predicted) = clicks @ drawn, others @ drawn, sums @ drawn
            auc = yes @ (no.cumsum() - no / 2) / (yes.sum() * no.sum())
            resample[:] = auc, loss / (yes.sum() + no.sum()), predicted / yes.sum()
    return dict(zip(("auc", "logloss", "calibration"), map(_middle_95, figures.T), strict=True))


def _middle_95(figures: np.ndarray) -> tuple[float, float] | None:
    defined = figures[np.isfinite(figures)]
    if len(defined) < 0.9 * len(figures):
        return None
    low, high = np.quantile(defined, [0.025, 0.975])
    return float(low), float(high)


def _checked(label: np.ndarray, probability: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    label, probability = np.asarray(label, np.float64), np.asarray(probability, np.float64)
    if not len(label) or label.shape != probability.shape:
        raise ValueError("scores need at least one row, and one probability per label")
    if not np.isfinite(probability).all():
        raise ValueError("probabilities must be finite")
    return label, probability
