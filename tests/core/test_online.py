"""The online model on synthetic events, against posteriors by brute force and against the true rates."""

import numpy as np
import pytest
from scipy.special import expit, logit
from scipy.stats import binom, norm

from gme_core.online.kernels import compile_loop
from gme_core.online.keys import (
    ACTIVITY,
    AD,
    AGE,
    BIAS,
    FIRST_FAMILY,
    USER,
    AdKeys,
    Events,
    KeyLists,
    hash_numbers,
    keys_of,
)
from gme_core.online.learning import Learner
from gme_core.online.tuning import SearchSpace, tune_priors
from gme_core.online.weights import FADING_PRIOR, HALF_LIFE, LASTING_PRIOR, Weights, predictive_shift

BRAND, SLOT, NOISE, CROSS = range(FIRST_FAMILY, FIRST_FAMILY + 4)
BASE = logit(0.05)
GRID = np.linspace(-4, 4, 801)


def priors_of(lasting, fading=None, half_life=24):
    priors = np.zeros((CROSS + 1, 3))
    priors[:, HALF_LIFE] = half_life
    for column, variances in ((LASTING_PRIOR, lasting), (FADING_PRIOR, fading or {})):
        priors[[*variances], column] = [*variances.values()]
    return priors


def keys(family, values):
    return keys_of(family, hash_numbers(np.asarray(values)))


def key_lists(count, values_by_family):
    blocks = [(keys(family, values)[:, None], np.ones((count, 1))) for family, values in values_by_family.items()]
    return KeyLists.from_blocks(count, blocks)


def ads_of(brands):
    count = len(brands)
    return AdKeys.without_neighbors(keys(AD, np.arange(count)), key_lists(count, {BRAND: brands}), np.full(count, BASE))


def events_of(ads, ad, clicks, hour=0.0, impressions=1.0, context=None):
    count = len(ad)
    hour, impressions, clicks = (np.broadcast_to(column, count).astype(float) for column in (hour, impressions, clicks))
    return Events(ads, np.asarray(ad), hour, impressions, clicks, np.zeros(count), key_lists(count, context or {}))


def learned(priors, *batches):
    learner = Learner(Weights.untrained(priors))
    for events in batches:
        learner.learn(events)
    return learner.weights()


def moments(density):
    mean = np.average(GRID, weights=density)
    return mean, np.average((GRID - mean) ** 2, weights=density)


@pytest.mark.parametrize("seed", range(3))
def test_siblings_get_the_posterior_of_the_hierarchical_model(seed):
    """Three ads of one brand have very different traffic, and a fourth has none."""
    random = np.random.default_rng(seed)
    shown = np.array([20_000, 1000, 100, 0])
    ad = random.permutation(np.arange(4).repeat(shown))
    clicks = random.random(len(ad)) < expit(BASE + 0.6 + random.normal(0, 0.3, 4))[ad]
    ads = ads_of([7] * 4)
    mean, variance = learned(priors_of({AD: 0.1, BRAND: 0.3}), events_of(ads, ad, clicks)).ad_logits(ads, 0, 0)

    given_brand = norm.pdf(GRID, GRID[:, None], np.sqrt(0.1))  # [the brand's effect, the ad's]
    likelihoods = [binom.pmf(clicks[ad == number].sum(), shown[number], expit(BASE + GRID)) for number in range(4)]
    for number in range(4):
        siblings = [given_brand @ likelihoods[other] for other in range(4) if other != number]
        brand = norm.pdf(GRID, 0, np.sqrt(0.3)) * np.prod(siblings, 0)
        exact_mean, exact_variance = moments(brand @ given_brand * likelihoods[number])
        assert abs(mean[number] - BASE - exact_mean) < 0.35 * np.sqrt(exact_variance)
        assert np.sqrt(variance[number]) == pytest.approx(np.sqrt(exact_variance), rel=0.15)


@pytest.mark.parametrize(("impressions", "clicks"), [(100, 9), (10**6, 400_000), (10**6, 3000), (33.3, 0)])
def test_a_row_of_totals_moves_an_ad_to_its_posterior_mean(impressions, clicks):
    ads = ads_of([0])
    [mean], _ = learned(priors_of({AD: 0.5}), events_of(ads, [0], clicks, 0, impressions)).ad_logits(ads, 0, 0)
    logits = np.linspace(-15, 5, 20_001)
    log_posterior = clicks * logits - impressions * np.logaddexp(0, logits) - (logits - BASE) ** 2 / (2 * 0.5)
    assert mean == pytest.approx(np.average(logits, weights=np.exp(log_posterior - log_posterior.max())), abs=0.01)


@pytest.mark.parametrize(("rate", "variance"), [(0.01, 0.3), (0.05, 1), (0.4, 1), (0.9, 0.5)])
def test_the_predictive_shift_gives_the_expected_rate(rate, variance):
    expected = np.average(expit(logit(rate) + GRID), weights=norm.pdf(GRID, 0, np.sqrt(variance)))
    assert logit(rate) + predictive_shift(logit(rate), variance) == pytest.approx(logit(expected), abs=0.04)


def with_neighbors(ads, edges):
    """`edges` has a row of neighbors' numbers for each ad."""
    return ads._replace(neighbors=KeyLists.from_blocks(len(edges), [(keys(AD, edges), np.ones(np.shape(edges)))]))


def test_neighbors_move_a_new_ad_by_their_evidence_and_widen_it_where_they_are_few_or_disagree():
    shown = np.repeat([10_000, 10_000, 10, 0], 30)
    effect = np.concatenate([np.full(30, 0.5), np.tile([1, -1], 15), np.full(60, 0.5)])
    events = events_of(ads_of(range(120)), range(90), (shown * expit(BASE + effect))[:90], 0, shown[:90])
    weights = learned(priors_of({AD: 0.2}), events)
    new = AdKeys.without_neighbors(keys(AD, range(200, 204)), key_lists(4, {}), np.full(4, BASE))
    mean, variance = weights.ad_logits(with_neighbors(new, np.arange(120).reshape(4, 30)), 0, 0)
    agreeing, disagreeing, little_shown, never_shown = range(4)
    assert mean[agreeing] - BASE == pytest.approx(0.5 * 30 / 40, abs=0.01)
    assert mean[agreeing] > mean[little_shown] > mean[never_shown] == BASE
    assert variance[agreeing] < variance[little_shown] < variance[never_shown] < variance[disagreeing]


def test_an_ads_own_clicks_update_the_prior_that_its_neighbors_give():
    ads = with_neighbors(ads_of(range(21)), np.tile(np.arange(1, 21), (21, 1)))
    neighbors = events_of(ads, range(1, 21), 900, 0, 10_000)
    prior_mean, prior_variance = learned(priors_of({AD: 0.2}), neighbors).ad_logits(ads, 0, 0)
    mean, variance = learned(priors_of({AD: 0.2}), neighbors, events_of(ads, [0], 12, 0, 200)).ad_logits(ads, 0, 0)
    prior = norm.pdf(BASE + GRID, prior_mean[0], np.sqrt(prior_variance[0]))
    exact_mean, exact_variance = moments(prior * binom.pmf(12, 200, expit(BASE + GRID)))
    assert mean[0] - BASE == pytest.approx(exact_mean, abs=0.02)
    assert variance[0] == pytest.approx(exact_variance, rel=0.15)


def test_an_ad_that_gets_the_best_slots_is_not_taken_for_a_better_ad():
    random = np.random.default_rng(0)
    ad = random.integers(20, size=200_000)
    is_on_top = random.random(len(ad)) < np.where(ad < 10, 0.8, 0.2)
    clicks = random.random(len(ad)) < expit(BASE + is_on_top)
    ads = ads_of(np.arange(20))
    weights = learned(priors_of({AD: 0.1, SLOT: 1}), events_of(ads, ad, clicks, context={SLOT: is_on_top}))
    mean, _ = weights.ad_logits(ads, 0, 0)
    assert np.diff(weights.means(keys(SLOT, [0, 1]), 0)) == pytest.approx(1, abs=0.1)
    assert mean[:10].mean() - mean[10:].mean() == pytest.approx(0, abs=0.1)  # counters would put them 0.6 apart


def test_more_rows_bring_the_rates_closer_and_the_intervals_cover_the_truth():
    random = np.random.default_rng(0)
    brands = np.arange(2000) // 5
    truth = BASE + random.normal(0, 0.5, 400)[brands] + random.normal(0, 0.3, 2000)
    ads = ads_of(brands)
    learner = Learner(Weights.untrained(priors_of({AD: 0.3**2, BRAND: 0.5**2})))
    errors = []
    for rows in (20_000, 200_000, 2_000_000):
        ad = random.integers(2000, size=rows)
        learner.learn(events_of(ads, ad, random.random(rows) < expit(truth[ad])))
        mean, variance = learner.weights().ad_logits(ads, 0, 0)
        errors.append(np.sqrt(np.mean((mean - truth) ** 2)))
        assert np.mean(abs(mean - truth) < 1.645 * np.sqrt(variance)) == pytest.approx(0.9, abs=0.04)
    assert errors[0] > 1.3 * errors[1] > 2 * errors[2]


def test_how_events_are_cut_into_batches_changes_nothing():
    random = np.random.default_rng(0)
    count = 30_000  # with more users than the learner first has room for
    ad, users, clicks = random.integers(50, size=count), random.integers(20_000, size=count), random.random(count) < 0.1
    hour = np.sort(random.uniform(0, 100, count))
    ads = ads_of(np.arange(50) // 5)
    priors = priors_of({BIAS: 1, AGE: 0.1, AD: 0.1, BRAND: 0.1, SLOT: 0.3}, {BIAS: 0.1, AD: 0.1, SLOT: 0.1})

    def part(rows):
        return events_of(ads, ad[rows], clicks[rows], hour[rows], context={SLOT: users[rows]})

    whole = learned(priors, part(slice(None)))
    weights = Weights.untrained(priors)
    for rows in np.split(np.arange(count), [1, 700, 9000]):
        learner = Learner(weights)
        learner.learn(part(rows))
        weights = learner.weights()
    np.testing.assert_array_equal(weights.keys, whole.keys)
    np.testing.assert_array_equal(weights.posterior, whole.posterior)


def test_a_fading_weight_halves_in_its_half_life_and_is_dropped_in_the_end():
    events = events_of(ads_of([0]), [0], 40, 0, 100, {SLOT: [1]})
    weights = learned(priors_of({AD: 0.1}, {SLOT: 1}, half_life=6), events)
    [first], [later] = (weights.means(keys(SLOT, [1]), hour) for hour in (0, 6))
    assert first > 1 and later == pytest.approx(first / 2)
    assert keys(SLOT, [1]) in weights.without_faded(12).keys
    assert weights.without_faded(24 * 30).keys.tolist() == keys(AD, [0]).tolist()
    assert len(weights.without_faded(24 * 1000).keys) == 0


def test_the_effect_of_age_is_learned_from_other_ads():
    random = np.random.default_rng(0)
    ad = np.arange(300).repeat(1000)
    age = random.uniform(0, 8, len(ad))
    clicks = random.random(len(ad)) < expit(BASE + (age < 1))
    order = (ad + age).argsort()
    ads = ads_of(np.arange(301))
    weights = learned(priors_of({AGE: 0.3, AD: 0.03}), events_of(ads, ad[order], clicks[order], (ad + age)[order]))
    newborn, grown = weights.age_logits(np.array([np.inf, 303]), 308, 1)
    assert newborn - grown == pytest.approx(1, abs=0.15)


def test_a_user_is_known_by_their_activity_before_their_clicks_say_much():
    random = np.random.default_rng(0)
    user = np.tile(np.arange(2000), 32)
    clicks = random.random(len(user)) < expit(BASE + 1 * (np.arange(len(user)) < 4 * 2000))  # in their first four
    user, clicks = np.append(user, [2000] * 2 + [2001] * 9), np.append(clicks, [0] * 11)
    events = events_of(ads_of([0]), np.zeros(len(user), int), clicks, context={USER: user})
    weights = learned(priors_of({BIAS: 1, AD: 0.01, USER: 0.001, ACTIVITY: 0.3}), events)
    light, heavy, unseen = weights.means(keys(USER, [2000, 2001, 2002]), 0)
    assert light - heavy == pytest.approx(1, abs=0.2) and unseen == 0


def test_a_loop_that_cannot_be_cached_is_compiled_all_the_same():
    assert compile_loop(eval("lambda number: number + 1"))(1) == 2  # it has no file, and so no folder for a cache


@pytest.mark.parametrize("has_cross", [False, True])
def test_tuning_finds_which_fields_matter_and_which_drift(has_cross):
    random = np.random.default_rng(0)
    count = 60_000
    hour = np.sort(random.uniform(0, 240, count))
    ad, slot, noise = (random.integers(values, size=count) for values in (100, 20, 3000))
    cross = ad % 10 * 20 + slot
    drifting = random.normal(0, 0.7, (20, 20))[slot, (hour // 12).astype(int)]
    truth = -1 + random.normal(0, 1, 10)[ad // 10] + drifting + has_cross * random.normal(0, 0.6, 200)[cross]
    context = {SLOT: slot, NOISE: noise, CROSS: cross}
    events = events_of(ads_of(np.arange(100) // 10), ad, random.random(count) < expit(truth), hour, context=context)
    priors = tune_priors(events, np.floor(hour), SearchSpace.for_clicks(np.arange(CROSS + 1) == CROSS))
    assert priors[BRAND, LASTING_PRIOR] > priors[AD, LASTING_PRIOR]
    assert priors[SLOT, FADING_PRIOR] >= 0.1 and priors[SLOT, HALF_LIFE] <= 18
    assert priors[NOISE, LASTING_PRIOR] < 0.02
    assert (priors[CROSS, LASTING_PRIOR] >= 0.1) == has_cross


@pytest.mark.parametrize("seed", range(3))
def test_a_days_report_of_huge_totals_gives_the_first_ads_their_rates_as_well_as_the_last(seed):
    random = np.random.default_rng(seed)
    ad, slot = np.divmod(random.permutation(240), 2)
    truth = BASE + (ad % 4) / 3 + random.normal(0, 0.15, 120)[ad] + slot
    ads = ads_of(np.arange(120) % 4)
    events = events_of(ads, ad, random.binomial(10**7, expit(truth)), 0, 10**7, {SLOT: slot})
    weights = learned(priors_of({BIAS: 0.9, AD: 0.1, BRAND: 0.1, SLOT: 0.3}), events)
    found = weights.ad_logits(ads, 0, 0)[0][ad] + weights.bias(0) + weights.context_logits(events.context, 0)
    assert abs(found - truth).max() < 0.02
