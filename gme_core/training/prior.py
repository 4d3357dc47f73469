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

# The covariance is multiplied or divided by FACTOR, up to MOST_MOVES times.
FACTOR = 3.0
MOST_MOVES = 5
# To compare covariances, each ad warms up on the rows that hold about this many clicks (or non-clicks, if those are
# rarer), but on at most half of its rows. It is then scored on up to SCORED_PER_WARM_ROW times as many later rows.
WARM_CLICKS = 10
SCORED_PER_WARM_ROW = 4
MOST_ROWS = 40_000


def vector_covariance(vectors: Tensor) -> Tensor:
    """Return the covariance of trained vectors, regularized by a multiple of the identity when they are few."""
    count, dim = vectors.shape
    centered = (vectors - vectors.mean(0)).double()
    scatter = centered.T @ centered
    return ((scatter + torch.eye(dim) * (scatter.trace() / count + 1e-4)) / count).float()


def scale_covariance(covariance: Tensor, ranker: Ranker, prior: Tensor, tasks: Tasks, may_narrow: bool) -> Tensor:
    """Return the multiple of `covariance` with which the tasks' first rows best predict their later ones.

    `tasks` holds some ads with their rows, and `prior` their generated vectors. Without `may_narrow`, the multiple is
    at least 1.
    """
    if tasks.rarer_label_count() < FEWEST_CLICKS:
        return covariance
    rows = tasks.rows
    prior = prior + tasks.popularity_effect  # what old ads' vectors owe to their popularity
    most_warm_rows = math.ceil(WARM_CLICKS * len(rows) / tasks.rarer_label_count())
    position = rows.positions()  # within each ad
    warm_count = (rows.ad.bincount() // 2).clamp(max=most_warm_rows)[rows.ad]  # for each row, its ad's warm-up rows
    is_used = (warm_count > 0) & (position < (1 + SCORED_PER_WARM_ROW) * warm_count)
    is_used &= is_used.cumsum(0) <= MOST_ROWS
    first = rows[is_used & (position < warm_count)]
    later = rows[is_used & (position >= warm_count)]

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
