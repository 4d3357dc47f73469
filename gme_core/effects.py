"""Logistic regression with a Gaussian prior on each effect, by Newton's method and conjugate gradients."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import LinearOperator, cg
from scipy.special import expit

NEWTON_STEPS = 10
LONGEST_STEP, SETTLED = 2.0, 0.05  # in logits
LEARNING_ROUNDS = 12
TRUST = 2.0  # a field's first variance counts as much as this many well-measured effects


@dataclass(frozen=True)
class Design:
    """The matrix [of_ads[ad] | of_rows], kept apart so that what describes an ad is multiplied once."""

    ad: np.ndarray
    of_ads: sparse.csr_array
    of_rows: sparse.csr_array

    def __matmul__(self, effects: np.ndarray) -> np.ndarray:
        cut = self.of_ads.shape[1]
        return (self.of_ads @ effects[:cut])[self.ad] + self.of_rows @ effects[cut:]

    def sums(self, weights: np.ndarray) -> np.ndarray:
        by_ad = np.bincount(self.ad, weights, minlength=self.of_ads.shape[0])
        return np.concatenate([by_ad @ self.of_ads, weights @ self.of_rows])

    @cached_property
    def squared(self) -> "Design":
        of_rows = self.of_rows if (self.of_rows.data == 1).all() else self.of_rows.power(2)
        return Design(self.ad, self.of_ads.power(2), of_rows)


class Counts(NamedTuple):
    """For each row of a design: its logit without the effects, and how many impressions and clicks it stands for."""

    logit: np.ndarray
    rows: np.ndarray
    clicks: np.ndarray


class Curvature:
    """Of the negative log posterior at some effects."""

    def __init__(self, x: Design, counts: Counts, variance: np.ndarray, effects: np.ndarray) -> None:
        p = expit(counts.logit + x @ effects)
        self.x, self.variance, self.information = x, variance, counts.rows * p * (1 - p)
        self.descent = x.sums(counts.clicks - counts.rows * p) - effects / variance
        self.diagonal = 1 / variance + x.squared.sums(self.information)

    def solve(self, target: np.ndarray) -> np.ndarray:
        x, scale = self.x, self.diagonal**-0.5

        def scaled(v: np.ndarray) -> np.ndarray:
            logits = x @ (v := scale * v)
            logits *= self.information
            v /= self.variance
            v += x.sums(logits)
            v *= scale
            return v

        hessian = LinearOperator((len(target), len(target)), scaled, dtype=float)
        return scale * cg(hessian, scale * target, rtol=1e-2, maxiter=60)[0]


def most_probable(
    x: Design, counts: Counts, variance: np.ndarray, effects: np.ndarray, steps: int = NEWTON_STEPS
) -> tuple[np.ndarray, Curvature]:
    """Starts from `effects`. `variance` is each one's prior."""
    for _ in range(steps):
        curvature = Curvature(x, counts, variance, effects)
        step = curvature.solve(curvature.descent)
        longest = np.abs(x @ step).max(initial=0)
        effects = effects + step * LONGEST_STEP / max(longest, LONGEST_STEP)
        if longest < SETTLED:
            break
    return effects, curvature


def learned_variances(x: Design, counts: Counts, field: np.ndarray, first: np.ndarray, seed: int) -> np.ndarray:
    """Of each field's effects, by MacKay's rule: their sum of squares over how many of them the rows determine.

    That number is a trace, which one random solve a round estimates.
    """
    random, variances, effects = np.random.default_rng(seed), first, np.zeros(len(field))
    sizes = np.bincount(field, minlength=len(first))
    for done in range(LEARNING_ROUNDS):
        effects, curvature = most_probable(x, counts, variances[field], effects, 1 if done else 3)
        probe = x.sums(curvature.information**0.5 * random.choice([-1.0, 1.0], len(x.ad)))
        determined = np.bincount(field, probe * curvature.solve(probe), len(first)).clip(0, sizes)
        variances = (np.bincount(field, effects**2, len(first)) + TRUST * first) / (determined + TRUST)
    return variances
