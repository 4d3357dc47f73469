"""Ads' levels, against dense algebra and planted truths. All data is synthetic."""

import numpy as np
import pytest
from scipy import sparse
from scipy.special import expit
from test_effects import one_hot

from gme_core.effects import Counts
from gme_core.state.cells import Cells
from gme_core.state.kinship import USUAL_VARIANCE, variances
from gme_core.state.levels import HALF_LIVES, Levels
from gme_core.state.uncertainty import posterior_variances


def test_kinship_weighs_a_field_by_what_it_predicts():
    random = np.random.default_rng(0)
    campaign, color = random.integers(500, size=(2, 3000))
    clicks = random.binomial(300, expit(random.normal(0, 0.4, 500)[campaign] + random.normal(0, 0.2, 3000)))
    fields, counts = [one_hot(campaign), one_hot(color)], Counts(np.zeros(3000), np.full(3000, 300.0), clicks)
    assert variances(fields, counts) == pytest.approx([0.04, 0.16, 0], rel=0.25, abs=0.005)
    assert variances(fields, counts._replace(clicks=clicks / 1e4)).tolist() == [USUAL_VARIANCE, 0, 0]


def cells(ad, hour, rate, rows=1000):
    ad, hour, rate = np.broadcast_arrays(np.atleast_1d(ad), hour, rate)
    return Cells(ad, hour.astype(float), np.zeros(len(ad)), np.full(len(ad), float(rows)), rows * rate)


def levels_of(campaign, *seen):
    traits = sparse.hstack([one_hot(campaign), np.ones((len(campaign), 1))], format="csr")
    return Levels(np.array([*[0.2] * (max(campaign) + 1), 0.25]), 0.05, Cells.joined(*seen)), traits


def test_a_cell_holds_its_rows_surprise_and_information():
    logits, label = np.array([-2.0, 0, 1, 3]), np.array([1, 0, 1, 1])
    found, p = Cells.of(np.array([7, 7, 7, 7]), np.array([5.1, 5.2, 5.9, 6.0]), label, logits), expit(logits[:3])
    mean = expit(found.logit[0])
    assert found.ad.tolist() == [7, 7] and found.hour == pytest.approx([5.4, 6])
    assert found.clicks[0] - found.rows[0] * mean == pytest.approx(2 - p.sum())
    assert found.rows[0] * mean * (1 - mean) == pytest.approx(p @ (1 - p))


def test_merged_cells_fade_as_their_parts_would_have():
    parts = cells(0, np.array([0, 24, 48]), np.array([0.1, 0.5, 0.9]), rows=100)
    merged = parts.merged(np.zeros(3), half_life=24)
    weight = 0.5 ** ((72 - merged.hour) / 24)
    assert (*weight * merged.rows, *weight * merged.clicks) == pytest.approx((12.5 + 25 + 50, 1.25 + 12.5 + 45))


def test_an_unshown_ad_learns_from_its_sibling_as_a_gaussian_process_would():
    levels, traits = levels_of([0, 0, 1], cells(0, 0, 0.55, rows=400))
    # Near a rate of a half, 220 clicks of 400 measure a logit of 0.2 with a variance of 0.01.
    shared = 0.25 + 9 * 0.02
    covariance = np.array([0.05 + 0.2 + shared, 0.2 + shared, shared])
    _, (level, variance) = levels.fitted(traits, np.full(3, -np.inf), 0, 1)
    assert level == pytest.approx(covariance / (covariance[0] + 0.01) * 0.2, abs=0.003)
    assert variance[0] < variance[1] < variance[2]


@pytest.mark.parametrize(("fields", "tolerance"), [(1, 1e-9), (3, 0.25)])  # rings make it an approximation
def test_the_variances_are_those_of_the_inverted_hessian(fields, tolerance):
    random = np.random.default_rng(0)
    traits = sparse.hstack([one_hot(each, 60) for each in random.integers(60, size=(fields, 300))], format="csr")
    prior, information = random.uniform(0.02, 0.3, 60 * fields), random.lognormal(1, 1.5, 300)
    x = np.c_[traits.toarray(), np.eye(300)]
    exact = np.linalg.inv(np.diag(1 / np.r_[prior, [0.05] * 300]) + x.T * information @ x)
    of_effects, of_ads = posterior_variances(traits, prior, 0.05, information)
    assert of_effects == pytest.approx(exact.diagonal()[: len(prior)], rel=tolerance)
    assert of_ads == pytest.approx((x @ exact @ x.T).diagonal(), rel=tolerance)


def test_ageing_is_learned_from_other_ads():
    ad, age, born = np.repeat(np.arange(40), 12), np.tile(np.arange(12), 40), np.r_[:40, 60.0]
    levels, traits = levels_of(
        np.arange(41), cells(ad, ad + age, np.where(age < 4, 0.5, expit(-1))), cells(40, 60, 0.5)
    )
    assert levels.fitted(traits, born, 61, 1)[1].level[40] == pytest.approx(0, abs=0.1)
    assert levels.fitted(traits, born, 65, 1)[1].level[40] == pytest.approx(-1, abs=0.1)


def test_cells_do_not_pile_up():
    levels, traits = levels_of([0, 1], *(cells([0, 1], hour, 0.5) for hour in range(300, 400)))
    assert len(levels.fitted(traits, np.zeros(2), 400, 1)[0].cells.ad) == 2


@pytest.mark.parametrize(("drift", "expected"), [(0.5, HALF_LIVES[0]), (0, HALF_LIVES[-1])])
def test_the_half_life_follows_the_drift(drift, expected):
    random, days = np.random.default_rng(0), []
    logit = random.normal(0, 0.5, 200)
    for day in range(10):
        logit += random.normal(0, drift, 200)
        days.append(cells(np.arange(200), 24 * day + 12, random.binomial(40, expit(logit)) / 40, rows=40))
    levels, traits = levels_of(np.arange(200), *days)
    assert levels.with_learned_half_life(traits, np.full(200, -np.inf), 240).half_life == expected
