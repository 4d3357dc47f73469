"""Trains a `BackboneRanker` on the old ads, reading their rows one shard at a time.

Cold-aware training, the default, keeps the network from memorizing ads: see `Recipe`. Unseen ads are those that it does
not learn from. A rank is one process of a distributed training.
"""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from itertools import chain, islice, repeat

import torch

from gme_core.data import TrainingData
from gme_core.evaluation import FEWEST_CLICKS
from gme_core.ranker import BackboneRanker
from gme_core.recipe import Recipe
from gme_core.training.cuda_graph import CudaGraphStep
from gme_core.training.feature_counts import count_features
from gme_core.training.penalties import probe
from gme_core.training.ranks import all_gather, own_rank, rank_count
from gme_core.training.shards import Batch, Shards
from gme_core.training.tasks import Holdout
from gme_core.training.trainer import Trainer

Step = Callable[[Batch], None]
# The backbones that have a compiled step, and whether each has a linear term and pairwise interactions.
FUSED = {"dnn": (False, False), "wide-deep": (True, False), "deepfm": (True, True)}
FEWEST_ROWS_TO_FUSE = 800_000  # counted over all passes; fewer rows do not repay the time to compile

# These apply to cold-aware training only.
FEWEST_STEPS_PER_PASS = 100  # on a small log, the batches shrink to give this many
SMALLEST_BATCH = 32
VALIDATION_ROWS = 100_000
ROWS_IN_ALL_PASSES = 20_000_000  # no further pass starts after this many


def train_backbone(
    data: TrainingData,
    recipe: Recipe,
    holdout: Holdout,
    device: torch.device,
    progress: Callable[[str], None],
) -> BackboneRanker:
    """Train a ranker on the old ads that are not held out.

    After each cold-aware pass, unseen ads adjust each feature's L2 penalty. The pass that predicts them best is kept.
    """
    shards = Shards(data, holdout.known)
    counts = count_features(shards, device)
    trainer = Trainer(data, recipe, counts, device)

    unseen = holdout.training.subsample(VALIDATION_ROWS)
    validates = recipe.cold_aware and recipe.unseen_ads and unseen.rarer_label_count() >= FEWEST_CLICKS
    passes = recipe.passes
    batch_size = recipe.batch_size
    if recipe.cold_aware:
        # A second pass overfits sparse logs, so it is taken only if it can be validated.
        passes = min(passes, math.ceil(ROWS_IN_ALL_PASSES / counts.rows)) if validates else 1
        size_for_enough_steps = counts.rows // (FEWEST_STEPS_PER_PASS * rank_count())
        batch_size = min(batch_size, max(SMALLEST_BATCH, size_for_enough_steps))
    # Ranks step together, so one that runs out of rows goes on with filler rows, which have no weight.
    own_steps = sum(math.ceil(rows / batch_size) for rows in counts.shard_rows)
    steps_per_pass = int(all_gather(torch.tensor([own_steps]), device).max())
    filler = Batch(*(column.to(device) for column in shards.filler(batch_size)))

    random = torch.Generator().manual_seed(recipe.seed + own_rank())
    best_loss = math.inf
    best_ranker = None
    with _step_function(trainer, recipe, batch_size, total_rows=passes * counts.rows) as step:
        for passes_done in range(passes):
            progress(f"backbone {recipe.backbone}: pass {passes_done + 1} of {passes} over {counts.rows:,} rows")
            batches = chain(shards.batches(batch_size, trainer.hidden_share, random, device), repeat(filler))
            for step_number, batch in enumerate(islice(batches, steps_per_pass)):
                if recipe.cold_aware:
                    # The learning rate is constant for the first half of a schedule, and then falls linearly to 0.
                    # The first pass has a schedule of its own, since on a sparse log it is the one that is kept.
                    # The later passes share a second one.
                    elapsed_share = step_number / steps_per_pass
                    if passes_done:
                        elapsed_share = (passes_done - 1 + elapsed_share) / (passes - 1)
                    trainer.learning_rate.fill_(recipe.learning_rate * min(1, 2 - 2 * elapsed_share))
                step(batch)
            if validates and trainer.penalties:
                # An unseen ad has no trained vector, so it gets only the part that follows from its popularity.
                vectors = trainer.popularity_effect(unseen.ads)
                # `pressure` says for each feature how much a stronger penalty would help.
                loss, pressure = probe(trainer.ranker, vectors, unseen)
                # Rank 0 decides, so that rounding cannot set the ranks on different courses.
                loss = all_gather(loss[None], device)[0]
                pressure = all_gather(pressure[None], device)[0]
                trainer.penalties.adapt(pressure)
                if loss < best_loss:
                    best_loss = float(loss)
                    best_ranker = trainer.frozen()
    return best_ranker or trainer.frozen()


def _step_function(trainer: Trainer, recipe: Recipe, batch_size: int, total_rows: int) -> AbstractContextManager[Step]:
    """Return a context manager that gives the fastest step function for this training."""
    if rank_count() == 1 and trainer.device.type == "cuda":
        return nullcontext(CudaGraphStep(trainer.step, trainer.device))
    if (
        rank_count() == 1
        and trainer.device.type == "cpu"
        and recipe.backbone in FUSED
        and total_rows >= FEWEST_ROWS_TO_FUSE
    ):
        from gme_core.training.fused import fused_steps  # imported here, because it loads Numba

        has_linear, has_pairs = FUSED[recipe.backbone]
        return fused_steps(trainer, batch_size, has_linear, has_pairs)
    return nullcontext(trainer.step)
