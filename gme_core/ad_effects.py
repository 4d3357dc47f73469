"""How much each group of features says about ads' click rates, and a regression on those features.

A group is a matrix with a row for each ad, such as the one-hot values of one attribute. An ad's logit is modelled as a
sum of Gaussian random effects, one for each group, plus an effect of its own. An ad counts for more the more
impressions it has and the more lately it was shown, so none needs to be left out for being small.
"""

from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import LinearOperator, cg
from scipy.special import logit

from gme_core.metrics import smoothed_rate

Matrix: TypeAlias = np.ndarray | sparse.csr_array
# Click rates are smoothed toward their mean with a prior under which ads' logits have this variance.
USUAL_VARIANCE = 0.2
# A group's variance starts here, and stays near it where the ads say little.
PRIOR_VARIANCE = 0.02
ROUNDS = 8  # of the fixed-point updates of the variances
SIMULATIONS = 5  # the simulated sets of logits that each round compares the real ones with
# The variances are estimated on this many ads at most. The effects are fitted on all.
MOST_ADS_FOR_VARIANCES = 20_000
# An ad's recency halves at a fixed interval after its last impression. Each such interval is cut into this many
# periods, and the ads that were last shown in one period share an effect.
PERIODS_PER_HALF_LIFE = 12


class Observations(NamedTuple):
    """Each ad's observed logit minus the mean logit, that observation's variance, and the period it is from."""

    logit: np.ndarray
    noise: np.ndarray
    period: np.ndarray


def observe(impressions: np.ndarray, clicks: np.ndarray, recency: np.ndarray) -> Observations:
    """Turn the ads' counts into Gaussian observations of their logits. Every ad must have an impression.

    Each ad's likelihood is approximated around its smoothed click rate, so that an ad without a click has a finite
    logit too. `recency` is a weight above 0 and at most 1.
    """
    clicks = np.minimum(clicks, impressions)
    mean_rate = smoothed_rate(clicks.sum(), impressions.sum())
    prior_impressions = 1 / (USUAL_VARIANCE * mean_rate * (1 - mean_rate))
    rate = (clicks + prior_impressions * mean_rate) / (impressions + prior_impressions)
    information = impressions * rate * (1 - rate)  # the Fisher information about the logit
    # This is the working response of iteratively reweighted least squares, less the mean.
    observed = logit(rate) + (clicks - impressions * rate) / information - logit(mean_rate)
    period = np.floor(-np.log2(recency) * PERIODS_PER_HALF_LIFE).astype(int)
    return Observations(logit=observed, noise=1 / (recency * information), period=period)


def variance_components(groups: Sequence[Matrix], observed: Observations) -> np.ndarray:
    """Return the variance of each group's effect, given that its rows have a length of about 1."""
    return _estimate_variances(_with_nuisances(groups, observed), observed)[: len(groups)]


def fit_effects(groups: Sequence[Matrix], observed: Observations) -> list[np.ndarray]:
    """Return each group's most probable coefficients, which is a ridge regression with a penalty for each group."""
    all_groups = _with_nuisances(groups, observed)
    variances = _estimate_variances(all_groups, observed)
    # The regression is solved in its dual form, with one coefficient for each ad.
    dual = _solve(all_groups, variances, observed.noise, observed.logit[:, None])[:, 0]
    return [variance * (dual @ group) for group, variance in zip(groups, variances, strict=False)]


def _with_nuisances(groups: Sequence[Matrix], observed: Observations) -> list[Matrix]:
    """Add the intercept, the periods and the ads' own effects, so that no group is credited with those."""
    ad_count = len(observed.logit)
    own_effects = sparse.eye_array(ad_count, dtype=np.float32, format="csr")
    periods = sparse.eye_array(observed.period.max(initial=0) + 1, dtype=np.float32, format="csr")[observed.period]
    return [*groups, np.ones((ad_count, 1), np.float32), periods, own_effects]


def _without_unshared(group: Matrix) -> Matrix:
    """Drop the values that only one ad holds, whose effect cannot be told from that ad's own."""
    if isinstance(group, np.ndarray):
        return group
    return group[:, np.flatnonzero(np.bincount(group.indices, minlength=group.shape[1]) > 1)]


def _estimate_variances(groups: Sequence[Matrix], observed: Observations) -> np.ndarray:
    """Maximize the marginal likelihood, by MacKay's fixed-point updates.

    A group's variance grows if its fitted effects are larger on the real logits than on ones simulated from the model.
    The last group is the ads' own effects.
    """
    variances = np.full(len(groups), PRIOR_VARIANCE)
    ads = observed.noise.argsort(stable=True)[:MOST_ADS_FOR_VARIANCES]  # the most precisely observed
    own_effects = groups[-1][ads][:, ads]
    groups = [*(_without_unshared(group[ads]) for group in groups[:-1]), own_effects]
    noise = observed.noise[ads]
    random = np.random.default_rng(0)
    # The simulated effects are drawn once with a variance of 1, and scaled in each round.
    effects = np.array([group @ random.standard_normal((group.shape[1], SIMULATIONS), np.float32) for group in groups])
    errors = np.sqrt(noise)[:, None] * random.standard_normal((len(ads), SIMULATIONS))
    if not len(ads):
        return variances
    for _ in range(ROUNDS):
        simulated = np.tensordot(np.sqrt(variances), effects, axes=1) + errors
        dual = _solve(groups, variances, noise, np.column_stack([observed.logit[ads], simulated]))
        # Times its squared variance, this is the squared norm of a group's fitted coefficients.
        squared_norms = np.array([np.square(group.T @ dual).sum(0) for group in groups])
        real_norms = squared_norms[:, 0]
        simulated_norms = squared_norms[:, 1:]
        degrees_of_freedom = variances * simulated_norms.mean(1)
        variances = (variances**2 * real_norms + PRIOR_VARIANCE) / (degrees_of_freedom + 1)
    return variances


def _solve(groups: Sequence[Matrix], variances: np.ndarray, noise: np.ndarray, logits: np.ndarray) -> np.ndarray:
    """Multiply each column of `logits` by the inverse of the ads' covariance, without ever forming that matrix.

    All columns are solved as one flattened system, by conjugate gradients.
    """
    diagonal = (noise + variances[-1])[:, None]  # the noise and the ads' own effects, which precondition the system

    def covariance_times(flat: np.ndarray) -> np.ndarray:
        columns = flat.reshape(logits.shape).astype(np.float32)
        group_terms = (
            variance * (group @ (group.T @ columns)) for group, variance in zip(groups, variances, strict=True)
        )
        return (noise[:, None] * columns + sum(group_terms)).ravel()

    shape = logits.size, logits.size
    covariance = LinearOperator(shape, covariance_times, dtype=float)
    preconditioner = LinearOperator(shape, lambda flat: (flat.reshape(logits.shape) / diagonal).ravel(), dtype=float)
    solution, _ = cg(covariance, logits.ravel(), rtol=1e-4, maxiter=500, M=preconditioner)
    return solution.reshape(logits.shape).astype(np.float32)
