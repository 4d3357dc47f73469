"""What the online model knows of each ad, in the parts that `current` publishes and `gme explain` shows."""

from typing import NamedTuple

import numpy as np

from gme_core.online.keys import AdKeys, family_of
from gme_core.online.weights import FADING_MEAN, FIRST_HOUR, LOADING, MEAN
from gme_pipeline.jobs.state.online import OnlineModel


class Effects(NamedTuple):
    """Each is named as its column in a state is, and has a row for each ad."""

    prior_click_rate: np.ndarray
    age_hours: np.ndarray
    own_effect: np.ndarray
    age_effect: np.ndarray
    attribute_effects: np.ndarray  # with a column for each of the model's attributes
    logit_offset: np.ndarray


def effects_of(online: OnlineModel, ads: AdKeys) -> Effects:
    weights = online.weights
    own = weights.at(ads.own, online.serving_hour)
    distinct, place = np.unique(ads.shared.keys, return_inverse=True)
    shared = weights.at(distinct, online.serving_hour)
    lasting = ads.shared.scales * shared[place, MEAN]
    whole = lasting + ads.shared.scales * shared[place, FADING_MEAN]

    fields = np.array([family.field for family in online.families])
    family = family_of(ads.shared.keys)
    attribute_effects = np.zeros((len(ads.own), len(online.attribute_names)))
    for column, name in enumerate(online.attribute_names):
        attribute_effects[:, column] = ads.shared.sums(whole * (fields == name)[family])

    # An ad's own effect is whatever its clicks add to the generated vector and the attributes' weights.
    expected = ads.prior_logit + ads.shared.sums(lasting)
    first_hour = own[:, FIRST_HOUR]
    offset = online.offset
    return Effects(
        prior_click_rate=online.click_rates(ads.prior_logit + ads.shared.sums(whole) - online.intercepts.anchor),
        age_hours=np.where(np.isfinite(first_hour), np.maximum(online.hour - first_hour, 0), np.nan),
        own_effect=own[:, MEAN] + own[:, FADING_MEAN] + (own[:, LOADING] - 1) * expected,
        age_effect=weights.age_logits(first_hour, online.hour, online.period_hours),
        attribute_effects=attribute_effects,
        logit_offset=(
            offset.logit_offsets(ads, online.hour, online.period_hours) if offset else np.full(len(ads.own), np.nan)
        ),
    )
