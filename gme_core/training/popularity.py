"""Old ads are the ones that did well, so a model of them overrates new ads. This measures by how much.

An ad's popularity times the `trend` is its popularity effect: the part of its vector that generators must not learn.
"""

import torch
from torch import Tensor

from gme_core.data import TrainingData
from gme_core.recipe import Recipe


def popularity(data: TrainingData, recipe: Recipe) -> Tensor:
    """Return each ad's popularity: the log of its impressions over the least shown old ad's, or 0 if it is new."""
    log_ratio = torch.zeros(len(data.ads))
    if recipe.popularity:
        log_impressions = data.impressions[: data.old_ads].clamp(min=1).log()
        log_ratio[: len(log_impressions)] = log_impressions - log_impressions.min()
    return log_ratio


def trend(vectors: Tensor, ad_popularity: Tensor) -> Tensor:
    """Return the least-squares slope [dim] of `vectors` [ads, dim] on their ads' popularity."""
    centered = ad_popularity - ad_popularity.mean()
    return (centered[:, None] * vectors).sum(0) / centered.square().sum().clamp(min=1e-6)
