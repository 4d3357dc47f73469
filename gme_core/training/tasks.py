"""Ads with their rows, and the split into the ads that train the generator and those that test it.

In the shapes, A counts all ads and W their columns of attribute codes, and k, or `dim`, is the length of a vector.
"""

import math
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from gme_core.data import Rows, TrainingData
from gme_core.ranker import Ranker, batched_logits
from gme_core.recipe import Recipe

# If old ads must be held out from the backbone, this share of them is, up to MOST_HELD_OUT.
HELD_OUT_SHARE = 0.15
MOST_HELD_OUT = 2000
# With fewer new ads than this, or fewer clicks on them, old ads are held out.
ENOUGH_NEW_ADS = 100
ENOUGH_NEW_CLICKS = 500


@dataclass(frozen=True)
class Tasks:
    """The rows of T ads, each of which is one meta-learning task.

    `ads` [T] holds their rows in `Ads`, and `attributes` [T, W] their codes. `rows` is grouped by ad, and its `ad`
    indexes the T ads. `popularity_effect` [T, k] is what an old ad's vector owes to its popularity, and is added to
    any vector that is tried for it.
    """

    ads: Tensor
    attributes: Tensor
    popularity_effect: Tensor
    rows: Rows

    @classmethod
    def of(cls, data: TrainingData, chosen: Tensor, dim: int) -> "Tasks":
        """Return the tasks of the ads marked in `chosen` [A]."""
        row_numbers = chosen[data.tasks.ad].nonzero()[:, 0]
        order_by_ad = data.tasks.ad[row_numbers].argsort(stable=True)
        rows = data.tasks[row_numbers[order_by_ad]]
        ads, task_of_row = rows.ad.unique_consecutive(return_inverse=True)
        no_popularity_effect = torch.zeros(len(ads), dim)
        return cls(ads, data.ads.attributes[ads], no_popularity_effect, replace(rows, ad=task_of_row))

    def __len__(self) -> int:
        return len(self.ads)

    def __add__(self, other: "Tasks") -> "Tasks":
        rows = Rows(
            torch.cat([self.rows.ad, other.rows.ad + len(self)]),
            torch.cat([self.rows.context, other.rows.context]),
            torch.cat([self.rows.label, other.rows.label]),
        )
        return Tasks(
            torch.cat([self.ads, other.ads]),
            torch.cat([self.attributes, other.attributes]),
            torch.cat([self.popularity_effect, other.popularity_effect]),
            rows,
        )

    def only(self, chosen: Tensor) -> "Tasks":
        """Return the tasks of the ads marked in `chosen` [T]."""
        rows = self.rows[chosen[self.rows.ad]]
        rows = replace(rows, ad=chosen.cumsum(0)[rows.ad] - 1)  # numbers the chosen ads from 0
        return Tasks(self.ads[chosen], self.attributes[chosen], self.popularity_effect[chosen], rows)

    def subsample(self, most_rows: int) -> "Tasks":
        """Keep at most `most_rows` rows, evenly spaced, so that each ad keeps its share of them."""
        stride = max(1, math.ceil(len(self.rows) / most_rows))
        return replace(self, rows=self.rows[::stride])

    def logits(self, ranker: Ranker, vectors: Tensor) -> Tensor:
        """Return the logit of each row, given the ads' `vectors` [T, k] without their popularity effect."""
        return batched_logits(
            ranker, vectors + self.popularity_effect, self.attributes, self.rows.ad, self.rows.context
        )

    def probabilities(self, ranker: Ranker, vectors: Tensor) -> np.ndarray:
        return self.logits(ranker, vectors).sigmoid().numpy()

    def rarer_label_count(self) -> int:
        """Return the number of clicks or of non-clicks, whichever is less, as a measure of the evidence."""
        clicks = int(self.rows.label.sum())
        return min(clicks, len(self.rows) - clicks)


@dataclass(frozen=True)
class Holdout:
    """The split of the ads for training.

    `known` [old ads] marks those that the backbone may learn from. The generator learns from `training` and is
    evaluated on `test`, and the two share no ad.
    """

    known: Tensor
    training: Tasks
    test: Tasks


def hold_out(data: TrainingData, recipe: Recipe, dim: int) -> Holdout:
    """Split the ads among the backbone's training, the generator's training and the test.

    The backbone never sees new ads, so holding them out costs nothing. Some old ads join them when the new ones are too
    few, or when none has half the impressions of the least shown old ad. Such new ads are those that the ad server
    passed over, and a generator that learned from them alone would underrate the ads to come.
    """
    is_old = data.ads.slot >= 0
    has_rows = torch.bincount(data.tasks.ad, minlength=len(is_old)) > 0
    is_unseen = has_rows & ~is_old
    new_tasks = Tasks.of(data, is_unseen, dim)
    if not recipe.unseen_ads:
        return Holdout(known=is_old[: data.old_ads], training=Tasks.of(data, is_old, dim), test=new_tasks)

    has_enough_new = len(new_tasks) >= ENOUGH_NEW_ADS and new_tasks.rarer_label_count() >= ENOUGH_NEW_CLICKS
    if not has_enough_new or 2 * data.impressions[is_unseen].max() < data.impressions[is_old].min():
        most_held = min(int(HELD_OUT_SHARE * data.old_ads), MOST_HELD_OUT)
        held_out_ads = (has_rows & is_old).nonzero()[:, 0][:most_held]  # the old ads are in random order
        non_clicks = (data.impressions - data.clicks) * is_old
        # The backbone must be left with both clicks and non-clicks.
        if all(count[held_out_ads].sum() < count[is_old].sum() for count in (data.clicks, non_clicks)):
            is_unseen[held_out_ads] = True
    is_test = is_unseen & (is_unseen.cumsum(0) % 2 == 0)  # every other unseen ad
    return Holdout(
        known=~is_unseen[: data.old_ads],
        training=Tasks.of(data, is_unseen & ~is_test, dim),
        test=Tasks.of(data, is_test, dim),
    )
