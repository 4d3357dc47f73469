"""Bayesian warm-up against scipy's optimizer, and the paper's against a plain Adam loop."""

from unittest.mock import patch

import numpy as np
import pytest
import torch
from scipy.optimize import minimize
from torch.nn.functional import binary_cross_entropy_with_logits, softplus

from gme_core import Rows, bayesian_warm_up, gradient_warm_up
from gme_core.training.prior import scale_covariance, vector_covariance
from gme_core.training.tasks import Tasks

DIM = 3
COVARIANCE = torch.tensor([[1.0, 0.4, 0.0], [0.4, 0.5, 0.1], [0.0, 0.1, 0.3]])


class CurvedRanker:
    """A small ranker that is smooth but not linear in the vector."""

    ad_vectors = torch.zeros(1, DIM)
    tastes = torch.randn(12, DIM, generator=torch.Generator().manual_seed(0))

    def __init__(self, base=0.0):
        self.base = base

    def logits(self, vectors, attributes, context):
        fit = (vectors * self.tastes[context[:, 0]].to(vectors)).sum(1)
        return self.base + vectors[:, 0] + 2 * torch.tanh(fit / 2) + attributes[:, 0] / 10


def rows_of(counts, clicks):
    random = torch.Generator().manual_seed(1)
    ad = torch.arange(len(counts)).repeat_interleave(torch.tensor(counts))
    label = torch.cat([torch.arange(count) < k for count, k in zip(counts, clicks, strict=True)]).float()
    rows = Rows(ad, torch.randint(12, (len(ad), 1), generator=random), label)
    return rows[torch.randperm(len(ad), generator=random)]


def ads_of(count):
    return torch.randn(count, DIM, generator=torch.Generator().manual_seed(2)) / 4, torch.arange(count)[:, None]


def objective(vector, ranker, prior, attributes, rows, covariance):
    vector = torch.as_tensor(vector).double()
    logits = ranker.logits(vector.expand(len(rows), -1), attributes.expand(len(rows), -1), rows.context)
    distance = (vector - prior) @ covariance.double().inverse() @ (vector - prior)
    return float((softplus(logits) - rows.label * logits).sum() + distance / 2)


@pytest.mark.parametrize(
    ("base", "counts", "clicks"),
    [
        pytest.param(0.0, [20, 60, 5], [15, 10, 2], id="usual"),
        pytest.param(-5.3, [1, 1, 200, 200, 1000], [1, 0, 0, 3, 5], id="one row, no clicks, at 0.5%"),
    ],
)
def test_finds_the_vector_that_an_independent_optimizer_finds(base, counts, clicks):
    ranker, rows, (prior, attributes) = CurvedRanker(base), rows_of(counts, clicks), ads_of(len(counts))
    found = bayesian_warm_up(ranker, prior, attributes, rows, COVARIANCE)
    for ad, vector in enumerate(found):
        problem = ranker, prior[ad], attributes[ad], rows[rows.ad == ad], COVARIANCE
        best = minimize(objective, prior[ad].double().numpy(), problem)
        assert objective(vector, *problem) == pytest.approx(best.fun, abs=0.01)
        np.testing.assert_allclose(vector, best.x, atol=0.05)


@pytest.mark.parametrize("scale", [1, 100, 10_000])
def test_never_overshoots_on_clicks_that_the_ranker_thought_impossible(scale):
    ranker, rows, (prior, attributes) = CurvedRanker(-12), rows_of([1, 20, 500], [1, 20, 250]), ads_of(3)
    found = bayesian_warm_up(ranker, prior, attributes, rows, scale * COVARIANCE)
    for ad, vector in enumerate(found):
        problem = ranker, prior[ad], attributes[ad], rows[rows.ad == ad], scale * COVARIANCE
        assert objective(vector, *problem) < objective(prior[ad], *problem)


def test_a_direction_without_prior_variance_stays_put():
    prior, attributes = ads_of(1)
    found = bayesian_warm_up(
        CurvedRanker(), prior, attributes, rows_of([30], [28]), torch.eye(3) * torch.tensor([1, 1, 0])
    )
    assert found[0, 0] > prior[0, 0]
    assert found[0, 2] == prior[0, 2]


def test_cutting_into_blocks_and_batches_changes_nothing(monkeypatch):
    problem = CurvedRanker(), *ads_of(5), rows_of([9, 0, 30, 4, 11], [2, 0, 20, 4, 1]), COVARIANCE
    whole = bayesian_warm_up(*problem)
    monkeypatch.setattr("gme_core.warmup.blocks.BLOCK_NUMBERS", 3 * DIM**2)
    with patch.object(problem[0], "logits", wraps=problem[0].logits) as logits:
        torch.testing.assert_close(bayesian_warm_up(*problem), whole, atol=1e-3, rtol=0)
    assert max(len(call.args[0]) for call in logits.call_args_list) == 3


@pytest.mark.parametrize("warm_up", [gradient_warm_up, lambda *args: bayesian_warm_up(*args, COVARIANCE)])
def test_only_ads_with_rows_move(warm_up):
    prior, attributes = ads_of(3)
    rows = rows_of([5, 0, 5], [5, 0, 0])
    found = warm_up(CurvedRanker(), prior, attributes, rows)
    assert (found != prior).any(1).tolist() == [True, False, True]
    assert torch.equal(prior, ads_of(3)[0])
    assert torch.equal(warm_up(CurvedRanker(), prior, attributes, rows[:0]), prior)
    with pytest.raises(ValueError, match="must index the 2 prior vectors"):
        warm_up(CurvedRanker(), prior[:2], attributes[:2], rows)


def test_gradient_warm_up_is_one_adam_pass_per_round():
    ranker, rows, (prior, attributes) = CurvedRanker(), rows_of([60, 45], [40, 5]), ads_of(2)
    vectors = prior.clone().requires_grad_()
    optimizer = torch.optim.Adam([vectors], 1e-3)
    for start in (0, 20, 40):
        batch = rows[torch.cat([(rows.ad == ad).nonzero()[start : start + 20, 0] for ad in range(2)])]
        optimizer.zero_grad()
        logits = ranker.logits(vectors[batch.ad], attributes[batch.ad], batch.context)
        binary_cross_entropy_with_logits(logits, batch.label).backward()
        optimizer.step()
    torch.testing.assert_close(gradient_warm_up(ranker, prior, attributes, rows), vectors.detach())


@pytest.mark.parametrize("true_scale", [1 / 9, 9])
def test_unseen_ads_find_the_scale_of_the_prior(true_scale):
    ranker, random, covariance = CurvedRanker(), torch.Generator().manual_seed(0), torch.eye(DIM) / 5
    truth, prior = torch.randn(300, DIM, generator=random) * (true_scale / 5) ** 0.5, torch.zeros(300, DIM)
    ad, attributes = torch.arange(300).repeat_interleave(100), torch.zeros(300, 1)
    context = torch.randint(12, (len(ad), 1), generator=random)
    label = torch.bernoulli(ranker.logits(truth[ad], attributes[ad], context).sigmoid(), generator=random)
    tasks = Tasks(torch.arange(300), attributes, prior, Rows(ad, context, label))
    torch.testing.assert_close(scale_covariance(covariance, ranker, prior, tasks, True), true_scale * covariance)
    widened = scale_covariance(covariance, ranker, prior, tasks, False)
    torch.testing.assert_close(widened, max(1, true_scale) * covariance)


def test_spread_is_the_covariance_of_many_vectors_and_invertible_for_one():
    vectors = torch.randn(5000, DIM, generator=torch.Generator().manual_seed(0)) @ COVARIANCE
    torch.testing.assert_close(vector_covariance(vectors), vectors.T.cov(), atol=1e-3, rtol=0)
    assert torch.linalg.eigvalsh(vector_covariance(vectors[:1])).min() > 0
