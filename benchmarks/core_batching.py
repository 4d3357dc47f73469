"""Meta-training and warm-up, batched over ads against the same code called ad by ad. Synthetic data.

python benchmarks/core_batching.py
"""

from dataclasses import replace
from functools import partial

import torch
from core_harness import measured, seconds, synthetic_log

from gme_core import Recipe, TrainingData, bayesian_warm_up, gradient_warm_up
from gme_core.model import build_generator
from gme_core.ranker import BackboneRanker
from gme_core.training.meta import meta_train
from gme_core.training.tasks import Tasks

ADS, RECIPE = 960, Recipe()


def meta_rate(batched: bool) -> float:
    data, size = synthetic_log(ADS * 2 * RECIPE.task_size, ads=ADS), RECIPE.meta_ads if batched else 1
    ranker, recipe = _ranker(data), replace(RECIPE, meta_ads=size, meta_steps=ADS // size, unseen_ads=False)
    generator = build_generator("gme-a", ranker, data.layout, recipe)
    tasks = Tasks.of(data, data.ads.slot >= 0, RECIPE.embedding_dim)
    return ADS / seconds(lambda: meta_train(generator, ranker, data.ads, tasks, recipe), repeats=3)


def warm_up_rate(method: str, batched: bool) -> float:
    data = synthetic_log(ADS * RECIPE.task_size, ads=ADS)
    ranker, rows, covariance = _ranker(data), data.tasks, torch.eye(RECIPE.embedding_dim) / 10
    warm_up = partial(bayesian_warm_up, covariance=covariance) if method == "Bayesian" else gradient_warm_up
    calls = [(ranker.ad_vectors, data.ads.attributes, rows)]
    if not batched:
        calls = [
            (ranker.ad_vectors[[ad]], data.ads.attributes[[ad]], replace(rows, ad=rows.ad - ad)[rows.ad == ad])
            for ad in range(ADS)
        ]
    return ADS / seconds(lambda: [warm_up(ranker, *call) for call in calls], repeats=3)


def _ranker(data: TrainingData) -> BackboneRanker:
    return BackboneRanker(data.layout, ADS, RECIPE).requires_grad_(False)


if __name__ == "__main__":
    print(f"{torch.get_num_threads()} threads, {RECIPE.task_size} rows an ad and batch")
    rates = {"meta-training": meta_rate} | {f"{m} warm-up": partial(warm_up_rate, m) for m in ("Bayesian", "gradient")}
    for name, rate in rates.items():
        looped = measured(f"{name}, ad by ad", "ads/s", partial(rate, False))
        print(f"  {measured(f'{name}, batched', 'ads/s', partial(rate, True)) / looped:.1f}x the loop")
