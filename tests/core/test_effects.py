"""Gaussian effects, against scikit-learn and planted truths. All data is synthetic."""

import numpy as np
import pytest
from scipy import sparse
from scipy.special import expit
from sklearn.linear_model import LogisticRegression

from gme_core.effects import Counts, Design, learned_variances, most_probable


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
