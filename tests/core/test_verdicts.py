"""Which models may serve."""

import numpy as np
import pytest

from gme_core.evaluation import evaluate

RANDOM = np.random.default_rng(0)
AD = np.repeat(np.arange(100), 100)
TRUTH = RANDOM.uniform(0.02, 0.4, 100)[AD]
LABEL = (RANDOM.random(len(AD)) < TRUTH).astype(float)
CONSTANT = np.full(len(AD), LABEL.mean())


def judged(served, mean_vector=CONSTANT, rows=slice(None)):
    predictions = {"ours": served, "constant": CONSTANT, "mean-vector": mean_vector}
    return evaluate(LABEL[rows], AD[rows], {name: p[rows] for name, p in predictions.items()}, "ours")


def test_a_better_model_passes_with_its_figures():
    evaluation = judged(TRUTH)
    assert (evaluation.verdict, evaluation.ads, evaluation.rows) == ("passed", 100, 10_000)
    assert evaluation.cold["ours"].logloss < evaluation.cold["constant"].logloss


def test_a_model_that_is_worse_by_a_hair_passes():
    evaluation = judged(CONSTANT * 1.05)
    assert evaluation.cold["ours"].logloss > evaluation.cold["constant"].logloss
    assert evaluation.verdict == "passed"


@pytest.mark.parametrize(
    ("served", "mean_vector", "cause"),
    [
        (0.42 - TRUTH, CONSTANT, "clearly worse than the constant baseline"),
        (CONSTANT, TRUTH, "clearly worse than the mean-vector baseline"),
        (np.where(AD == 7, np.nan, TRUTH), CONSTANT, "not finite"),
    ],
)
def test_a_clearly_worse_or_broken_model_is_rejected(served, mean_vector, cause):
    evaluation = judged(served, mean_vector)
    assert evaluation.verdict == "rejected"
    assert cause in evaluation.reason


@pytest.mark.parametrize("rows", [slice(0), slice(400), slice(None, None, 100)], ids=["none", "ads", "clicks"])
def test_too_few_rows_is_neither_a_pass_nor_a_failure(rows):
    assert {judged(served, rows=rows).verdict for served in (TRUTH, 1 - TRUTH)} == {"too_few_rows"}
