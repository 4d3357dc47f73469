"""All of training that comes before the generator, so that several generators can share it."""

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

WIDENING = 2  # training pulls vectors together, so the true ones lie further apart


@dataclass(frozen=True)
class TrainedBackbone:
    data: TrainingData
    ranker: Ranker
    trains_ranker: bool
    known: Tensor  # [old ads]: those that the ranker learned from
    ads: Ads  # in which held-out ads are no one's trained neighbors
    lift: Tensor  # [old ads, k]: what their vectors owe to their popularity
    center: Tensor  # the known ads' mean vector, without it
    covariance: Tensor
    fit: Tasks
    judge: Tasks
    content: tuple[Tensor, Tensor]  # its center and its effect, for every generator

    def generate(self, generator: Generator, tasks: Tasks) -> Tensor:
        return generate(generator, self.ranker, self.ads, tasks.ads)

    def blind(self, tasks: Tasks) -> Tasks:
        """An old ad's own popularity would give its clicks away, so it gets the average over their rows."""
        is_old = tasks.ads < len(self.known)
        rows = tasks.rows.ad.bincount(minlength=len(tasks))[is_old]
        return replace(tasks, lift=is_old[:, None] * (rows / rows.sum() @ self.lift[tasks.ads[is_old]]))


def prepare_backbone(
    data: TrainingData, recipe: Recipe, device: str | None, progress: Callable[[str], None], own: Ranker | None
) -> TrainedBackbone:
    _require_evidence(data)
    if own is not None and len(own.ad_vectors) != data.old_ads:
        raise ValueError(f"the ranker has {len(own.ad_vectors)} vectors for {data.old_ads} old ads")
    holdout = hold_out(data, recipe, recipe.embedding_dim if own is None else own.ad_vectors.shape[1])
    if (ranker := own) is None:
        ranker = train_backbone(data, recipe, holdout, pick_device(device), progress)
    known, level, trained = holdout.known, popularity(data, recipe), ranker.ad_vectors.detach().cpu()
    ads = replace(data.ads, slot=torch.where(known[data.ads.slot], data.ads.slot, -1))
    lifts = level[:, None] * trend(trained[known], level[: len(known)][known])
    fit, judge = (replace(tasks, lift=lifts[tasks.ads]) for tasks in (holdout.fit, holdout.judge))
    lift = lifts[: len(known)]
    # The spread includes popularity: nobody knows yet how popular a new ad will be.
    center, covariance = (trained - lift)[known].mean(0), WIDENING * vector_covariance(trained[known])
    if own is None and covariance.isfinite().all():
        held = Tasks.of(data, (data.ads.slot >= 0) & (ads.slot < 0), len(center))
        vectors = bayesian_warm_up(ranker, center + lift[held.ads], held.attributes, held.rows, covariance)
        ranker.ad_vectors[held.ads] = vectors.to(ranker.ad_vectors)
    content = content_effect(data.ads, data.layout, trained - lift, known)
    return TrainedBackbone(data, ranker, own is None, known, ads, lift, center, covariance, fit, judge, content)


def _require_evidence(data: TrainingData) -> None:
    if not data.old_ads:
        raise TooLittleData("no ad has more impressions than the threshold, so there is no old ad to learn from")
    impressions, clicks = (int(counts[: data.old_ads].sum()) for counts in (data.impressions, data.clicks))
    if not 0 < clicks < impressions:
        outcome = "non-clicks" if clicks else "clicks"
        raise TooLittleData(f"the old ads' {impressions:,} impressions hold no {outcome} to learn from")
