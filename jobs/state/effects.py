"""What the online model knows of each ad, in the parts that `current` publishes and `gme explain` shows.

A key names one weight of that model. An ad has its `own` key, and the `shared` keys of its attribute values.
"""

from typing import NamedTuple

import numpy as np

from gme_core.online.keys import AD, AdKeys, family_of, keys_of
from gme_core.online.weights import FIRST_HOUR
from gme_pipeline.jobs.state.online import OnlineModel


class Effects(NamedTuple):
    """The parts of ads' logits. Each field is named as its column in a state is, and has a row for each ad."""

    prior_click_rate: np.ndarray  # without the ad's own effect and its age's
    age_hours: np.ndarray
    own_effect: np.ndarray
    age_effect: np.ndarray
    attribute_effects: np.ndarray  # with a column for each of the model's attributes
    logit_offset: np.ndarray  # what to add to the logit of the logged ranker


def effects_of(online: OnlineModel, ads: AdKeys) -> Effects:
    """Split what the online model adds to each ad's logit into its attributes', its age's and its own effect."""
    weights = online.weights
    distinct_keys, key_index = np.unique(ads.shared.keys, return_inverse=True)
    key_effects = ads.shared.scales * weights.means(distinct_keys, online.serving_hour)[key_index]
    field_of_family = np.array([family.field for family in online.families])
    family_of_key = family_of(ads.shared.keys)
    attribute_effects = np.zeros((len(ads.own), len(online.attribute_names)))
    for column, name in enumerate(online.attribute_names):
        is_of_attribute = (field_of_family == name)[family_of_key]
        attribute_effects[:, column] = ads.shared.sums(key_effects * is_of_attribute)

    # An ad's own effect is whatever sets it apart from a twin that was never shown, other than its age.
    first_hour = weights.at(ads.own, online.serving_hour)[:, FIRST_HOUR]
    age_effect = weights.age_logits(first_hour, online.hour, online.period_hours)
    logit, _ = online.ad_logits(ads)
    unseen_keys = keys_of(AD, np.zeros_like(ads.own))  # no ad's ID hashes to 0
    twin_logit, _ = online.ad_logits(ads._replace(own=unseen_keys))
    twin_first_hour = np.array([np.inf])  # as for any ad that was never shown
    twin_age_effect = weights.age_logits(twin_first_hour, online.hour, online.period_hours)
    return Effects(
        prior_click_rate=online.click_rates(twin_logit - twin_age_effect),
        age_hours=np.where(np.isfinite(first_hour), np.maximum(online.hour - first_hour, 0), np.nan),
        own_effect=(logit - twin_logit) - (age_effect - twin_age_effect),
        age_effect=age_effect,
        attribute_effects=attribute_effects,
        logit_offset=online.logit_offsets(ads),
    )
