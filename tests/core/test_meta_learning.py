"""The batched meta-objective against a loop over ads, and its gradient against finite differences."""

import pytest
import torch
from synthetic_log import make_log

from gme_core import BACKBONES, Recipe, Rows
from gme_core.graph import neighborhood
from gme_core.model import build_generator
from gme_core.ranker import BackboneRanker
from gme_core.training.meta import ads_per_step, meta_loss, meta_train, two_batches
from gme_core.training.tasks import Tasks

BETA, ETA, TASKS, SIZE = 0.1, 2.0, 3, 5


class Problem:
    """GME-A on three ads, in double precision and with a step large enough for the second order to show."""

    def __init__(self, backbone):
        self.data = data = make_log(old=20, new=0, rows_per_ad=2 * SIZE).data
        self.recipe = Recipe(backbone=backbone, embedding_dim=4)
        self.ranker = BackboneRanker(data.layout, 20, self.recipe).requires_grad_(False).double()
        self.ranker.attributes.table *= 50
        self.ranker.context.table *= 50
        self.generator = build_generator("gme-a", self.ranker, data.layout, self.recipe).double()
        rows = data.tasks[data.tasks.ad < TASKS]
        rows = Rows(rows.ad, rows.context, rows.label.double())
        self.first, self.second = rows[rows.positions() < SIZE], rows[rows.positions() >= SIZE]

    def vectors(self, ads):
        return self.generator(neighborhood(self.ranker, self.data.ads, torch.tensor(ads)))

    def batched(self):
        vectors, attributes = self.vectors(range(TASKS)), self.data.ads.attributes
        return meta_loss(self.ranker, vectors, attributes, self.first, self.second, BETA, ETA)

    def looped(self, second_order=True):
        def loss(vector, ad, rows):
            rows = rows[rows.ad == ad]
            p = self.ranker.logits(vector.expand(SIZE, -1), self.data.ads.attributes[rows.ad], rows.context).sigmoid()
            return -(rows.label * p.log() + (1 - rows.label) * (1 - p).log()).mean()

        total = 0
        for ad in range(TASKS):
            vector = self.vectors([ad])
            before = loss(vector, ad, self.first)
            (slope,) = torch.autograd.grad(before, vector, create_graph=second_order, retain_graph=True)
            total += BETA * before + (1 - BETA) * loss(vector - ETA * slope, ad, self.second)
        return total / TASKS

    def gradient(self, loss):
        return torch.cat([part.flatten() for part in torch.autograd.grad(loss, [*self.generator.parameters()])])


@pytest.mark.parametrize("backbone", BACKBONES)
def test_loss_and_gradient_match_a_loop_over_ads(backbone):
    problem = Problem(backbone)
    torch.testing.assert_close(problem.batched(), problem.looped())
    gradient = problem.gradient(problem.batched())
    torch.testing.assert_close(gradient, problem.gradient(problem.looped()))
    assert not torch.allclose(gradient, problem.gradient(problem.looped(second_order=False)), rtol=1e-3)


@pytest.mark.parametrize("backbone", BACKBONES)
def test_gradient_matches_finite_differences(backbone):
    problem, step = Problem(backbone), 1e-7
    gradient = problem.gradient(problem.batched())
    start = torch.nn.utils.parameters_to_vector(problem.generator.parameters()).detach()

    def loss_at(point):
        torch.nn.utils.vector_to_parameters(point, problem.generator.parameters())
        return problem.batched().item()

    for direction in torch.randn(4, len(start), generator=torch.Generator().manual_seed(0)).double():
        slope = (loss_at(start + step * direction) - loss_at(start - step * direction)) / (2 * step)
        assert slope == pytest.approx(float(gradient @ direction), rel=1e-4)


def test_a_tasks_batches_are_disjoint_and_its_own():
    counts = torch.tensor([2, 7, 40, 100])
    ad = torch.arange(4).repeat_interleave(counts)
    rows = Rows(ad, torch.arange(len(ad))[:, None], torch.zeros(len(ad)))
    first, second = two_batches(rows, counts.cumsum(0) - counts, counts, 20, torch.Generator().manual_seed(0))
    drawn = torch.cat([first.context, second.context])[:, 0]
    assert first.ad.bincount().tolist() == second.ad.bincount().tolist() == [1, 3, 20, 20]
    assert len(drawn.unique()) == len(drawn)
    assert torch.equal(ad[drawn], torch.cat([first.ad, second.ad]))


@pytest.mark.parametrize(
    ("ads", "rows_per_ad", "one_in", "unseen_ads", "expected"),
    [
        (1000, 100, 2, True, 24),  # 480 clicks already
        (1000, 100, 50, True, 120),  # 19.2 clicks, five times
        (1000, 2, 50, True, 768),  # the most
        (100, 2, 50, True, 96),  # no more than there are
        (1000, 2, 50, False, 24),  # the paper's way
    ],
)
def test_steps_grow_on_a_sparse_log(ads, rows_per_ad, one_in, unseen_ads, expected):
    row = torch.arange(ads * rows_per_ad)
    rows = Rows(row // rows_per_ad, torch.zeros(len(row), 0), (row % one_in == 0).float())
    tasks = Tasks(torch.arange(ads), torch.zeros(ads, 0), torch.zeros(ads, 10), rows)
    assert ads_per_step(tasks, rows.ad.bincount(), Recipe(unseen_ads=unseen_ads)) == expected


def test_meta_training_moves_the_generator_and_nothing_of_the_ranker():
    data, recipe = make_log(old=20, new=0).data, Recipe(meta_steps=3)
    ranker = BackboneRanker(data.layout, 20, recipe)
    generator = build_generator("gme-a", ranker, data.layout, recipe)
    before = [{name: value.clone() for name, value in part.state_dict().items()} for part in (ranker, generator)]
    meta_train(generator, ranker, data.ads, Tasks.of(data, data.ads.slot >= 0, 10), recipe)
    torch.testing.assert_close(ranker.state_dict(), before[0], rtol=0, atol=0)
    assert all(parameter.grad is None for parameter in ranker.parameters())
    assert not any(torch.equal(value, before[1][name]) for name, value in generator.named_parameters())
