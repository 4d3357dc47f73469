"""All of training that comes before the generator, so that several generators can share it.

The known ads are the old ads that the ranker learned from, and the other old ads are held out. The popularity effect is
the part of an old ad's vector that goes with its number of impressions: see `popularity.py`. `Tasks` holds some ads
with their rows, and k is the length of a vector.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from gme_core.content import content_effect
from gme_core.data import Ads, TooLittleData, TrainingData
from gme_core.generators.base import Generator
from gme_core.graph import generate
from gme_core.model import pick_device
from gme_core.ranker import Ranker
from gme_core.recipe import Recipe
from gme_core.training.backbone import train_backbone
from gme_core.training.popularity import popularity, trend
from gme_core.training.prior import vector_covariance
from gme_core.training.tasks import Tasks, hold_out
from gme_core.warmup.bayesian import bayesian_warm_up

# The warm-up's prior is this multiple of the trained vectors' covariance, since training pulls vectors together.
WIDENING = 2


@dataclass(frozen=True)
class TrainedBackbone:
    """A frozen ranker, with the split of the ads and the statistics that every generator is fitted from."""

    data: TrainingData
    ranker: Ranker
    stores_ranker: bool  # False for a ranker that the user supplied
    known: Tensor  # [old ads]: marks those that the ranker learned from
    ads: Ads  # as `data.ads`, but held-out ads have the slot -1, so that no generator reads their trained vectors
    popularity_effect: Tensor  # [old ads, k]: what each vector owes to its ad's popularity
    center: Tensor  # the known ads' mean vector, without the popularity effect
    covariance: Tensor  # the warm-up's prior, before it is scaled
    training: Tasks  # the generator's training ads
    test: Tasks  # the test ads
    content: tuple[Tensor, Tensor]  # the mean of the ads' content vectors, and their linear effect on an ID vector

    def generate(self, generator: Generator, tasks: Tasks) -> Tensor:
        """Return the generator's vector for each ad of the tasks."""
        return generate(generator, self.ranker, self.ads, tasks.ads)

    def with_mean_popularity(self, tasks: Tasks) -> Tasks:
        """Give each old ad of the tasks the mean popularity effect over all their rows.

        An ad's own popularity would leak its clicks into the evaluation.
        """
        is_old = tasks.ads < len(self.known)
        row_counts = tasks.rows.ad.bincount(minlength=len(tasks))[is_old]
        mean_effect = (row_counts / row_counts.sum()) @ self.popularity_effect[tasks.ads[is_old]]
        return replace(tasks, popularity_effect=is_old[:, None] * mean_effect)


def prepare_backbone(
    data: TrainingData, recipe: Recipe, device: str | None, progress: Callable[[str], None], own: Ranker | None
) -> TrainedBackbone:
    """Split the ads, and train a ranker on the known ones unless the user's `own` ranker is given."""
    _require_evidence(data)
    if own is not None and len(own.ad_vectors) != data.old_ads:
        raise ValueError(f"the ranker has {len(own.ad_vectors)} vectors for {data.old_ads} old ads")
    dim = recipe.embedding_dim if own is None else own.ad_vectors.shape[1]
    holdout = hold_out(data, recipe, dim)
    ranker = own
    if ranker is None:
        ranker = train_backbone(data, recipe, holdout, pick_device(device), progress)
    known = holdout.known
    ad_popularity = popularity(data, recipe)
    trained_vectors = ranker.ad_vectors.detach().cpu()
    # A slot is the row of an ad's trained vector. A new ad's is -1, and stays so in either branch.
    ads = replace(data.ads, slot=torch.where(known[data.ads.slot], data.ads.slot, -1))
    known_popularity = ad_popularity[: len(known)][known]
    popularity_effects = ad_popularity[:, None] * trend(trained_vectors[known], known_popularity)
    training, test = (
        replace(tasks, popularity_effect=popularity_effects[tasks.ads]) for tasks in (holdout.training, holdout.test)
    )
    old_effects = popularity_effects[: len(known)]
    center = (trained_vectors - old_effects)[known].mean(0)
    # The covariance includes the popularity effect, since nobody knows yet how popular a new ad will be.
    covariance = WIDENING * vector_covariance(trained_vectors[known])
    if own is None and covariance.isfinite().all():
        # The backbone never saw the held-out old ads, so they get their vectors by warm-up.
        is_held_out = (data.ads.slot >= 0) & (ads.slot < 0)
        held_out = Tasks.of(data, is_held_out, dim=len(center))
        vectors = bayesian_warm_up(
            ranker, center + old_effects[held_out.ads], held_out.attributes, held_out.rows, covariance
        )
        ranker.ad_vectors[held_out.ads] = vectors.to(ranker.ad_vectors)
    content = content_effect(data.ads, data.layout, trained_vectors - old_effects, known)
    return TrainedBackbone(
        data=data,
        ranker=ranker,
        stores_ranker=own is None,
        known=known,
        ads=ads,
        popularity_effect=old_effects,
        center=center,
        covariance=covariance,
        training=training,
        test=test,
        content=content,
    )


def _require_evidence(data: TrainingData) -> None:
    if not data.old_ads:
        raise TooLittleData("no ad has more impressions than the threshold, so there is no old ad to learn from")
    impressions, clicks = (int(counts[: data.old_ads].sum()) for counts in (data.impressions, data.clicks))
    if not 0 < clicks < impressions:
        outcome = "non-clicks" if clicks else "clicks"
        raise TooLittleData(f"the old ads' {impressions:,} impressions hold no {outcome} to learn from")
