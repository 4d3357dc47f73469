"""The compiled step for long trainings on a CPU, against autograd and torch's Adam."""

from dataclasses import replace

import pytest
import torch
from synthetic_log import make_log
from threadpoolctl import threadpool_limits

from gme_core import RECIPES, Recipe
from gme_core.training import backbone, fused
from gme_core.training.census import take_census
from gme_core.training.shards import Shards
from gme_core.training.tasks import hold_out
from gme_core.training.trainer import Trainer

CPU, SIZE = torch.device("cpu"), 600  # two whole parts and a short one
DATA = make_log(old=40, rows_per_ad=50, negative_rate=0.5).data
DATA = replace(DATA, impressions=DATA.impressions * (1 + torch.arange(len(DATA.impressions)) % 7))
SHARDS = Shards(DATA, torch.ones(40, dtype=torch.bool))
FLOAT32 = Recipe(mixed_precision=False)


def trained(recipe, is_fused):
    trainer, random = Trainer(DATA, recipe, take_census(SHARDS, CPU), CPU), torch.Generator().manual_seed(0)
    with fused.fused_steps(trainer, SIZE, *backbone.FUSED[recipe.backbone]) as step:
        for _ in range(3):
            batches = [*SHARDS.batches(SIZE, trainer.hidden_share, random, CPU)]
            assert (batches[-1].ad < 0).any()
            for batch in batches:
                (step if is_fused else trainer.step)(batch)
            trainer.learning_rate *= 0.5
            if trainer.penalties:
                trainer.penalties.table *= 4
    return trainer.frozen().state_dict() | {"trend": trainer.trend.detach()}


@pytest.mark.parametrize("name", backbone.FUSED)
@pytest.mark.parametrize("recipe", [FLOAT32, replace(FLOAT32, all_rows=False), RECIPES["paper"]])
def test_its_steps_are_those_of_autograd(name, recipe):
    recipe = replace(recipe, backbone=name)
    torch.testing.assert_close(trained(recipe, True), trained(recipe, False), atol=1e-4, rtol=0)


def test_the_number_of_threads_changes_no_bit():
    found = []
    for threads in (1, 3):
        with threadpool_limits(threads, "blas"):
            found.append(trained(FLOAT32, True))
    torch.testing.assert_close(*found, atol=0, rtol=0)


def test_only_a_long_training_takes_it(monkeypatch):
    def weights():
        return backbone.train_backbone(DATA, FLOAT32, hold_out(DATA, FLOAT32, 10), CPU, lambda _: None).state_dict()

    with monkeypatch.context() as patch:
        patch.delattr(fused, "fused_steps")
        short = weights()
    monkeypatch.setattr(backbone, "FEWEST_ROWS_TO_FUSE", 0)
    monkeypatch.delattr(Trainer, "step")
    torch.testing.assert_close(weights(), short, atol=0.02, rtol=0)
