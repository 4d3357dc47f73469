"""The online model's posterior, and what it predicts.

A key's weight is the sum of two Gaussians: a lasting part and a fading part.
Each returns to its prior while no event touches the key, the lasting part over months.

An ad's own key is special. With `shared` for the ad's prior logit plus the lasting weights of its attribute values,

    the ad's lasting logit ~ Normal(mean + loading * shared, variance)

The loading starts at 1 and falls toward 0 as the ad's own clicks come in. This is the exact posterior of a
hierarchical model. So an ad's clicks count once, and a large ad tells no more about its brand than one ad can.

The same form lets the ad's prior be changed after the fact. Its neighbors in the graph do that whenever it is read.
"""

from dataclasses import dataclass

import numpy as np

from gme_core.online.keys import ACTIVITY_KEYS, AD, AGE_KEYS, BIAS_KEY, USER, AdKeys, KeyLists, age_buckets, family_of

# The columns of the priors, which have a row for each family. The half-life is the fading part's, in hours.
LASTING_PRIOR, FADING_PRIOR, HALF_LIFE = range(3)
# The columns of the posterior, which has a row for each key.
# Only an ad's key has a loading and a first hour, and only a user's key counts its impressions.
MEAN, VARIANCE, FADING_MEAN, FADING_VARIANCE, LAST_HOUR, LOADING, FIRST_HOUR, IMPRESSIONS = range(8)
# In that last column, an ad's key holds what the ad's clicks had added to `shared` when it was last shown.
OWN_EFFECT = IMPRESSIONS

LASTING_HALF_LIFE_DAYS = 180
FORGOTTEN_AFTER_HALF_LIVES = 5
AGES_IN_A_PERIOD = 4
# Neighbors of this total weight count as much as the prior does, for an ad's mean and for its variance.
PRIOR_NEIGHBORS = 10.0
# However alike earlier ads have been, the next one may differ from them by this variance.
LEAST_OWN_VARIANCE = 0.1 / 3


def families_in_use(priors: np.ndarray) -> np.ndarray:
    """Return for each family whether tuning has left either of its parts on."""
    return priors[:, LASTING_PRIOR] + priors[:, FADING_PRIOR] > 0


def predictive_shift(usual_logit: float, variance: np.ndarray) -> np.ndarray:
    """Return about how far the logit of the expected click rate lies above the mean of an uncertain logit.

    Where clicks are rare, an ad that may be far better or far worse than the mean gets more clicks than the mean does.
    The shift is taken at a logit that is usual for the log. At each ad's own logit it would shrink the differences
    between ads but not those between contexts, which ranks impressions worse.
    """
    p = 1 / (1 + np.exp(-usual_logit))
    return variance * (0.5 - p) / (1 + variance * p * (1 - p))


def prior_rows(priors: np.ndarray, keys: np.ndarray) -> np.ndarray:
    """Return the posterior of keys that no event has touched."""
    rows = np.zeros((len(keys), IMPRESSIONS + 1))
    family = family_of(keys)
    rows[:, VARIANCE] = priors[family, LASTING_PRIOR]
    rows[:, FADING_VARIANCE] = priors[family, FADING_PRIOR]
    rows[:, LOADING] = 1
    rows[:, FIRST_HOUR] = np.inf
    return rows


@dataclass(frozen=True)
class Weights:
    """An immutable posterior. `keys` are sorted, and `posterior` has a row for each."""

    priors: np.ndarray
    keys: np.ndarray
    posterior: np.ndarray

    @classmethod
    def untrained(cls, priors: np.ndarray) -> "Weights":
        keys = np.zeros(0, np.uint64)
        return cls(priors, keys, prior_rows(priors, keys))

    def where(self, is_kept: np.ndarray) -> "Weights":
        if is_kept.all():  # a copy may take gigabytes
            return self
        return Weights(self.priors, self.keys[is_kept], self.posterior[is_kept])

    def without(self, keys: np.ndarray) -> "Weights":
        return self.where(~np.isin(self.keys, keys))

    def without_faded(self, hour: float) -> "Weights":
        """Drop the keys that have returned to their prior, so that memory follows the active keys."""
        is_lasting = self.priors[:, LASTING_PRIOR] > 0
        half_life = np.where(is_lasting, 24 * LASTING_HALF_LIFE_DAYS, self.priors[:, HALF_LIFE])
        idle_hours = hour - self.posterior[:, LAST_HOUR]
        return self.where(idle_hours < FORGOTTEN_AFTER_HALF_LIVES * half_life[family_of(self.keys)])

    def at(self, keys: np.ndarray, hour: float) -> np.ndarray:
        """Return the posterior of any `keys` as it will be at the `hour`."""
        rows = prior_rows(self.priors, keys)
        place, is_known = self._find(keys)
        rows[is_known] = self._faded_rows(place[is_known], hour)
        return rows

    def means(self, keys: np.ndarray, hour: float) -> np.ndarray:
        """Return the weights of any `keys` at the `hour`. A user's includes the weight of their activity."""
        rows = self.at(keys, hour)
        means = rows[:, MEAN] + rows[:, FADING_MEAN]
        is_active = (family_of(keys) == USER) & (rows[:, IMPRESSIONS] >= 1)
        if is_active.any():
            bucket = np.log2(rows[is_active, IMPRESSIONS]).astype(int).clip(max=len(ACTIVITY_KEYS) - 1)
            means[is_active] += self.means(ACTIVITY_KEYS, hour)[bucket]
        return means

    def bias(self, hour: float) -> float:
        return float(self.means(BIAS_KEY, hour)[0])

    def context_logits(self, context: KeyLists, hour: float) -> np.ndarray:
        """Return what each row's context keys add to its logit at the `hour`."""
        distinct, place = np.unique(context.keys, return_inverse=True)
        return context.sums(context.scales * self.means(distinct, hour)[place])

    def ad_logits(self, ads: AdKeys, hour: float, period_hours: float) -> tuple[np.ndarray, np.ndarray]:
        """Return the mean and the variance of each ad's logit, without the global bias, in the coming period."""
        middle = hour + period_hours / 2
        own = self.at(ads.own, middle)
        neighbor_logit, variance_ratio = self.neighbor_prior(ads)
        kept = 1 / (1 - own[:, LOADING] + own[:, LOADING] / variance_ratio)
        distinct, place = np.unique(ads.shared.keys, return_inverse=True)
        shared = self.at(distinct, middle)

        def shared_sum(column: int, power: int) -> np.ndarray:
            return ads.shared.sums(shared[place, column] * ads.shared.scales**power)

        loading = kept * own[:, LOADING] / variance_ratio
        mean = kept * own[:, MEAN] + loading * (ads.prior_logit + neighbor_logit + shared_sum(MEAN, 1))
        mean += own[:, FADING_MEAN] + shared_sum(FADING_MEAN, 1)
        mean += self.age_logits(own[:, FIRST_HOUR], hour, period_hours)
        variance = kept * own[:, VARIANCE] + loading**2 * shared_sum(VARIANCE, 2)
        variance += own[:, FADING_VARIANCE] + shared_sum(FADING_VARIANCE, 2)
        return mean, variance

    def neighbor_prior(self, ads: AdKeys) -> tuple[np.ndarray, np.ndarray]:
        """Return the mean of each ad's own effect according to its neighbors, and its variance over the usual one.

        Neighbors pass on only their own effects, since what they share with the ad reaches it through shared keys.
        """
        neighbors = ads.neighbors
        if not (len(neighbors.keys) and len(self.keys) and self.priors[AD, LASTING_PRIOR]):
            return np.zeros(len(ads.own)), np.ones(len(ads.own))
        place, is_known = self._find(neighbors.keys)
        weight = neighbors.scales * is_known
        # A neighbor's effect has been shrunk by this factor, which is also the share of the usual variance it shows.
        evidence = 1 - self.posterior[place, LOADING]
        effect = self.posterior[place, OWN_EFFECT]
        support = PRIOR_NEIGHBORS + neighbors.sums(weight * evidence)
        mean = neighbors.sums(weight * effect) / support
        disagreement = neighbors.sums(weight * (effect - evidence * mean[neighbors.owners]) ** 2)
        usual_variance = self.priors[AD, LASTING_PRIOR]
        ratio = (PRIOR_NEIGHBORS + disagreement / usual_variance) / support
        return mean, np.maximum(ratio, min(LEAST_OWN_VARIANCE / usual_variance, 1))

    def age_logits(self, first_hour: np.ndarray, hour: float, period_hours: float) -> np.ndarray:
        """Return the mean weight of the ads' ages in the coming period. An ad that was never shown starts at 0."""
        ahead = (np.arange(AGES_IN_A_PERIOD) + 0.5) / AGES_IN_A_PERIOD * period_hours
        ages = np.maximum(hour - first_hour, 0)[:, None] + ahead
        return self.means(AGE_KEYS, hour + period_hours / 2)[age_buckets(ages)].mean(1)

    def _find(self, keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return each key's row, and whether it has one. For a key that has none, the row is another key's."""
        if not len(self.keys):
            return np.zeros(len(keys), np.int64), np.zeros(len(keys), bool)
        order = keys.argsort()  # in order, the searches stay within the processor's cache
        place = np.empty(len(keys), np.int64)
        place[order] = np.searchsorted(self.keys, keys[order]).clip(max=len(self.keys) - 1)
        return place, self.keys[place] == keys

    def _faded_rows(self, place: np.ndarray, hour: float) -> np.ndarray:
        """Return the posterior rows at `place`, decayed toward their priors until the `hour`."""
        rows = self.posterior[place]
        priors = self.priors[family_of(self.keys[place])]
        last_hour = rows[:, LAST_HOUR]
        midnights = np.maximum(hour // 24 - np.floor(last_hour / 24), 0)
        lasting = np.exp2(-midnights / LASTING_HALF_LIFE_DAYS)
        fading = np.exp2(-np.maximum(hour - last_hour, 0) / priors[:, HALF_LIFE])
        rows[:, MEAN] *= lasting
        rows[:, VARIANCE] += (1 - lasting**2) * (priors[:, LASTING_PRIOR] - rows[:, VARIANCE])
        rows[:, LOADING] += (1 - lasting) * (1 - rows[:, LOADING])
        rows[:, FADING_MEAN] *= fading
        rows[:, FADING_VARIANCE] += (1 - fading**2) * (priors[:, FADING_PRIOR] - rows[:, FADING_VARIANCE])
        return rows
