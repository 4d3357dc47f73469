"""The online model's loops, compiled by Numba. The update is assumed-density filtering, one row at a time.

A key is one feature value that has a weight, and its slot is its row in `posterior`. `family` gives each slot's
feature, which is its row in `priors`. A key's weight enters the logit multiplied by the key's scale.

Each weight is the sum of two Gaussians: a lasting part, and a fading part that soon returns to its prior. An ad's
lasting logit is its own key's mean plus `loading * shared`. Here `shared` is the ranker's logit for the ad plus the
lasting weights of its attribute values, and the loading falls from 1 toward 0 as the ad's own clicks come in.
`weights.py` explains this model and the columns.
"""

import math
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
from numba import njit

from gme_core.online.decay import (
    LASTING_HALF_LIFE_DAYS,
    decay_after,
    decayed_loading,
    decayed_variance,
    midnights_between,
)
from gme_core.online.keys import USER, activity_buckets
from gme_core.online.memory import prefetch
from gme_core.online.weights import (
    FADING_MEAN,
    FADING_PRIOR,
    FADING_VARIANCE,
    HALF_LIFE,
    IMPRESSIONS,
    LAST_HOUR,
    LASTING_PRIOR,
    LOADING,
    MEAN,
    OWN_EFFECT,
    VARIANCE,
    predictive_shift,
)

EMPTY = -1  # in place of a slot
# Newton's method works in logits. No step exceeds LONGEST_STEP, and one under SETTLED_STEP is the last.
LONGEST_STEP = 1.0
SETTLED_STEP = 0.1
MOST_STEPS = 30
# How far ahead of their use rows and keys are fetched from memory.
ROWS_AHEAD = 2
KEYS_AHEAD = 16
# A row may be a total of many impressions. `learn_rows` first learns this many impressions of an average row, and then
# multiplies the learned share by PORTION_GROWTH until it is whole.
FIRST_PORTION = 100
PORTION_GROWTH = 4

# These loops allocate nothing, so `_nrt` turns off reference counting, which would take longer than the arithmetic.
OPTIONS: dict[str, Any] = {"error_model": "numpy", "_nrt": False}
inlined = njit(forceinline=True, **OPTIONS)
# The formulas that the predictions use too, compiled for single numbers.
_activity_bucket = inlined(activity_buckets)
_decay_after = inlined(decay_after)
_decayed_loading = inlined(decayed_loading)
_decayed_variance = inlined(decayed_variance)
_midnights_between = inlined(midnights_between)
_predictive_shift = inlined(predictive_shift)


def compile_loop(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compile a function with Numba, and cache the machine code on disk if possible."""
    dispatcher = njit(nogil=True, **OPTIONS)(function)
    with suppress(RuntimeError):  # where no folder is writable, each process compiles for itself
        dispatcher.enable_caching()
    return dispatcher


class SlotBatch(NamedTuple):
    """`Events` in which each key is replaced by its slot.

    The `shared_` arrays list the keys of each ad's attribute values, and the `context_` arrays those of each row's
    context. List `i` runs from `starts[i]` to `starts[i + 1]` in the slots and the scales.
    """

    ad_slots: np.ndarray  # each ad's own key
    prior_logit: np.ndarray  # the ranker's logit for each ad in a typical context
    shared_starts: np.ndarray
    shared_slots: np.ndarray
    shared_scales: np.ndarray
    ad: np.ndarray  # each row's index among the ads
    hour: np.ndarray  # each row's time, in hours since 1970
    impressions: np.ndarray
    clicks: np.ndarray
    context_logit: np.ndarray  # how far the ranker's logit for each row lies above its ad's `prior_logit`
    bias_slot: int
    age_slots: np.ndarray  # for each row, the key of its ad's age
    activity_slots: np.ndarray  # entry n is the key of users who have had 2 ** n impressions, but not twice that
    context_starts: np.ndarray
    context_slots: np.ndarray
    context_scales: np.ndarray


@compile_loop
def assign_slots(index: np.ndarray, stored: np.ndarray, count: int, keys: np.ndarray, slots: np.ndarray) -> tuple:
    """Fill in the `slots` of the `keys`, and append unknown ones to the `count` keys that are `stored`.

    `index` is a hash table of slots with linear probing, whose length is a power of two. A key is a hash already.
    Return how many keys were done before `stored` filled up, and the new count.
    """
    mask = np.uint64(len(index) - 1)
    for done, key in enumerate(keys):
        if done + KEYS_AHEAD < len(keys):
            prefetch(index, keys[done + KEYS_AHEAD] & mask)
        bucket = key & mask
        while index[bucket] != EMPTY and stored[index[bucket]] != key:
            bucket = (bucket + np.uint64(1)) & mask
        if index[bucket] == EMPTY:
            if count == len(stored):
                return done, count
            index[bucket] = count
            stored[count] = key
            count += 1
        slots[done] = index[bucket]
    return len(keys), count


@inlined
def _prefetch_row(posterior: np.ndarray, batch: SlotBatch, row: int) -> None:
    ad = batch.ad[row]
    prefetch(posterior, batch.ad_slots[ad])
    for entry in range(batch.shared_starts[ad], batch.shared_starts[ad + 1]):
        prefetch(posterior, batch.shared_slots[entry])
    for entry in range(batch.context_starts[row], batch.context_starts[row + 1]):
        prefetch(posterior, batch.context_slots[entry])


@inlined
def _fade(posterior: np.ndarray, family: np.ndarray, priors: np.ndarray, slot: int, hour: float) -> None:
    """Decay a key's posterior toward its prior, for the time from its last event to the `hour`."""
    last_hour = posterior[slot, LAST_HOUR]
    if hour > last_hour:
        posterior[slot, LAST_HOUR] = hour
        fading_prior = priors[family[slot], FADING_PRIOR]
        if fading_prior > 0:
            decay = _decay_after(hour - last_hour, priors[family[slot], HALF_LIFE])
            posterior[slot, FADING_MEAN] *= decay
            posterior[slot, FADING_VARIANCE] = _decayed_variance(posterior[slot, FADING_VARIANCE], fading_prior, decay)
        midnights = _midnights_between(last_hour, hour)
        if midnights:
            decay = _decay_after(midnights, LASTING_HALF_LIFE_DAYS)
            lasting_prior = priors[family[slot], LASTING_PRIOR]
            posterior[slot, MEAN] *= decay
            posterior[slot, VARIANCE] = _decayed_variance(posterior[slot, VARIANCE], lasting_prior, decay)
            posterior[slot, LOADING] = _decayed_loading(posterior[slot, LOADING], decay)


@inlined
def _update(
    posterior: np.ndarray, slot: int, lasting_factor: float, fading_factor: float, gradient: float, gain: float
) -> None:
    """Update a key whose two parts enter the logit with these factors.

    A part's mean moves by its covariance with the logit times `gradient`. Its variance falls by the square of that
    covariance times `gain`, as in a Kalman filter.
    """
    covariance = lasting_factor * posterior[slot, VARIANCE]
    posterior[slot, MEAN] += covariance * gradient
    posterior[slot, VARIANCE] -= covariance * covariance * gain
    covariance = fading_factor * posterior[slot, FADING_VARIANCE]
    posterior[slot, FADING_MEAN] += covariance * gradient
    posterior[slot, FADING_VARIANCE] -= covariance * covariance * gain


@inlined
def _most_probable_shift(mean: float, variance: float, impressions: float, clicks: float) -> tuple[float, float, float]:
    """Find by Newton's method the mode of a logit's posterior, given its Gaussian prior and one row's clicks.

    Return the mode's distance from the prior `mean`, and the likelihood's curvature and the click rate near the mode.
    """
    shift = 0.0
    p = 0.0
    curvature = 0.0
    for iteration in range(MOST_STEPS):
        p = 1 / (1 + math.exp(-mean - shift))
        curvature = impressions * p * (1 - p)
        step = (variance * (clicks - impressions * p) - shift) / (1 + variance * curvature)
        longest = LONGEST_STEP - 0.9 * iteration / MOST_STEPS  # the cap shrinks, so that the steps cannot cycle
        shift += min(max(step, -longest), longest)
        if abs(step) < SETTLED_STEP:
            break
    return shift, curvature, p


@compile_loop
def learn_rows(
    posterior: np.ndarray, family: np.ndarray, priors: np.ndarray, batch: SlotBatch, start: int, end: int
) -> None:
    """Learn from the rows from `start` to `end`.

    Large totals of the same time are learned in growing portions, as if their impressions had come interleaved.
    Otherwise the first ads would be fitted for good to shared weights that have yet to settle.
    """
    while start < end:
        same_time_end = start
        impressions = 0.0
        while same_time_end < end and batch.hour[same_time_end] == batch.hour[start]:
            impressions += batch.impressions[same_time_end]
            same_time_end += 1
        learned_share = 0.0
        share = min(FIRST_PORTION * (same_time_end - start) / impressions, 1.0)
        while learned_share < 1:
            run_rows(posterior, family, priors, batch, start, same_time_end, share - learned_share)
            learned_share = share
            share = min(PORTION_GROWTH * share, 1.0)
        start = same_time_end


@compile_loop
def run_rows(
    posterior: np.ndarray, family: np.ndarray, priors: np.ndarray, batch: SlotBatch, start: int, end: int, share: float
) -> float:
    """Learn from this `share` of each row. With a share of 0, only predict the rows and return their log loss."""
    loss = 0.0
    for row in range(start, end):
        if row + ROWS_AHEAD < end:
            _prefetch_row(posterior, batch, row + ROWS_AHEAD)
        ad = batch.ad[row]
        hour = batch.hour[row]
        ad_slot = batch.ad_slots[ad]
        _fade(posterior, family, priors, ad_slot, hour)

        # Sum the row's weights. `shared` reaches the logit through the ad's loading, and `rest` reaches it directly.
        shared_mean = batch.prior_logit[ad]
        shared_variance = 0.0
        rest_mean = batch.context_logit[row] + posterior[ad_slot, FADING_MEAN]
        rest_variance = posterior[ad_slot, FADING_VARIANCE]
        for entry in range(batch.shared_starts[ad], batch.shared_starts[ad + 1]):
            slot = batch.shared_slots[entry]
            scale = batch.shared_scales[entry]
            _fade(posterior, family, priors, slot, hour)
            shared_mean += scale * posterior[slot, MEAN]
            shared_variance += scale * scale * posterior[slot, VARIANCE]
            rest_mean += scale * posterior[slot, FADING_MEAN]
            rest_variance += scale * scale * posterior[slot, FADING_VARIANCE]
        ad_fading_variance = rest_variance  # so far, only the fading parts of the ad and its attributes
        user_slot = EMPTY
        for entry in range(batch.context_starts[row], batch.context_starts[row + 1]):
            slot = batch.context_slots[entry]
            scale = batch.context_scales[entry]
            _fade(posterior, family, priors, slot, hour)
            rest_mean += scale * (posterior[slot, MEAN] + posterior[slot, FADING_MEAN])
            rest_variance += scale * scale * (posterior[slot, VARIANCE] + posterior[slot, FADING_VARIANCE])
            if family[slot] == USER:
                user_slot = slot
        activity_slot = EMPTY
        if user_slot != EMPTY and posterior[user_slot, IMPRESSIONS] >= 1:
            activity_slot = batch.activity_slots[_activity_bucket(posterior[user_slot, IMPRESSIONS])]
        common_slots = batch.bias_slot, np.int64(batch.age_slots[row]), np.int64(activity_slot)
        for slot in common_slots:
            if slot != EMPTY:
                _fade(posterior, family, priors, slot, hour)
                rest_mean += posterior[slot, MEAN] + posterior[slot, FADING_MEAN]
                rest_variance += posterior[slot, VARIANCE] + posterior[slot, FADING_VARIANCE]

        loading = posterior[ad_slot, LOADING]
        ad_mean = posterior[ad_slot, MEAN] + loading * shared_mean
        ad_variance = posterior[ad_slot, VARIANCE] + loading * loading * shared_variance
        mean = ad_mean + rest_mean
        published_variance = ad_variance + ad_fading_variance  # that of the ad's logit, without the context
        if share == 0:
            # Predict the expected click rate, as serving does, and not the rate at the mean logit.
            mean += _predictive_shift(batch.prior_logit[ad] + batch.context_logit[row], published_variance)
            softplus = max(mean, 0.0) + math.log(1 + math.exp(-abs(mean)))
            loss += batch.impressions[row] * softplus - batch.clicks[row] * mean
            continue

        # Update the logit as a whole, and then give each weight its part of that change.
        variance = ad_variance + rest_variance
        impressions = share * batch.impressions[row]
        shift, curvature, p = _most_probable_shift(mean, variance, impressions, share * batch.clicks[row])
        gain = curvature / (1 + variance * curvature)
        # The posterior is skewed, so the step to its mode is corrected toward its mean. Predictions allow only for the
        # variance of the ad's logit, so the correction counts only that variance. The other weights thereby absorb the
        # effect that their own variance has on the expected click rate.
        skew = published_variance * (0.5 - p) * gain / (1 + variance * curvature)
        gradient = shift / variance - skew
        for entry in range(batch.shared_starts[ad], batch.shared_starts[ad + 1]):
            scale = batch.shared_scales[entry]
            _update(posterior, batch.shared_slots[entry], loading * scale, scale, gradient, gain)
        for slot in common_slots:
            if slot != EMPTY:
                _update(posterior, slot, 1.0, 1.0, gradient, gain)
        if user_slot != EMPTY:
            posterior[user_slot, IMPRESSIONS] += impressions
        for entry in range(batch.context_starts[row], batch.context_starts[row + 1]):
            scale = batch.context_scales[entry]
            _update(posterior, batch.context_slots[entry], scale, scale, gradient, gain)

        # The ad's own key comes last. Its fading part is updated like any other.
        _update(posterior, ad_slot, 0.0, 1.0, gradient, gain)
        # Its lasting part is conditional on `shared`. The variance and the loading shrink by the same factor, and the
        # mean then follows from the new means of the ad's logit and of `shared`.
        shrinkage = 1 / (1 + posterior[ad_slot, VARIANCE] * curvature / (1 + rest_variance * curvature))
        posterior[ad_slot, VARIANCE] *= shrinkage
        posterior[ad_slot, LOADING] *= shrinkage
        ad_mean += ad_variance * gradient
        shared_mean += loading * shared_variance * gradient
        posterior[ad_slot, MEAN] = ad_mean - posterior[ad_slot, LOADING] * shared_mean
        posterior[ad_slot, OWN_EFFECT] = ad_mean - shared_mean
    return loss
