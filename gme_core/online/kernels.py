"""The online model's loops, compiled by Numba. The update is assumed-density filtering, one row at a time."""

import math
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
from numba import njit

from gme_core.online.keys import USER
from gme_core.online.memory import prefetch
from gme_core.online.weights import (
    FADING_MEAN,
    FADING_PRIOR,
    FADING_VARIANCE,
    HALF_LIFE,
    IMPRESSIONS,
    LAST_HOUR,
    LASTING_HALF_LIFE_DAYS,
    LASTING_PRIOR,
    LOADING,
    MEAN,
    OWN_EFFECT,
    VARIANCE,
    predictive_shift,
)

EMPTY = -1
# Newton's method works in logits. No step exceeds LONGEST_STEP, and one under SETTLED_STEP is the last.
LONGEST_STEP = 1.0
SETTLED_STEP = 0.1
MOST_STEPS = 30
# How far ahead of their use rows and keys are fetched from memory.
ROWS_AHEAD = 2
KEYS_AHEAD = 16
# The impressions of an average row that are learned first, and the factor by which the learned share then grows.
FIRST_PORTION = 100
PORTION_GROWTH = 4

# These loops allocate nothing. Counting references to their arrays would take longer than the arithmetic.
OPTIONS: dict[str, Any] = {"error_model": "numpy", "_nrt": False}
inlined = njit(forceinline=True, **OPTIONS)
_predictive_shift = inlined(predictive_shift)


def compile_loop(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compile a function with Numba, and cache the machine code on disk if possible."""
    dispatcher = njit(nogil=True, **OPTIONS)(function)
    with suppress(RuntimeError):  # where no folder is writable, each process compiles for itself
        dispatcher.enable_caching()
    return dispatcher


class SlotBatch(NamedTuple):
    """`Events` in which each key is replaced by its slot: its row in the posterior."""

    ad_slots: np.ndarray
    prior_logit: np.ndarray
    shared_starts: np.ndarray
    shared_slots: np.ndarray
    shared_scales: np.ndarray
    ad: np.ndarray
    hour: np.ndarray
    impressions: np.ndarray
    clicks: np.ndarray
    context_logit: np.ndarray
    bias_slot: int
    age_slots: np.ndarray
    activity_slots: np.ndarray
    context_starts: np.ndarray
    context_slots: np.ndarray
    context_scales: np.ndarray


@compile_loop
def assign_slots(index: np.ndarray, stored: np.ndarray, count: int, keys: np.ndarray, slots: np.ndarray) -> tuple:
    """Fill in the `slots` of the `keys`, and append unknown ones to the `count` keys that are `stored`.

    `index` is a hash table with linear probing. Returns how many keys were done before `stored` filled up,
    and the new count.
    """
    mask = np.uint64(len(index) - 1)
    for done, key in enumerate(keys):
        if done + KEYS_AHEAD < len(keys):
            prefetch(index, keys[done + KEYS_AHEAD] & mask)
        place = key & mask
        while index[place] != EMPTY and stored[index[place]] != key:
            place = (place + np.uint64(1)) & mask
        if index[place] == EMPTY:
            if count == len(stored):
                return done, count
            index[place] = count
            stored[count] = key
            count += 1
        slots[done] = index[place]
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
            kept = math.exp(math.log(0.5) * (hour - last_hour) / priors[family[slot], HALF_LIFE])
            posterior[slot, FADING_MEAN] *= kept
            posterior[slot, FADING_VARIANCE] += (1 - kept**2) * (fading_prior - posterior[slot, FADING_VARIANCE])
        # The lasting part fades once a day, which saves most rows an exponential.
        midnights = int(hour) // 24 - int(last_hour) // 24
        if midnights:
            kept = math.exp(math.log(0.5) * midnights / LASTING_HALF_LIFE_DAYS)
            lasting_prior = priors[family[slot], LASTING_PRIOR]
            posterior[slot, MEAN] *= kept
            posterior[slot, VARIANCE] += (1 - kept**2) * (lasting_prior - posterior[slot, VARIANCE])
            posterior[slot, LOADING] += (1 - kept) * (1 - posterior[slot, LOADING])


@inlined
def _update(posterior: np.ndarray, slot: int, lasting: float, fading: float, gradient: float, gain: float) -> None:
    """Update a key whose two parts enter the logit with the factors `lasting` and `fading`."""
    covariance = lasting * posterior[slot, VARIANCE]
    posterior[slot, MEAN] += covariance * gradient
    posterior[slot, VARIANCE] -= covariance * covariance * gain
    covariance = fading * posterior[slot, FADING_VARIANCE]
    posterior[slot, FADING_MEAN] += covariance * gradient
    posterior[slot, FADING_VARIANCE] -= covariance * covariance * gain


@inlined
def _most_probable_shift(mean: float, variance: float, impressions: float, clicks: float) -> tuple[float, float, float]:
    """Return how far a row moves its logit's mode from the `mean`, and the likelihood's curvature and rate there."""
    shift = 0.0
    p = 0.0
    curvature = 0.0
    for iteration in range(MOST_STEPS):
        p = 1 / (1 + math.exp(-mean - shift))
        curvature = impressions * p * (1 - p)
        step = (variance * (clicks - impressions * p) - shift) / (1 + variance * curvature)
        longest = LONGEST_STEP - 0.9 * iteration / MOST_STEPS  # which shrinks, so that the steps cannot cycle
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
        stop = start
        impressions = 0.0
        while stop < end and batch.hour[stop] == batch.hour[start]:
            impressions += batch.impressions[stop]
            stop += 1
        learned = 0.0
        share = min(FIRST_PORTION * (stop - start) / impressions, 1.0)
        while learned < 1:
            run_rows(posterior, family, priors, batch, start, stop, share - learned)
            learned = share
            share = min(PORTION_GROWTH * share, 1.0)
        start = stop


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
        own = batch.ad_slots[ad]
        _fade(posterior, family, priors, own, hour)

        # `shared` reaches the logit through the ad's loading, and `rest` reaches it directly.
        shared_mean = batch.prior_logit[ad]
        shared_variance = 0.0
        rest_mean = batch.context_logit[row] + posterior[own, FADING_MEAN]
        rest_variance = posterior[own, FADING_VARIANCE]
        for entry in range(batch.shared_starts[ad], batch.shared_starts[ad + 1]):
            slot = batch.shared_slots[entry]
            scale = batch.shared_scales[entry]
            _fade(posterior, family, priors, slot, hour)
            shared_mean += scale * posterior[slot, MEAN]
            shared_variance += scale * scale * posterior[slot, VARIANCE]
            rest_mean += scale * posterior[slot, FADING_MEAN]
            rest_variance += scale * scale * posterior[slot, FADING_VARIANCE]
        fading_variance = rest_variance
        user = EMPTY
        for entry in range(batch.context_starts[row], batch.context_starts[row + 1]):
            slot = batch.context_slots[entry]
            scale = batch.context_scales[entry]
            _fade(posterior, family, priors, slot, hour)
            rest_mean += scale * (posterior[slot, MEAN] + posterior[slot, FADING_MEAN])
            rest_variance += scale * scale * (posterior[slot, VARIANCE] + posterior[slot, FADING_VARIANCE])
            if family[slot] == USER:
                user = slot
        activity = EMPTY
        if user != EMPTY and posterior[user, IMPRESSIONS] >= 1:
            bucket = min(int(math.log2(posterior[user, IMPRESSIONS])), len(batch.activity_slots) - 1)
            activity = batch.activity_slots[bucket]
        common_slots = batch.bias_slot, np.int64(batch.age_slots[row]), np.int64(activity)
        for slot in common_slots:
            if slot != EMPTY:
                _fade(posterior, family, priors, slot, hour)
                rest_mean += posterior[slot, MEAN] + posterior[slot, FADING_MEAN]
                rest_variance += posterior[slot, VARIANCE] + posterior[slot, FADING_VARIANCE]

        loading = posterior[own, LOADING]
        ad_mean = posterior[own, MEAN] + loading * shared_mean
        ad_variance = posterior[own, VARIANCE] + loading * loading * shared_variance
        mean = ad_mean + rest_mean
        published_variance = ad_variance + fading_variance
        if share == 0:
            mean += _predictive_shift(batch.prior_logit[ad] + batch.context_logit[row], published_variance)
            softplus = max(mean, 0.0) + math.log(1 + math.exp(-abs(mean)))
            loss += batch.impressions[row] * softplus - batch.clicks[row] * mean
            continue

        variance = ad_variance + rest_variance
        impressions = share * batch.impressions[row]
        shift, curvature, p = _most_probable_shift(mean, variance, impressions, share * batch.clicks[row])
        gain = curvature / (1 + variance * curvature)
        # The posterior is skewed, so its mean is not its mode. Predictions allow only for the variance of the ad's
        # logit, so only that variance counts here. The other weights then take up the effect of their own.
        skew = published_variance * (0.5 - p) * gain / (1 + variance * curvature)
        gradient = shift / variance - skew
        for entry in range(batch.shared_starts[ad], batch.shared_starts[ad + 1]):
            scale = batch.shared_scales[entry]
            _update(posterior, batch.shared_slots[entry], loading * scale, scale, gradient, gain)
        for slot in common_slots:
            if slot != EMPTY:
                _update(posterior, slot, 1.0, 1.0, gradient, gain)
        if user != EMPTY:
            posterior[user, IMPRESSIONS] += impressions
        for entry in range(batch.context_starts[row], batch.context_starts[row + 1]):
            scale = batch.context_scales[entry]
            _update(posterior, batch.context_slots[entry], scale, scale, gradient, gain)

        # The ad's lasting logit is updated given `shared`, and its mean then follows from the two new means.
        _update(posterior, own, 0.0, 1.0, gradient, gain)
        kept = 1 / (1 + posterior[own, VARIANCE] * curvature / (1 + rest_variance * curvature))
        posterior[own, VARIANCE] *= kept
        posterior[own, LOADING] *= kept
        ad_mean += ad_variance * gradient
        shared_mean += loading * shared_variance * gradient
        posterior[own, MEAN] = ad_mean - posterior[own, LOADING] * shared_mean
        posterior[own, OWN_EFFECT] = ad_mean - shared_mean
    return loss
