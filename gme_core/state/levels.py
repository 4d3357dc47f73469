"""Each ad's level: how far its logit lies from its generated vector's.

    level = own effect + its traits' effects + its age's effect

Each effect has a Gaussian prior. A click counts half after a half-life, so that the effects can drift.
`traits` is [ads, effects] throughout, and `born` each ad's first hour: infinity if it is yet to be shown.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
from scipy import sparse

from gme_core.effects import Counts, Design, most_probable
from gme_core.state.cells import Cells
from gme_core.state.uncertainty import posterior_variances

AGES = 2.0 ** np.arange(9)  # in hours: the effect of age may take a step at each
AGE_VARIANCE = 0.02
HALF_LIVES = (24.0, 24.0 * 4, 24.0 * 16)
DAYS_TO_LEARN_ON = 3


class Belief(NamedTuple):
    level: np.ndarray
    variance: np.ndarray


def _none() -> np.ndarray:
    return np.zeros(0)


@dataclass(frozen=True)
class Levels:
    prior: np.ndarray  # the variance of each trait's effect
    own_variance: float
    cells: Cells
    age_variance: float = AGE_VARIANCE
    half_life: float = HALF_LIVES[1]
    # What the last fit found, and the next one starts from.
    effects: np.ndarray = field(default_factory=_none)
    posterior: np.ndarray = field(default_factory=_none)
    own: np.ndarray = field(default_factory=_none)
    ageing: np.ndarray = field(default_factory=_none)
    newborn: float = 0.0  # the effect of age on an ad that is yet to be shown
    observed_variance: float = 0.0  # of the level behind an average impression

    def with_learned_half_life(self, traits: sparse.csr_array, born: np.ndarray, now: float) -> "Levels":
        """The one with which each of the last days would have been predicted best from the days before it."""
        day = (now - self.cells.hour) // 24

        def losses(back: int) -> Iterator[float]:
            fit, later = replace(self, cells=self.cells.where(day > back)), self.cells.where(day == back)
            for half_life in HALF_LIVES:  # each fit starts from the last
                fit = replace(fit, half_life=half_life)._solved(traits, born, now - 24 * (back + 1))[0]
                logits = later.logit + (traits @ fit.effects + fit.own)[later.ad] + _is_past(later, born) @ fit.ageing
                yield later.rows @ np.logaddexp(0, logits) - later.clicks @ logits

        if not (days := np.unique(day)[:-1][:DAYS_TO_LEARN_ON].tolist()):
            return self
        return replace(self, half_life=HALF_LIVES[np.sum([[*losses(back)] for back in days], 0).argmin()])

    def fitted(self, traits: sparse.csr_array, born: np.ndarray, now: float, hours: float) -> tuple["Levels", Belief]:
        """With the belief in each ad's level over the coming `hours`. The cells are merged, so do not pile up."""
        cells = self.cells.merged(np.searchsorted(AGES, _age(self.cells, born), "right"), self.half_life)
        fit, information = replace(self, cells=cells)._solved(traits, born, now)
        shown = information.nonzero()[0]
        posterior, of_shown = posterior_variances(traits[shown], self.prior, self.own_variance, information[shown])
        # An ad that is yet to be shown will be as old as others were in their first such hours.
        young = cells.rows * (_age(cells, born) < hours)
        fit = replace(
            fit,
            posterior=posterior,
            newborn=young @ _is_past(cells, born) @ fit.ageing / max(young.sum(), 1e-9),
            observed_variance=information[shown] @ of_shown / max(information.sum(), 1e-9),
        )
        level, variance = fit.of_resting(traits, born, now, hours)
        variance[shown] = of_shown
        return fit, Belief(level + fit.own, variance)

    def of_resting(self, traits: sparse.csr_array, born: np.ndarray, now: float, hours: float) -> Belief:
        """Of ads without cells, by their siblings and their age."""
        level, variance = self.of_strangers(traits)
        lived = (born < np.inf).nonzero()[0]
        is_past = (((now + hours - born[lived])[:, None] - AGES) / hours).clip(0, 1)
        level[lived] += is_past @ self.ageing - self.newborn
        return Belief(level, variance)

    def widened(self, variances: np.ndarray, ads: int) -> "Levels":
        """With further effects that nothing is known of, and for so many ads."""
        prior, posterior = np.append(self.prior, variances), np.append(self.posterior, variances)
        effects, own = _padded(self.effects, len(prior)), _padded(self.own, ads)
        return replace(self, prior=prior, posterior=posterior, effects=effects, own=own)

    def of_strangers(self, traits: sparse.csr_array) -> Belief:
        """Of ads that were never shown, by their siblings alone."""
        squares = sparse.csr_array((traits.data**2, traits.indices, traits.indptr), traits.shape)
        return Belief(traits @ self.effects + self.newborn, squares @ self.posterior + self.own_variance)

    def _solved(self, traits: sparse.csr_array, born: np.ndarray, now: float) -> tuple["Levels", np.ndarray]:
        """Also the information on each ad. Only ads with cells, and their traits, enter the equations."""
        cells = self.cells
        ads, local = np.unique(cells.ad, return_inverse=True)
        held = traits[ads]
        used = np.bincount(held.indices, minlength=len(self.prior)).nonzero()[0]
        of_ads = sparse.hstack([sparse.eye_array(len(ads), format="csr"), held[:, used]], format="csr")
        design = Design(local, of_ads, sparse.csr_array(_is_past(cells, born), dtype=float))
        weight = 0.5 ** ((now - cells.hour) / self.half_life)
        priors = np.full(len(ads), self.own_variance), self.prior[used], np.full(len(AGES), self.age_variance)
        last = _padded(self.own, len(born))[ads], _padded(self.effects, len(self.prior))[used]
        start = np.concatenate([*last, _padded(self.ageing, len(AGES))])
        counts = Counts(cells.logit, weight * cells.rows, weight * cells.clicks)
        found, curvature = most_probable(design, counts, np.concatenate(priors), start)
        own, effects = np.zeros(len(born)), np.zeros(len(self.prior))
        own[ads], effects[used], ageing = np.split(found, [len(ads), -len(AGES)])
        information = np.bincount(cells.ad, curvature.information, len(born))
        return replace(self, own=own, effects=effects, ageing=ageing), information


def _age(cells: Cells, born: np.ndarray) -> np.ndarray:
    return cells.hour - born[cells.ad]


def _is_past(cells: Cells, born: np.ndarray) -> np.ndarray:
    return _age(cells, born)[:, None] >= AGES


def _padded(values: np.ndarray, size: int) -> np.ndarray:
    return np.pad(values, (0, size - len(values)))
