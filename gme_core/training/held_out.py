"""Evaluates a model on the held-out test ads."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from gme_core.metrics import Scores, scores
from gme_core.model import Model
from gme_core.training.tasks import Tasks

WARM_ROWS = (0, 20, 40, 60)
MOST_WARM_ADS = 200


def warm_scores(model: Model, prior: Tensor, tasks: Tasks) -> dict[str, Scores]:
    """Return the scores after each number of warm-up rows, all on the same later rows so that they are comparable."""
    position = tasks.rows.positions()
    long_enough = torch.bincount(tasks.rows.ad, minlength=len(tasks)) > WARM_ROWS[-1]
    is_chosen_ad = long_enough & (long_enough.cumsum(0) <= MOST_WARM_ADS)
    chosen = is_chosen_ad[tasks.rows.ad]
    later = replace(tasks, rows=tasks.rows[chosen & (position >= WARM_ROWS[-1])])
    if not len(later.rows):
        return {}
    results = {}
    for count in WARM_ROWS:
        warmed = model.warm_up(
            prior + tasks.popularity_effect, tasks.attributes, tasks.rows[chosen & (position < count)]
        )
        predicted = later.probabilities(model.ranker, warmed - tasks.popularity_effect)
        if np.isfinite(predicted).all():
            results[str(count)] = scores(later.rows.label.numpy(), predicted)
    return results
