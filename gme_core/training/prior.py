"""The warm-up's prior covariance: how far a new ad's true vector may lie from its generated one."""

import math
from functools import cache

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits

from gme_core.evaluation import FEWEST_CLICKS
from gme_core.ranker import Ranker, batched_logits
from gme_core.training.tasks import Tasks
from gme_core.warmup.bayesian import bayesian_warm_up

FACTOR = 3.0
MOST_MOVES = 5
# Ads warm up on as many rows as hold this many of the rarer outcome, or on half of theirs.
WARM_CLICKS = 10
MOST_ROWS = 40_000


def vector_covariance(vectors: Tensor) -> Tensor:
    """Return the covariance [k, k] of trained vectors, shrunk toward a sphere when they are few."""
    count, dim = vectors.shape
    centered = (vectors - vectors.mean(0)).double()
    scatter = centered.T @ centered
    return ((scatter + torch.eye(dim) * (scatter.trace() / count + 1e-4)) / count).float()


def scale_covariance(covariance: Tensor, ranker: Ranker, prior: Tensor, tasks: Tasks, may_narrow: bool) -> Tensor:
    """Return the multiple of `covariance` with which the tasks' first rows best predict their later ones."""
    if tasks.rarer_outcome() < FEWEST_CLICKS:
        return covariance
    rows = tasks.rows
    prior = prior + tasks.popularity_effect
    warm_rows = math.ceil(WARM_CLICKS * len(rows) / tasks.rarer_outcome())
    position = rows.positions()
    warm_count = (rows.ad.bincount() // 2).clamp(max=warm_rows)[rows.ad]
    used = (warm_count > 0) & (position < 5 * warm_count)
    used &= used.cumsum(0) <= MOST_ROWS
    first = rows[used & (position < warm_count)]
    later = rows[used & (position >= warm_count)]

    @cache
    def loss(power: int) -> float:
        vectors = bayesian_warm_up(ranker, prior, tasks.attributes, first, covariance * FACTOR**power, steps=3)
        logits = batched_logits(ranker, vectors, tasks.attributes, later.ad, later.context)
        return float(binary_cross_entropy_with_logits(logits, later.label, reduction="sum"))

    direction = -1 if may_narrow and loss(1) >= loss(0) else 1
    power = 0
    # The loss is summed over rows, so a gain under one nat is noise and no reason to move.
    while abs(power) < MOST_MOVES and loss(power + direction) < loss(power) - 1:
        power += direction
    return covariance * FACTOR**power
