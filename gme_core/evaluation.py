"""Decides whether a model may serve, on test ads that neither its backbone nor its generator learned from."""

from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

from gme_core.metrics import Scores, mean_interval, row_losses, scores

# One baseline predicts a constant click rate. The other is the same ranker, with the old ads' mean vector for every ad.
BASELINES = ("constant", "mean-vector")
FEWEST_ADS = 5
FEWEST_CLICKS = 30  # with fewer clicks or non-clicks, held-out rows decide nothing, here or in training
# A model is clearly worse if, in 99% of the resamples of the ads, its log loss is over 0.5% above a baseline's.
CONFIDENCE = 0.99
TOLERANCE = 0.005


@dataclass(frozen=True)
class Evaluation:
    """A model's verdict, and its scores on the test ads.

    `ads` and `rows` count the test ads and their impressions. `cold` holds the scores before any warm-up, by generator
    or baseline. `warm` holds those after a warm-up, by the number of rows that each ad warmed up on.
    """

    verdict: Literal["passed", "rejected", "too_few_rows"]
    reason: str
    ads: int
    rows: int
    cold: dict[str, Scores] = field(default_factory=dict)
    warm: dict[str, Scores] = field(default_factory=dict)

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> "Evaluation":
        """Rebuild an evaluation from the output of `dataclasses.asdict`."""
        scores_by_phase = {}
        for phase in ("cold", "warm"):
            scores_by_phase[phase] = {name: Scores(**metrics) for name, metrics in stored[phase].items()}
        return cls(**{**stored, **scores_by_phase})


def has_enough_evidence(label: np.ndarray, ad: np.ndarray) -> bool:
    """Return whether the rows hold enough ads, clicks and non-clicks for a verdict."""
    return len(np.unique(ad)) >= FEWEST_ADS and FEWEST_CLICKS <= label.sum() <= len(label) - FEWEST_CLICKS


def is_clearly_worse(
    label: np.ndarray, ad: np.ndarray, ours: np.ndarray, theirs: np.ndarray, tolerance: float = TOLERANCE
) -> bool:
    """Return whether the log loss of `ours` is significantly above that of `theirs`, by over the share `tolerance`.

    Both are click probabilities. `ad` says which ad each row belongs to.
    """
    row_excess = row_losses(label, ours) - (1 + tolerance) * row_losses(label, theirs)
    excess_interval = mean_interval(row_excess, ad, tail=1 - CONFIDENCE)
    return excess_interval is not None and excess_interval[0] > 0


def evaluate(label: np.ndarray, ad: np.ndarray, predictions: dict[str, np.ndarray], served: str) -> Evaluation:
    """Score the predictions, and pass or reject `served`, the generator that is to serve, against the baselines.

    `predictions` holds the click probabilities of each generator, `served` among them, and of each baseline.
    """
    ad_count = len(np.unique(ad))
    row_count = len(label)
    cold = {
        name: scores(label, predicted)
        for name, predicted in predictions.items()
        if row_count and np.isfinite(predicted).all()
    }
    if not np.isfinite(predictions[served]).all():
        return Evaluation("rejected", f"{served} gives predictions that are not finite.", ad_count, row_count, cold)
    evidence = f"{row_count:,} rows of {ad_count:,} held-out ads"
    if not has_enough_evidence(label, ad):
        reason = (
            f"Too few rows to judge: {evidence} hold {int(label.sum()):,} clicks, and a verdict needs "
            f"{FEWEST_ADS} ads, {FEWEST_CLICKS} clicks and {FEWEST_CLICKS} non-clicks."
        )
        return Evaluation("too_few_rows", reason, ad_count, row_count, cold)

    baselines = [name for name in BASELINES if name in cold]
    summary = f"On {evidence}, {served} has a log loss of {cold[served].logloss:.4f}"
    for name in baselines:
        if is_clearly_worse(label, ad, predictions[served], predictions[name]):
            reason = f"{summary}, clearly worse than the {name} baseline's {cold[name].logloss:.4f}."
            return Evaluation("rejected", reason, ad_count, row_count, cold)
    against = " and ".join(f"{cold[name].logloss:.4f} for the {name} baseline" for name in baselines)
    return Evaluation("passed", f"{summary}, against {against}.", ad_count, row_count, cold)
