"""Ads with their rows, and the split into the ads that train the generator and those that test it."""

import math
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from gme_core.data import Rows, TrainingData
from gme_core.ranker import Ranker, batched_logits
from gme_core.recipe import Recipe

HELD_OUT_SHARE = 0.15
MOST_HELD_OUT = 2000
# With this many ads and clicks under the threshold, the backbone keeps every old ad.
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
        index = chosen[data.tasks.ad].nonzero()[:, 0]
        rows = data.tasks[index[data.tasks.ad[index].argsort(stable=True)]]
        ads, local = rows.ad.unique_consecutive(return_inverse=True)
        return cls(ads, data.ads.attributes[ads], torch.zeros(len(ads), dim), replace(rows, ad=local))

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
        rows = replace(rows, ad=chosen.cumsum(0)[rows.ad] - 1)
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

    def rarer_outcome(self) -> int:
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

    The backbone never sees ads under the threshold, so holding them out costs nothing. Old ads join them when they are
    too few, or when none has come halfway to the threshold. Such ads are the ones that nobody wanted, and they alone
    would underrate the ads to come.
    """
    old = data.ads.slot >= 0
    has_rows = torch.bincount(data.tasks.ad, minlength=len(old)) > 0
    unseen = has_rows & ~old
    new = Tasks.of(data, unseen, dim)
    if not recipe.unseen_ads:
        return Holdout(old[: data.old_ads], Tasks.of(data, old, dim), new)

    enough = len(new) >= ENOUGH_NEW_ADS and new.rarer_outcome() >= ENOUGH_NEW_CLICKS
    if not enough or 2 * data.impressions[unseen].max() < data.impressions[old].min():
        most_held = min(int(HELD_OUT_SHARE * data.old_ads), MOST_HELD_OUT)
        held = (has_rows & old).nonzero()[:, 0][:most_held]
        non_clicks = (data.impressions - data.clicks) * old
        # The backbone must be left with both clicks and non-clicks.
        if all(count[held].sum() < count[old].sum() for count in (data.clicks, non_clicks)):
            unseen[held] = True
    is_test = unseen & (unseen.cumsum(0) % 2 == 0)
    return Holdout(~unseen[: data.old_ads], Tasks.of(data, unseen & ~is_test, dim), Tasks.of(data, is_test, dim))
