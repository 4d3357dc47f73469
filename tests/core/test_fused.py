"""The compiled step for long trainings on a CPU, against autograd and torch's Adam.

Whole trainings cannot be compared closely. Adam divides each gradient by its own size, so rounding in a gradient
near zero can move a weight by the whole learning rate. The gradients and the optimizer are checked apart instead.
"""

import copy
from dataclasses import replace

import pytest
import torch
from synthetic_log import make_log
from threadpoolctl import threadpool_limits
from torch.nn.functional import binary_cross_entropy_with_logits

from gme_core import RECIPES, Recipe
from gme_core.data import FIRST_KNOWN_CODE, PADDING
from gme_core.training import backbone, fused
from gme_core.training.feature_counts import count_features
from gme_core.training.shards import Shards
from gme_core.training.tasks import hold_out
from gme_core.training.trainer import Trainer

CPU, SIZE = torch.device("cpu"), 600  # two whole parts and a short one
DATA = make_log(old=40, rows_per_ad=50, negative_rate=0.5).data
DATA = replace(DATA, impressions=DATA.impressions * (1 + torch.arange(len(DATA.impressions)) % 7))
SHARDS = Shards(DATA, torch.ones(40, dtype=torch.bool))
FLOAT32 = Recipe(mixed_precision=False)
VARIANTS = {"default": FLOAT32, "one-pass-network": replace(FLOAT32, all_rows=False), "paper": RECIPES["paper"]}


def new_trainer(recipe):
    return Trainer(DATA, recipe, count_features(SHARDS, CPU), CPU)


def batches_for(trainer, passes):
    random = torch.Generator().manual_seed(0)
    batches = [batch for _ in range(passes) for batch in SHARDS.batches(SIZE, trainer.hidden_share, random, CPU)]
    assert (batches[-1].ad < 0).any(), "filler rows must be among them"
    return batches


def codes_of(trainer, batch):
    ad_code = (batch.ad + FIRST_KNOWN_CODE).masked_fill(~batch.has_id, PADDING)
    return torch.cat([ad_code[:, None], trainer.attributes[batch.ad], batch.context], 1)


def exact_gradients(trainer, batch):
    """Return autograd's gradients in float64, and the rows on which rounding could switch a ReLU."""
    ranker = copy.deepcopy(trainer.ranker).double()
    trend = trainer.trend.detach().double().requires_grad_()
    fields = trainer.embeddings(codes_of(trainer, batch)).double().requires_grad_()
    near_kink = []
    for layer in ranker.backbone.mlp.hidden:
        layer.register_forward_hook(lambda _, __, output: near_kink.append((output.abs() < 1e-5 * output.std()).any(1)))
    logits = ranker(fields[:, 0, :-1] + trainer.popularity[batch.ad, None] * trend, fields[:, 1:])
    inputs = logits + trainer.sampling_logit, batch.label.double(), trainer.weight[batch.ad].double()
    loss = binary_cross_entropy_with_logits(*inputs, reduction="sum")
    of_fields, of_logits, *dense = torch.autograd.grad(loss, [fields, logits, trend, *ranker.parameters()])
    return [of_fields[..., :-1].flatten(1), of_logits, *dense], torch.stack(near_kink).any(0)


@pytest.mark.parametrize("name", backbone.FUSED)
@pytest.mark.parametrize("variant", VARIANTS)
def test_its_gradients_are_those_of_autograd(name, variant):
    trainer = new_trainer(replace(VARIANTS[variant], backbone=name))
    steps = fused.FusedSteps(trainer, SIZE, *backbone.FUSED[name])
    for batch in batches_for(trainer, passes=2):
        _, near_kink = exact_gradients(trainer, batch)
        assert (near_kink & (batch.ad >= 0)).sum() < 0.05 * SIZE
        batch = batch._replace(ad=batch.ad.masked_fill(near_kink, -1), has_id=batch.has_id & ~near_kink)
        expected, _ = exact_gradients(trainer, batch)
        gradient_jobs, update_jobs = steps.phases(batch)
        for job in gradient_jobs:
            job()
        found = [steps.back, steps.slopes, *(parts.sum(0) for parts in steps.gradients)]
        for ours, exact in zip(found, expected, strict=True):
            tolerance = 1e-4 * float(exact.abs().max())
            torch.testing.assert_close(torch.from_numpy(ours).double(), exact, atol=tolerance, rtol=0)
        for job in update_jobs:
            job()


@pytest.mark.parametrize("name", ["dnn", "wide-deep"])
@pytest.mark.parametrize("variant", ["default", "paper"])
def test_with_the_same_gradients_its_updates_are_those_of_the_torch_optimizers(name, variant):
    recipe = replace(VARIANTS[variant], backbone=name)
    ours, theirs = new_trainer(recipe), new_trainer(recipe)
    has_linear, _ = backbone.FUSED[name]
    steps = fused.FusedSteps(ours, SIZE, *backbone.FUSED[name])
    random = torch.Generator().manual_seed(0)
    for batch in batches_for(ours, passes=2):
        gradient_jobs, update_jobs = steps.phases(batch)
        for job in gradient_jobs:
            job()
        for gradient in (steps.back, steps.slopes, *steps.gradients):
            # Sums of sixteenths are exact in any order.
            gradient[:] = torch.randint(-16, 17, gradient.shape, generator=random) / 16
        for parameter, parts in zip(theirs.parameters, steps.gradients, strict=True):
            parameter.grad = torch.from_numpy(parts.sum(0))
        theirs.dense.step()
        embeddings = theirs.embeddings
        of_vectors = torch.from_numpy(steps.back).view(SIZE, embeddings.field_count, -1)
        is_linear = has_linear * (torch.arange(embeddings.field_count) > 0)
        of_linear = torch.from_numpy(steps.slopes)[:, None] * is_linear
        by_column = torch.cat([of_vectors, of_linear[..., None]], 2)[:, embeddings.fields].flatten(0, 1)
        rows = (codes_of(theirs, batch) + embeddings.offsets).flatten()
        theirs.sparse.step(rows, by_column, theirs.learning_rate, theirs.penalties and theirs.penalties.table)
        embeddings.table[embeddings.offsets + PADDING] = 0
        for job in update_jobs:
            job()
        for trainer in (ours, theirs):
            trainer.learning_rate *= 0.8
            if trainer.penalties:
                trainer.penalties.table *= 2
    found, expected = ([trainer.embeddings.table, *trainer.parameters] for trainer in (ours, theirs))
    torch.testing.assert_close(found, expected, atol=1e-5, rtol=0)


def test_the_number_of_threads_changes_no_bit():
    found = []
    for threads in (1, 3):
        trainer = new_trainer(FLOAT32)
        with threadpool_limits(threads, "blas"), fused.fused_steps(trainer, SIZE, *backbone.FUSED["dnn"]) as step:
            for batch in batches_for(trainer, passes=3):
                step(batch)
        found.append(trainer.frozen().state_dict())
    torch.testing.assert_close(*found, atol=0, rtol=0)


def test_only_a_long_training_takes_it(monkeypatch):
    def train():
        return backbone.train_backbone(DATA, FLOAT32, hold_out(DATA, FLOAT32, 10), CPU, lambda _: None)

    def logits(ranker):
        rows = DATA.tasks[DATA.tasks.ad < DATA.old_ads]
        return ranker.logits(ranker.ad_vectors[rows.ad], DATA.ads.attributes[rows.ad], rows.context)

    with monkeypatch.context() as patch:
        patch.delattr(fused, "fused_steps")
        by_autograd = logits(train())
    monkeypatch.setattr(backbone, "FEWEST_ROWS_TO_FUSE", 0)
    monkeypatch.delattr(Trainer, "step")
    assert (logits(train()) - by_autograd).abs().mean() < 0.1 * by_autograd.std()
