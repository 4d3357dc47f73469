"""Old ads are the ones that did well, so a model of them overrates new ads. This measures by how much."""

import torch
from torch import Tensor

from gme_core.data import TrainingData
from gme_core.recipe import Recipe


def popularity(data: TrainingData, recipe: Recipe) -> Tensor:
    """Per ad [A], the log of its impressions over the least shown old ad's. Zero for every new ad."""
    level = torch.zeros(len(data.ads))
    if recipe.popularity:
        logs = data.impressions[: data.old_ads].clamp(min=1).log()
        level[: len(logs)] = logs - logs.min()
    return level


def trend(vectors: Tensor, level: Tensor) -> Tensor:
    """The least-squares slope [k] of `vectors` [n, k] on their ads' popularity [n]."""
    centered = level - level.mean()
    return (centered[:, None] * vectors).sum(0) / centered.square().sum().clamp(min=1e-6)
