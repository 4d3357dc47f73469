"""A training step with 5 million values against one with 15,000. Synthetic data.

python benchmarks/core_vocabulary.py
"""

from dataclasses import replace
from functools import partial

import torch
from core_harness import measured, seconds, synthetic_log

from gme_core import Recipe
from gme_core.training.feature_counts import count_features
from gme_core.training.shards import Shards
from gme_core.training.trainer import Trainer

ROWS, RECIPE, CPU = 1_000_000, Recipe(), torch.device("cpu")


def step_rate(values: int) -> float:
    """Users are drawn uniformly, which is the worst case for the caches."""
    log = synthetic_log(ROWS, users=values)
    data = replace(log, shards=[lambda: log.tasks])
    shards = Shards(data, data.ads.slot >= 0)
    trainer = Trainer(data, RECIPE, count_features(shards, CPU), CPU)
    batches = list(shards.batches(RECIPE.batch_size, trainer.hidden_share, torch.Generator(), CPU))
    return len(batches) / seconds(lambda: list(map(trainer.step, batches)))


if __name__ == "__main__":
    print(f"{torch.get_num_threads()} threads, batches of {RECIPE.batch_size:,}")
    small, large = (
        measured(f"{count:,} values", "steps/s", partial(step_rate, count)) for count in (15_000, 5_000_000)
    )
    print(f"  a step takes {small / large:.2f}x as long")
