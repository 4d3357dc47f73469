"""Finding each family's prior variances and half-life by progressive validation: predict a period, then learn it.

A family is one feature of the online model, or one cross of two. Each of its weights has a lasting part and a fading
part, each with a prior variance, and the fading part has a half-life. A part whose variance is 0 is off.
Each of these three priors is searched on a grid, and an index into a grid is called a place.
"""

from itertools import pairwise
from typing import NamedTuple

import numpy as np

from gme_core.online.kernels import SlotBatch, learn_rows, run_rows
from gme_core.online.keys import ACTIVITY, AD, AGE, BIAS, Events
from gme_core.online.learning import Learner
from gme_core.online.weights import FADING_PRIOR, HALF_LIFE, LASTING_PRIOR, Weights, families_in_use, prior_rows

VARIANCES = (0.0, *(0.1 * 3.0**power for power in range(-4, 4)))
HALF_LIVES = tuple(18 * 3.0**power for power in range(-2, 4))  # in hours
GRIDS = {LASTING_PRIOR: VARIANCES, FADING_PRIOR: VARIANCES, HALF_LIFE: HALF_LIVES}
# These are places in VARIANCES.
OFF = 0
LEAST = 1  # about 0.001
TINY = 2  # about 0.004
SMALL = 3  # about 0.01
MODERATE = 4  # about 0.03
USUAL = 5  # 0.1
WIDE = 7  # 0.9
USUAL_HALF_LIFE = 2  # the place of 18 hours in HALF_LIVES
SWEEPS = 2  # the most passes over all priors
# The loss is summed over rows, in nats. A smaller gain is noise, so a short log keeps the starting priors.
SMALLEST_GAIN = 0.5


class SearchSpace(NamedTuple):
    """The places in the grids at which a search starts, and its lower and upper bounds. Each row is a family."""

    start: np.ndarray
    lowest: np.ndarray
    highest: np.ndarray

    @classmethod
    def of_whole_grids(cls, families: int) -> "SearchSpace":
        """Return a search with no bounds but the grids' ends, which starts with every part off."""
        lowest = np.zeros((families, len(GRIDS)), int)
        start = lowest.copy()
        start[:, HALF_LIFE] = USUAL_HALF_LIFE
        last_places = np.array([len(grid) - 1 for grid in GRIDS.values()])
        return cls(start, lowest, highest=lowest + last_places)

    @classmethod
    def for_clicks(cls, is_cross: np.ndarray) -> "SearchSpace":
        """Return the search for a model of clicks. A cross is off until it has shown a gain."""
        search = cls.of_whole_grids(len(is_cross))
        search.start[:, LASTING_PRIOR] = np.where(is_cross, OFF, MODERATE)
        search.start[BIAS, LASTING_PRIOR] = WIDE
        search.start[AGE, LASTING_PRIOR] = SMALL
        search.start[AD, LASTING_PRIOR] = USUAL
        search.start[ACTIVITY, LASTING_PRIOR] = OFF
        search.start[BIAS, FADING_PRIOR] = SMALL
        # Whatever the past was like, the whole log's rate may shift, and the next ad may be unlike the others.
        search.lowest[BIAS, LASTING_PRIOR] = WIDE
        search.lowest[AD, LASTING_PRIOR] = MODERATE
        return search

    @classmethod
    def for_errors(cls, is_shared: np.ndarray) -> "SearchSpace":
        """Return the search for the model of the offset that corrects the logits of the logged ranker.

        No weight lasts, as that ranker may change at any time. `is_shared` marks the families whose values several ads
        can share, such as the brand.
        """
        search = cls.of_whole_grids(len(is_shared))
        search.start[is_shared, FADING_PRIOR] = SMALL
        search.start[BIAS, FADING_PRIOR] = USUAL
        search.start[AGE, FADING_PRIOR] = SMALL
        search.start[AD, FADING_PRIOR] = MODERATE
        search.highest[:, LASTING_PRIOR] = OFF
        starts_off = search.start[:, FADING_PRIOR] == OFF
        search.highest[starts_off, FADING_PRIOR] = OFF
        search.highest[:, HALF_LIFE] = USUAL_HALF_LIFE + 1
        # However good the ranker has been, the next one may be worse.
        search.lowest[BIAS, FADING_PRIOR] = TINY
        search.lowest[AD, FADING_PRIOR] = LEAST
        return search

    def only(self, is_searched: np.ndarray) -> "SearchSpace":
        """Return a search of these families, in which the others keep their starting priors."""
        lowest, highest = (np.where(is_searched[:, None], bound, self.start) for bound in (self.lowest, self.highest))
        return SearchSpace(self.start, lowest, highest)


def priors_at(places: np.ndarray) -> np.ndarray:
    """Return the priors that the `places` in the grids stand for."""
    return np.column_stack([np.take(grid, places[:, column]) for column, grid in GRIDS.items()])


def tune_priors(events: Events, period: np.ndarray, search: SearchSpace) -> np.ndarray:
    """Return the priors with the lowest progressive loss, by a search along one prior at a time.

    `period` numbers each row's period and never falls.
    """
    places = search.start
    validation = ProgressiveValidation(events, period, priors_at(places))
    best_loss = validation.loss(priors_at(places))
    hours_spanned = np.ptp(events.hour)  # if all events have one time, nothing fades
    columns = [*GRIDS] if hours_spanned else [LASTING_PRIOR]
    for _ in range(SWEEPS):
        loss_before_sweep = best_loss
        for family, column in np.ndindex(len(places), len(columns)):
            for direction in (1, -1):
                loss_before_steps = best_loss
                while True:
                    trial = _step_along_grid(search, places, family, column, direction)
                    if trial is None:
                        break
                    loss = validation.loss(priors_at(trial))
                    # Switching a part off saves time and memory, so it need not gain anything.
                    is_off = column != HALF_LIFE and trial[family, column] == OFF
                    required_gain = 0.0 if is_off else SMALLEST_GAIN
                    if not loss < best_loss - required_gain:
                        break
                    places = trial
                    best_loss = loss
                if best_loss < loss_before_steps:
                    break  # this direction helped, so the other is not tried
        if best_loss == loss_before_sweep:
            break
    return priors_at(places)


def _step_along_grid(
    search: SearchSpace, places: np.ndarray, family: int, column: int, direction: int
) -> np.ndarray | None:
    """Return the places one step along one prior, or None if that step makes no sense."""
    place = places[family, column] + direction
    if column == HALF_LIFE and places[family, FADING_PRIOR] == OFF:
        return None
    if column != HALF_LIFE and places[family, column] == OFF and direction > 0:
        place = SMALL  # a part that is off is tried with a small variance, but not the smallest
    if not search.lowest[family, column] <= place <= search.highest[family, column]:
        return None
    trial = places.copy()
    trial[family, column] = place
    return trial


class ProgressiveValidation:
    """A replay of the same events, which can be repeated under any priors."""

    def __init__(self, events: Events, period: np.ndarray, priors: np.ndarray) -> None:
        learner = Learner(Weights.untrained(priors))
        batch = learner.batch_of(events)
        period_starts = np.flatnonzero(np.diff(period, prepend=-np.inf))
        self.bounds = np.append(period_starts, len(period)).tolist()
        # Predicting a row decays its keys up to the row's time, which cannot be undone. So a period's rows all get its
        # first hour, and can still be learned after they have been predicted.
        self.batch = batch._replace(hour=batch.hour[period_starts].repeat(np.diff(self.bounds)))
        self.keys = learner.keys[: learner.count]
        self.family = learner.family
        self.context_family = self.family[batch.context_slots]

    def loss(self, priors: np.ndarray) -> float:
        """Return the summed log loss of predicting each period from those before it."""
        batch = self._without_unused(families_in_use(priors))
        posterior = prior_rows(priors, self.keys)
        loss = 0.0
        for start, end in pairwise(self.bounds):
            # The first period has no past. Its loss would only say how good the starting logit is.
            if start:
                loss += run_rows(posterior, self.family, priors, batch, start, end, share=0.0)  # only predicts
            learn_rows(posterior, self.family, priors, batch, start, end)
        return loss

    def _without_unused(self, is_on: np.ndarray) -> SlotBatch:
        """Drop the context's keys of the families that are off, which most crosses are."""
        batch = self.batch
        kept_entries = np.flatnonzero(is_on[self.context_family])
        return batch._replace(
            context_starts=np.searchsorted(kept_entries, batch.context_starts),
            context_slots=batch.context_slots[kept_entries],
            context_scales=batch.context_scales[kept_entries],
        )
