"""Gaussian effects, against scikit-learn and planted truths. All data is synthetic."""

import numpy as np
import pytest
from scipy import sparse
from scipy.special import expit
from sklearn.linear_model import LogisticRegression

from gme_core.effects import Counts, Design, learned_variances, most_probable
from gme_core.state.kinship import USUAL_VARIANCE, variances
from gme_core.state.levels import HALF_LIVES, Cells, Levels


def one_hot(index, size=None):
    return sparse.csr_array((np.ones(len(index)), (np.arange(len(index)), index)), (len(index), size or max(index) + 1))


def test_the_most_probable_effects_are_those_of_penalized_logistic_regression():
    random = np.random.default_rng(0)
    ad, of_ads, of_rows = (
        random.integers(30, size=2000),
        random.normal(size=(30, 4)),
        one_hot(random.integers(50, size=2000)),
    )
    whole = np.c_[of_ads[ad], of_rows.toarray()]
    label = 1.0 * (random.random(2000) < expit(whole @ random.normal(size=54)))
    x, counts = Design(ad, sparse.csr_array(of_ads), of_rows), Counts(np.zeros(2000), np.ones(2000), label)
    expected = LogisticRegression(C=0.3, fit_intercept=False, tol=1e-8).fit(whole, label).coef_[0]
    assert most_probable(x, counts, np.full(54, 0.3), np.zeros(54))[0] == pytest.approx(expected, abs=0.005)


def test_each_fields_variance_is_learned():
    random, truth = np.random.default_rng(0), [0.5, 0.1, 0]
    values = random.integers(400, size=(3, 40_000))
    logit = sum(random.normal(0, each**0.5, 400)[held] for each, held in zip(truth, values, strict=True))
    x = Design(values[0], one_hot(np.arange(400)), sparse.hstack([*map(one_hot, values[1:])], format="csr"))
    counts = Counts(np.zeros(40_000), np.ones(40_000), 1.0 * (random.random(40_000) < expit(logit)))
    found = learned_variances(x, counts, np.repeat([0, 1, 2], 400), np.full(3, 0.05), 0)
    assert found == pytest.approx(truth, rel=0.25, abs=0.01)


def test_kinship_weighs_a_field_by_what_it_predicts():
    random = np.random.default_rng(0)
    campaign, color = random.integers(500, size=(2, 3000))
    clicks = random.binomial(300, expit(random.normal(0, 0.4, 500)[campaign] + random.normal(0, 0.2, 3000)))
    fields = [one_hot(campaign), one_hot(color)]
    assert variances(fields, clicks - 150, np.full(3000, 75.0)) == pytest.approx([0.04, 0.16, 0], rel=0.25, abs=0.005)
    assert variances(fields, np.ones(3000), np.full(3000, 0.01)).tolist() == [USUAL_VARIANCE, 0, 0]


def cells(ad, hour, rate, rows=1000):
    ad, hour, rate = np.broadcast_arrays(np.atleast_1d(ad), hour, rate)
    return Cells(ad, hour.astype(float), np.zeros(len(ad)), np.full(len(ad), float(rows)), rows * rate)


def levels_of(campaign, born=-np.inf):
    return Levels([one_hot(np.arange(len(campaign))), one_hot(campaign)], [0.05, 0.2], np.full(len(campaign), born))


def test_a_cell_holds_its_rows_surprise_and_information():
    logits, label = np.array([-2.0, 0, 1, 3]), np.array([1, 0, 1, 1])
    found, p = Cells.of(np.array([7, 7, 7, 7]), np.array([5.1, 5.2, 5.9, 6.0]), label, logits), expit(logits[:3])
    mean = expit(found.logit[0])
    assert found.ad.tolist() == [7, 7] and found.hour == pytest.approx([5.4, 6])
    assert found.clicks[0] - found.rows[0] * mean == pytest.approx(2 - p.sum())
    assert found.rows[0] * mean * (1 - mean) == pytest.approx(p @ (1 - p))


def test_an_unshown_ad_learns_from_its_sibling_as_a_gaussian_process_would():
    levels = levels_of([0, 0, 1])
    levels.observe(cells(0, 0, 0.55, rows=400))
    # Near a rate of a half, 220 clicks of 400 measure a logit of 0.2 with a variance of 0.01.
    shared = 0.25 + 9 * 0.02
    covariance = np.array([0.05 + 0.2 + shared, 0.2 + shared, shared])
    level, unsure = levels.ahead(0, 1)
    assert level == pytest.approx(covariance / (covariance[0] + 0.01) * 0.2, abs=0.003)
    assert unsure[0] < unsure[1] < unsure[2]


def test_ageing_is_learned_from_other_ads():
    levels, ad, age = levels_of(np.arange(41), born=np.inf), np.repeat(np.arange(40), 12), np.tile(np.arange(12), 40)
    levels.observe(cells(ad, ad + age, np.where(age < 4, 0.5, expit(-1))))
    levels.observe(cells(40, 60, 0.5))
    assert levels.ahead(61, 1)[0][40] == pytest.approx(0, abs=0.1)
    assert levels.ahead(65, 1)[0][40] == pytest.approx(-1, abs=0.1)


@pytest.mark.parametrize(("drift", "expected"), [(0.5, HALF_LIVES[0]), (0, HALF_LIVES[-1])])
def test_the_half_life_follows_the_drift(drift, expected):
    random, levels = np.random.default_rng(0), levels_of(np.arange(200))
    logit = random.normal(0, 0.5, 200)
    for day in range(10):
        logit += random.normal(0, drift, 200)
        levels.observe(cells(np.arange(200), 24 * day + 12, random.binomial(40, expit(logit)) / 40, rows=40))
    levels.learn_half_life(240)
    assert levels.half_life == expected
