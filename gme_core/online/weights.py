"""The online model's posterior, and what it predicts.

A key is one feature value that has a weight, and its family is the feature: see `keys.py`.
A key's weight is the sum of two Gaussians: a lasting part and a fading part.
Each returns to its prior while no event touches the key, the lasting part over months.

An ad's own key is special. Let `shared` be the ranker's logit for the ad plus the lasting weights of its attribute
values, which it shares with other ads. Then

    the ad's lasting logit ~ Normal(mean + loading * shared, variance)

The loading starts at 1 and falls toward 0 as the ad's own clicks come in. This is the exact posterior of a
hierarchical model. So an ad's clicks count once, and a large ad tells no more about its brand than one ad can.

An ad's own effect is its lasting logit less `shared`. The form above lets the prior of that effect be changed after the
fact. `ad_logits` does so each time, with a prior that comes from the ad's neighbors in the graph.
"""

from dataclasses import dataclass

import numpy as np

from gme_core.online.decay import (
    LASTING_HALF_LIFE_DAYS,
    decay_after,
    decayed_loading,
    decayed_variance,
    midnights_between,
)
from gme_core.online.keys import (
    ACTIVITY_KEYS,
    AD,
    AGE_KEYS,
    BIAS_KEY,
    USER,
    AdKeys,
    KeyLists,
    activity_buckets,
    age_buckets,
    family_of,
)

# The columns of the priors, which have a row for each family: the prior variances of the two parts, whose prior means
# are 0, and the fading part's half-life in hours.
LASTING_PRIOR, FADING_PRIOR, HALF_LIFE = range(3)
# The columns of the posterior, which has a row for each key. MEAN and VARIANCE are the lasting part's.
# LAST_HOUR and FIRST_HOUR are the times of the key's latest and first events, in hours since 1970.
# Only an ad's key has a loading and a first hour, and only a user's key counts its impressions.
POSTERIOR_COLUMNS = 8
MEAN, VARIANCE, FADING_MEAN, FADING_VARIANCE, LAST_HOUR, LOADING, FIRST_HOUR, IMPRESSIONS = range(POSTERIOR_COLUMNS)
# In that last column, an ad's key holds the ad's own effect as of its last impression.
OWN_EFFECT = IMPRESSIONS

FORGOTTEN_AFTER_HALF_LIVES = 5
AGES_IN_A_PERIOD = 4  # the times within a period over which the weight of an ad's age is averaged
# Neighbors of this total weight count as much as the prior does, for an ad's mean and for its variance.
PRIOR_NEIGHBORS = 10.0
# However alike earlier ads have been, the next one may differ from them by this variance.
LEAST_OWN_VARIANCE = 0.1 / 3


def families_in_use(priors: np.ndarray) -> np.ndarray:
    """Return for each family whether it can learn, which takes a prior variance above 0 in either part."""
    return priors[:, LASTING_PRIOR] + priors[:, FADING_PRIOR] > 0


def predictive_shift(usual_logit: float, variance: np.ndarray) -> np.ndarray:
    """Return about how far the logit of the expected click rate lies above the mean of an uncertain logit.

    Where clicks are rare, an ad that may be far better or far worse than the mean gets more clicks than the mean does.
    The shift is computed at `usual_logit`, which is typical of the whole log. Computed at each ad's own logit, it would
    shrink the differences between ads but not those between contexts, which ranks impressions worse.
    """
    p = 1 / (1 + np.exp(-usual_logit))
    return variance * (0.5 - p) / (1 + variance * p * (1 - p))


def prior_rows(priors: np.ndarray, keys: np.ndarray) -> np.ndarray:
    """Return the posterior of keys that no event has touched."""
    rows = np.zeros((len(keys), POSTERIOR_COLUMNS))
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
        half_life = np.where(is_lasting, 24 * LASTING_HALF_LIFE_DAYS, self.priors[:, HALF_LIFE])  # in hours, by family
        idle_hours = hour - self.posterior[:, LAST_HOUR]
        return self.where(idle_hours < FORGOTTEN_AFTER_HALF_LIVES * half_life[family_of(self.keys)])

    def at(self, keys: np.ndarray, hour: float) -> np.ndarray:
        """Return the posterior of any `keys` as it will be at the `hour`."""
        rows = prior_rows(self.priors, keys)
        row_numbers, is_known = self._find(keys)
        rows[is_known] = self._faded_rows(row_numbers[is_known], hour)
        return rows

    def means(self, keys: np.ndarray, hour: float) -> np.ndarray:
        """Return the weights of any `keys` at the `hour`.

        A user's includes the weight of their activity, which is their number of impressions, bucketed by powers of two.
        """
        rows = self.at(keys, hour)
        means = rows[:, MEAN] + rows[:, FADING_MEAN]
        is_active = (family_of(keys) == USER) & (rows[:, IMPRESSIONS] >= 1)
        if is_active.any():
            bucket = activity_buckets(rows[is_active, IMPRESSIONS])
            means[is_active] += self.means(ACTIVITY_KEYS, hour)[bucket]
        return means

    def bias(self, hour: float) -> float:
        return float(self.means(BIAS_KEY, hour)[0])

    def context_logits(self, context: KeyLists, hour: float) -> np.ndarray:
        """Return what each row's context keys add to its logit at the `hour`."""
        distinct_keys, distinct_index = np.unique(context.keys, return_inverse=True)
        return context.sums(context.scales * self.means(distinct_keys, hour)[distinct_index])

    def ad_logits(self, ads: AdKeys, hour: float, period_hours: float) -> tuple[np.ndarray, np.ndarray]:
        """Return the mean and the variance of each ad's logit in the `period_hours` that follow the `hour`.

        The global bias is left out.
        """
        middle_hour = hour + period_hours / 2
        own = self.at(ads.own, middle_hour)
        neighbor_logit, variance_ratio = self.neighbor_prior(ads)
        # Replacing the usual prior variance with the neighbors' multiplies the ad's posterior variance by this.
        rescaling = 1 / (1 - own[:, LOADING] + own[:, LOADING] / variance_ratio)
        distinct_keys, distinct_index = np.unique(ads.shared.keys, return_inverse=True)
        shared = self.at(distinct_keys, middle_hour)

        def shared_mean(column: int) -> np.ndarray:
            return ads.shared.sums(shared[distinct_index, column] * ads.shared.scales)

        def shared_variance(column: int) -> np.ndarray:
            return ads.shared.sums(shared[distinct_index, column] * ads.shared.scales**2)

        loading = rescaling * own[:, LOADING] / variance_ratio
        mean = rescaling * own[:, MEAN] + loading * (ads.prior_logit + neighbor_logit + shared_mean(MEAN))
        mean += own[:, FADING_MEAN] + shared_mean(FADING_MEAN)
        mean += self.age_logits(own[:, FIRST_HOUR], hour, period_hours)
        variance = rescaling * own[:, VARIANCE] + loading**2 * shared_variance(VARIANCE)
        variance += own[:, FADING_VARIANCE] + shared_variance(FADING_VARIANCE)
        return mean, variance

    def neighbor_prior(self, ads: AdKeys) -> tuple[np.ndarray, np.ndarray]:
        """Return the prior that each ad's neighbors give its own effect, as a mean and a variance ratio.

        The ratio is to the usual variance, which is the lasting prior of the family AD. Neighbors pass on only their
        own effects, since what they share with the ad reaches it through shared keys.
        """
        neighbors = ads.neighbors
        if not (len(neighbors.keys) and len(self.keys) and self.priors[AD, LASTING_PRIOR]):
            return np.zeros(len(ads.own)), np.ones(len(ads.own))
        row_numbers, is_known = self._find(neighbors.keys)
        weight = neighbors.scales * is_known
        # Evidence rises from 0 to 1 with a neighbor's impressions. Its estimated effect is shrunk toward 0 by this
        # factor, so the estimate is expected to vary by this share of the usual variance.
        evidence = 1 - self.posterior[row_numbers, LOADING]
        effect = self.posterior[row_numbers, OWN_EFFECT]
        total_evidence = PRIOR_NEIGHBORS + neighbors.sums(weight * evidence)
        mean = neighbors.sums(weight * effect) / total_evidence
        disagreement = neighbors.sums(weight * (effect - evidence * mean[neighbors.owners]) ** 2)
        usual_variance = self.priors[AD, LASTING_PRIOR]
        ratio = (PRIOR_NEIGHBORS + disagreement / usual_variance) / total_evidence
        return mean, np.maximum(ratio, min(LEAST_OWN_VARIANCE / usual_variance, 1))

    def age_logits(self, first_hour: np.ndarray, hour: float, period_hours: float) -> np.ndarray:
        """Return the mean weight of the ads' ages in the coming period. An ad that was never shown starts at 0."""
        hours_ahead = (np.arange(AGES_IN_A_PERIOD) + 0.5) / AGES_IN_A_PERIOD * period_hours
        ages = np.maximum(hour - first_hour, 0)[:, None] + hours_ahead
        bucket_weights = self.means(AGE_KEYS, hour + period_hours / 2)
        return bucket_weights[age_buckets(ages)].mean(1)

    def _find(self, keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return each key's row, and whether it has one. For a key that has none, the row is another key's."""
        if not len(self.keys):
            return np.zeros(len(keys), np.int64), np.zeros(len(keys), bool)
        order = keys.argsort()  # in order, the searches stay within the processor's cache
        row_numbers = np.empty(len(keys), np.int64)
        row_numbers[order] = np.searchsorted(self.keys, keys[order]).clip(max=len(self.keys) - 1)
        return row_numbers, self.keys[row_numbers] == keys

    def _faded_rows(self, row_numbers: np.ndarray, hour: float) -> np.ndarray:
        """Return the rows of the posterior with these numbers, decayed toward their priors until the `hour`."""
        rows = self.posterior[row_numbers]
        priors = self.priors[family_of(self.keys[row_numbers])]
        last_hour = rows[:, LAST_HOUR]
        later_hour = np.maximum(hour, last_hour)
        decay = decay_after(midnights_between(last_hour, later_hour), LASTING_HALF_LIFE_DAYS)
        rows[:, MEAN] *= decay
        rows[:, VARIANCE] = decayed_variance(rows[:, VARIANCE], priors[:, LASTING_PRIOR], decay)
        rows[:, LOADING] = decayed_loading(rows[:, LOADING], decay)
        decay = decay_after(later_hour - last_hour, priors[:, HALF_LIFE])
        rows[:, FADING_MEAN] *= decay
        rows[:, FADING_VARIANCE] = decayed_variance(rows[:, FADING_VARIANCE], priors[:, FADING_PRIOR], decay)
        return rows
