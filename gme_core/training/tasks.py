"""Ads with their rows, and the choice of which ads teach the generator and which judge it."""

from dataclasses import dataclass, replace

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
    """T ads: `ads` [T] their rows in `Ads`, `attributes` [T, W], and `rows`, grouped, whose `ad` indexes T.

    `lift` [T, k] is added to whatever vector is tried for an ad: what an old ad owes to its popularity.
    """

    ads: Tensor
    attributes: Tensor
    lift: Tensor
    rows: Rows

    @classmethod
    def of(cls, data: TrainingData, chosen: Tensor, dim: int) -> "Tasks":
        """The tasks of the ads marked in `chosen` [A]."""
        index = chosen[data.tasks.ad].nonzero()[:, 0]
        rows = data.tasks[index[data.tasks.ad[index].argsort(stable=True)]]
        ads, local = rows.ad.unique_consecutive(return_inverse=True)
        return cls(ads, data.ads.attributes[ads], torch.zeros(len(ads), dim), replace(rows, ad=local))

    def __len__(self) -> int:
        return len(self.ads)

    def __add__(self, other: "Tasks") -> "Tasks":
        own, more = (
            (tasks.ads, tasks.attributes, tasks.lift, tasks.rows.ad + start, tasks.rows.context, tasks.rows.label)
            for tasks, start in ((self, 0), (other, len(self)))
        )
        ads, attributes, lift, *rows = map(torch.cat, zip(own, more, strict=True))
        return Tasks(ads, attributes, lift, Rows(*rows))

    def only(self, chosen: Tensor) -> "Tasks":
        """The ads marked in `chosen` [T]."""
        rows = self.rows[chosen[self.rows.ad]]
        rows = replace(rows, ad=chosen.cumsum(0)[rows.ad] - 1)
        return Tasks(self.ads[chosen], self.attributes[chosen], self.lift[chosen], rows)

    def thinned(self, most_rows: int) -> "Tasks":
        """At most `most_rows` rows, evenly spaced, so that each ad keeps its share of them."""
        return replace(self, rows=self.rows[:: max(1, -(-len(self.rows) // most_rows))])

    def logits(self, ranker: Ranker, vectors: Tensor) -> Tensor:
        return batched_logits(ranker, vectors + self.lift, self.attributes, self.rows.ad, self.rows.context)

    def rarer_outcome(self) -> int:
        """The number of clicks or of non-clicks, whichever is less: the measure of the evidence."""
        clicks = int(self.rows.label.sum())
        return min(clicks, len(self.rows) - clicks)


@dataclass(frozen=True)
class Holdout:
    """`known` [old ads] marks those that the backbone may learn from. `fit` and `judge` share no ad."""

    known: Tensor
    fit: Tasks
    judge: Tasks


def hold_out(data: TrainingData, recipe: Recipe, dim: int) -> Holdout:
    """Ads under the threshold are unseen by the backbone for free.

    Old ads join them when they are too few, or when none has come halfway to the threshold: those are the
    ads that nobody wanted, and they alone would underrate the ones to come.
    """
    old = data.ads.slot >= 0
    has_rows = torch.bincount(data.tasks.ad, minlength=len(old)) > 0
    unseen = has_rows & ~old
    new = Tasks.of(data, unseen, dim)
    if not recipe.unseen_ads:
        return Holdout(old[: data.old_ads], Tasks.of(data, old, dim), new)

    enough = len(new) >= ENOUGH_NEW_ADS and new.rarer_outcome() >= ENOUGH_NEW_CLICKS
    if not enough or 2 * data.impressions[unseen].max() < data.impressions[old].min():
        held = (has_rows & old).nonzero()[:, 0][: min(int(HELD_OUT_SHARE * data.old_ads), MOST_HELD_OUT)]
        others = (data.impressions - data.clicks) * old
        if all(count[held].sum() < count[old].sum() for count in (data.clicks, others)):
            unseen[held] = True
    judge = unseen & (unseen.cumsum(0) % 2 == 0)
    return Holdout(~unseen[: data.old_ads], Tasks.of(data, unseen & ~judge, dim), Tasks.of(data, judge, dim))
