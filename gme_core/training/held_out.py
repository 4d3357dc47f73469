"""Evaluates a model's warm-up on the held-out test ads."""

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
    """Return the scores after each number of warm-up rows, all on the same later rows so that they are comparable.

    `tasks` holds the test ads with their rows, and `prior` their generated vectors.
    """
    position = tasks.rows.positions()  # within each ad
    has_enough_rows = torch.bincount(tasks.rows.ad, minlength=len(tasks)) > WARM_ROWS[-1]
    is_chosen_ad = has_enough_rows & (has_enough_rows.cumsum(0) <= MOST_WARM_ADS)
    is_chosen_row = is_chosen_ad[tasks.rows.ad]
    later = replace(tasks, rows=tasks.rows[is_chosen_row & (position >= WARM_ROWS[-1])])
    if not len(later.rows):
        return {}
    scores_by_count = {}
    for count in WARM_ROWS:
        first_rows = tasks.rows[is_chosen_row & (position < count)]
        # An old ad's vector has a part that it owes to its popularity. `probabilities` adds that part itself.
        warmed = model.warm_up(prior + tasks.popularity_effect, tasks.attributes, first_rows)
        predicted = later.probabilities(model.ranker, warmed - tasks.popularity_effect)
        if np.isfinite(predicted).all():
            scores_by_count[str(count)] = scores(later.rows.label.numpy(), predicted)
    return scores_by_count
