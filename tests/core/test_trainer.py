"""The backbone's training step, and the batches that it is fed."""

from dataclasses import replace

import pytest
import torch
from synthetic_log import make_log
from torch.nn.functional import binary_cross_entropy_with_logits
from torch.utils._python_dispatch import TorchDispatchMode

from gme_core import RECIPES, Recipe
from gme_core.training.feature_counts import count_features
from gme_core.training.shards import Batch, Shards
from gme_core.training.sparse_adam import SparseAdam
from gme_core.training.trainer import Trainer

CPU = torch.device("cpu")
DATA = make_log(old=20, rows_per_ad=25).data
SHARDS = Shards(DATA, torch.ones(20, dtype=torch.bool))


def trainer_of(recipe):
    return Trainer(DATA, recipe, count_features(SHARDS, CPU), CPU)


def batches(shards=SHARDS, hidden_share=0.0):
    return list(shards.batches(64, hidden_share, torch.Generator().manual_seed(0), CPU))


def test_a_pass_holds_each_row_of_the_known_ads_once():
    found = batches(Shards(DATA, torch.arange(20) >= 5), hidden_share=0.25)
    ad, context, label, has_id = (torch.cat(column) for column in zip(*found, strict=True))
    rows, real = DATA.tasks[DATA.tasks.ad >= 5], ad >= 0
    assert {len(batch.ad) for batch in found} == {64}
    assert sorted(torch.column_stack([ad, context, label])[real].tolist()) == sorted(
        torch.column_stack([rows.ad, rows.context, rows.label]).tolist()
    )
    assert has_id[real].float().mean() == pytest.approx(0.75, abs=0.06)


@pytest.mark.parametrize("fixed_shapes", [False, True])
def test_sparse_adam_is_torchs_dense_adam_without_momentum(fixed_shapes):
    torch.manual_seed(0)
    table = torch.randn(30, 4)
    reference = table.clone().requires_grad_()
    ours, theirs = SparseAdam(table, fixed_shapes), torch.optim.Adam([reference], 0.1, betas=(0.0, 0.999))
    for _ in range(50):
        index, gradient = torch.randint(30, (8,)), torch.randn(8, 4)
        ours.step(index, gradient, torch.tensor(0.1), None)
        reference.grad = torch.zeros(30, 4).index_add(0, index, gradient)
        theirs.step()
    torch.testing.assert_close(table, reference.detach(), atol=1e-4, rtol=0)


@pytest.mark.parametrize("fixed_shapes", [False, True])
def test_a_penalty_leads_to_the_penalized_optimum(fixed_shapes):
    table, index, target = torch.zeros(3, 1), torch.tensor([0, 0, 2]), torch.tensor([[1.0], [3.0], [4.0]])
    optimizer = SparseAdam(table, fixed_shapes)
    for _ in range(300):
        optimizer.step(index, table[index] - target, torch.tensor(0.05), torch.tensor([1.0, 1.0, 3.0]))
    torch.testing.assert_close(table[:, 0], torch.tensor([2 / (1 + 1), 0, 4 / (1 + 3)]), atol=1e-3, rtol=0)


def test_a_first_step_is_that_of_plain_autograd_and_adam():
    trainer, batch = trainer_of(replace(RECIPES["paper"], backbone="deepfm")), batches()[0]
    plain = trainer.frozen().requires_grad_()
    tables = [table.requires_grad_() for table in (plain.ad_vectors, plain.attributes.table, plain.context.table)]
    logits = plain.logits(plain.ad_vectors[batch.ad], DATA.ads.attributes[batch.ad], batch.context)
    binary_cross_entropy_with_logits(logits, batch.label, reduction="sum").backward()
    plain.attributes.table.grad[plain.attributes.offsets] = 0  # padding
    torch.optim.Adam([*tables, *plain.parameters()], RECIPES["paper"].learning_rate).step()
    trainer.step(batch)
    torch.testing.assert_close(trainer.frozen().state_dict(), plain.state_dict(), atol=1e-4, rtol=0)


def test_filler_rows_and_hidden_ids_teach_nothing():
    plain, filled = (trainer_of(Recipe(mixed_precision=False)) for _ in range(2))
    start = plain.ranker.ad_vectors.clone()
    for batch in batches()[:3]:
        batch = batch._replace(has_id=batch.ad != 3)
        plain.step(batch)
        filled.step(Batch(*map(torch.cat, zip(batch, SHARDS.filler(30), strict=True))))
    torch.testing.assert_close(filled.frozen().state_dict(), plain.frozen().state_dict(), atol=1e-4, rtol=0)
    assert (plain.ranker.ad_vectors == start).all(1).nonzero().tolist() == [[3]]


def test_the_learning_rate_can_be_changed_in_place():
    trainer = trainer_of(Recipe())
    start = trainer.frozen().state_dict()
    trainer.learning_rate.fill_(0)
    trainer.step(batches()[0])
    torch.testing.assert_close(trainer.frozen().state_dict(), start, atol=0, rtol=0)


class Operations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.data_dependent = set()

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        tags = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(operation.tags)
        by_position = operation is torch.ops.aten.index.Tensor and args[1][0].dtype != torch.bool
        if tags and not by_position:
            self.data_dependent.add(operation)
        return operation(*args, **(kwargs or {}))


@pytest.mark.parametrize("fixed_shapes", [False, True])
def test_the_step_that_gpus_take_reads_no_value_back_to_the_host(fixed_shapes):
    trainer, batch = trainer_of(Recipe()), batches()[0]
    trainer.sparse.fixed_shapes = fixed_shapes
    with Operations() as operations:
        trainer.step(batch)
    assert operations.data_dependent == (set() if fixed_shapes else {torch.ops.aten.nonzero.default})
