"""Trains a `BackboneRanker` on the old ads, streaming the shards."""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from itertools import chain, islice, repeat

import torch

from gme_core.data import TrainingData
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
FUSED = {"dnn": (False, False), "wide-deep": (True, False), "deepfm": (True, True)}  # has a linear term, and pairs
FEWEST_ROWS_TO_FUSE = 800_000  # in all passes, to repay the compiling

# Cold-aware training only.
FEWEST_STEPS_PER_PASS = 100
FEWEST_CLICKS_TO_STEER = 30
PROBE_ROWS = 100_000
ROWS_IN_ALL_PASSES = 20_000_000


def train_backbone(
    data: TrainingData,
    recipe: Recipe,
    holdout: Holdout,
    device: torch.device,
    progress: Callable[[str], None],
) -> BackboneRanker:
    """After each cold-aware pass, unseen ads set each field's penalty, and the best pass is the one kept."""
    shards = Shards(data, holdout.known)
    census = count_features(shards, device)
    trainer = Trainer(data, recipe, census, device)

    unseen = holdout.fit.thinned(PROBE_ROWS)
    steered = recipe.cold_aware and recipe.unseen_ads and unseen.rarer_outcome() >= FEWEST_CLICKS_TO_STEER
    passes, size = recipe.passes, recipe.batch_size
    if recipe.cold_aware:
        # A second pass overfits sparse logs, so it is not taken blind.
        passes = min(passes, math.ceil(ROWS_IN_ALL_PASSES / census.rows)) if steered else 1
        size = min(size, max(32, census.rows // (FEWEST_STEPS_PER_PASS * rank_count())))
    # Ranks step together, so one that runs out of rows goes on with filler.
    steps = int(all_gather(torch.tensor([sum(-(-rows // size) for rows in census.shard_rows)]), device).max())
    filler = Batch(*(column.to(device) for column in shards.filler(size)))

    random = torch.Generator().manual_seed(recipe.seed + own_rank())
    best_loss, best = math.inf, None
    with _stepping(trainer, recipe, size, passes * census.rows) as step:
        for done in range(passes):
            progress(f"backbone {recipe.backbone}: pass {done + 1} of {passes} over {census.rows:,} rows")
            batches = chain(shards.batches(size, trainer.hidden_share, random, device), repeat(filler))
            for number, batch in enumerate(islice(batches, steps)):
                if recipe.cold_aware:
                    # The first pass cools down by itself, since on a sparse log it is the one that is kept.
                    elapsed = (done - 1 + number / steps) / (passes - 1) if done else number / steps
                    trainer.learning_rate.fill_(recipe.learning_rate * min(1, 2 - 2 * elapsed))
                step(batch)
            if steered and trainer.penalties:
                # Rank 0 decides, so that rounding cannot set the ranks on different courses.
                findings = probe(trainer.ranker, trainer.lift(unseen.ads), unseen)
                loss, pressure = (all_gather(finding[None], device)[0] for finding in findings)
                trainer.penalties.adapt(pressure)
                if loss < best_loss:
                    best_loss, best = float(loss), trainer.frozen()
    return best or trainer.frozen()


def _stepping(trainer: Trainer, recipe: Recipe, size: int, rows: int) -> AbstractContextManager[Step]:
    if rank_count() == 1 and trainer.device.type == "cuda":
        return nullcontext(CudaGraphStep(trainer.step, trainer.device))
    if rank_count() == 1 and trainer.device.type == "cpu" and recipe.backbone in FUSED and rows >= FEWEST_ROWS_TO_FUSE:
        from gme_core.training.fused import fused_steps  # which loads Numba

        return fused_steps(trainer, size, *FUSED[recipe.backbone])
    return nullcontext(trainer.step)
