"""Training, stage by stage: hold ads out, train the backbone, fit generators, judge the best."""

from collections.abc import Callable, Iterable
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from gme_core.data import TooLittleData, TrainingData
from gme_core.evaluation import Evaluation, can_judge, evaluate
from gme_core.generators import GENERATORS
from gme_core.generators.base import Generator
from gme_core.graph import generate
from gme_core.metrics import row_losses
from gme_core.model import Model, build_generator, pick_device
from gme_core.ranker import Ranker
from gme_core.recipe import Recipe
from gme_core.training.backbone import train_backbone
from gme_core.training.calibration import calibrating_offset, trusted_scale
from gme_core.training.judging import probabilities, warm_scores
from gme_core.training.meta import meta_train
from gme_core.training.popularity import popularity, trend
from gme_core.training.prior import scaled_on_unseen_ads, spread
from gme_core.training.tasks import Tasks, hold_out
from gme_core.warmup.bayesian import bayesian_warm_up

# What "auto" serves when there are too few rows to compare on: the generator that needs the fewest.
SAFEST_GENERATOR = "gme-r"
MOST_JUDGED_ROWS = 200_000
# Training pulls vectors together, so the true ones lie further apart.
WIDENING = 2


def train(
    data: TrainingData,
    recipe: Recipe,
    device: str | None = None,
    progress: Callable[[str], None] | None = None,
    ranker: Ranker | None = None,
) -> Model:
    """Train a backbone, unless a frozen `ranker` is given, and a generator for it. Read `.evaluation`."""
    return Groundwork(data, recipe, device, progress, ranker).model(recipe)


class Groundwork:
    """All of training that comes before the generator, so that several generators can share it."""

    def __init__(
        self,
        data: TrainingData,
        recipe: Recipe,
        device: str | None = None,
        progress: Callable[[str], None] | None = None,
        ranker: Ranker | None = None,
    ) -> None:
        _require_evidence(data)
        self.data, self.progress = data, progress or (lambda _: None)
        self.trains_ranker = ranker is None
        if ranker is not None and len(ranker.ad_vectors) != data.old_ads:
            raise ValueError(f"the ranker has {len(ranker.ad_vectors)} vectors for {data.old_ads} old ads")
        holdout = hold_out(data, recipe, recipe.embedding_dim if ranker is None else ranker.ad_vectors.shape[1])
        if ranker is None:
            ranker = train_backbone(data, recipe, holdout, pick_device(device), self.progress)
        self.ranker = ranker
        self.known = known = holdout.known
        self.codes = data.ads.attributes[: data.old_ads]
        # Held-out ads are no one's trained neighbors until the judging is over.
        self.ads = replace(data.ads, slot=torch.where(known[data.ads.slot], data.ads.slot, -1))

        level, trained = popularity(data, recipe), self.ranker.ad_vectors.detach().cpu()
        slope = trend(trained[known], level[: len(known)][known])
        self.lift = level[: len(known), None] * slope
        self.fit, self.fit_and_judge = (
            replace(tasks, lift=level[tasks.ads, None] * slope) for tasks in (holdout.fit, holdout.fit + holdout.judge)
        )
        self.judge = self._blind(holdout.judge).thinned(MOST_JUDGED_ROWS)
        self.center = self.unlifted()[known].mean(0)
        # Popularity included: nobody knows yet how popular a new ad will be.
        self.covariance = WIDENING * spread(trained[known])
        self.finite = _finite([self.covariance])
        if self.trains_ranker and self.finite:
            self._fit_held_out_vectors()

    def unlifted(self) -> Tensor:
        """The old ads' vectors as they would be had the ads only just crossed the threshold."""
        return self.ranker.ad_vectors.detach().cpu() - self.lift

    def model(self, recipe: Recipe) -> Model:
        """`recipe` may differ from the groundwork's in the settings of the generator and the warm-up."""
        names = list(GENERATORS) if recipe.generator == "auto" else [recipe.generator]
        generators = {name: self._fit_generator(name, recipe) for name in names}
        judge, label = self.judge, self.judge.rows.label.numpy()
        vectors = {name: self._generate(generator, judge) for name, generator in generators.items()}
        predictions = {name: probabilities(self.ranker, vectors[name], judge) for name in names}
        served = SAFEST_GENERATOR if SAFEST_GENERATOR in names else names[0]
        if can_judge(label, judge.rows.ad.numpy()):
            # A random vector is not calibrated, so it could win only by the luck of the judges' click rate.
            fitted = [name for name in names if list(generators[name].parameters())] or names
            losses = {name: np.nan_to_num(row_losses(label, predictions[name]).mean(), nan=np.inf) for name in fitted}
            served = min(losses, key=losses.__getitem__)
        evaluation = evaluate(label, judge.rows.ad.numpy(), predictions | self._baselines(), served)

        generator, covariance = generators[served], self.covariance
        if recipe.warm_up == "bayesian" and self.finite:
            prior = self._generate(generator, self.fit)
            # Old ads are the survivors, more alike than new ones, so their word cannot narrow the prior.
            may_narrow = bool((self.fit.ads >= len(self.known)).all())
            covariance = scaled_on_unseen_ads(covariance, self.ranker, prior, self._blind(self.fit), may_narrow)
        model = Model(
            self.data.layout, recipe, self.ranker, served, generator, covariance, evaluation, self.trains_ranker
        )
        if not _finite([*model.weights().values(), self._generate(generator, self.fit)]):
            broken = Evaluation(
                "rejected", "The model has weights that are not finite.", evaluation.ads, evaluation.rows
            )
            return replace(model, evaluation=broken)
        evaluation = replace(evaluation, warm=warm_scores(model, vectors[served], judge))
        self.progress(evaluation.reason)
        # With the verdict in, the judges may teach as well.
        if recipe.unseen_ads and list(generator.parameters()):
            self._calibrate(generator, self.fit_and_judge)
        if not self.known.all():
            generator.study(self.codes, self.unlifted(), torch.ones_like(self.known))
        return replace(model, evaluation=evaluation)

    def _blind(self, tasks: Tasks) -> Tasks:
        """An old ad's own popularity would give its clicks away, so it gets the average over their rows."""
        is_old = tasks.ads < len(self.known)
        rows = tasks.rows.ad.bincount(minlength=len(tasks))[is_old]
        return replace(tasks, lift=is_old[:, None] * (rows / rows.sum() @ self.lift[tasks.ads[is_old]]))

    def _fit_held_out_vectors(self) -> None:
        held = Tasks.of(self.data, (self.data.ads.slot >= 0) & (self.ads.slot < 0), len(self.center))
        prior = self.center + self.lift[held.ads]
        vectors = bayesian_warm_up(self.ranker, prior, held.attributes, held.rows, self.covariance)
        self.ranker.ad_vectors[held.ads] = vectors.to(self.ranker.ad_vectors)

    def _fit_generator(self, name: str, recipe: Recipe) -> Generator:
        self.progress(f"generator {name}: fitting on {len(self.fit):,} ads")
        generator = build_generator(name, self.ranker, self.data.layout, recipe)
        if not list(generator.parameters()):
            return generator
        generator.study(self.codes, self.unlifted(), self.known)
        if recipe.unseen_ads:
            start = generate(generator, self.ranker, self.ads, self.known.nonzero()[:1000, 0]).mean(0)
            generator.offset += (self.center - start).to(generator.offset)
            self._calibrate(generator, self.fit)
        meta_train(generator, self.ranker, self.ads, self.fit, recipe)
        if recipe.unseen_ads:
            self._calibrate(generator, self.fit)
            self._shrink_if_noisy(generator)
        return generator.requires_grad_(False)

    def _shrink_if_noisy(self, generator: Generator) -> None:
        plain = self.center + self._offset(self.center.expand(len(self.fit), -1), self.fit).cpu()
        if (scale := trusted_scale(self.ranker, self._generate(generator, self.fit), plain, self.fit)) < 1:
            generator.scale.fill_(scale)
            generator.offset.lerp_(plain.to(generator.offset), 1 - scale)
            self._calibrate(generator, self.fit)

    def _calibrate(self, generator: Generator, tasks: Tasks) -> None:
        generator.offset += self._offset(self._generate(generator, tasks), tasks)

    def _offset(self, vectors: Tensor, tasks: Tasks) -> Tensor:
        threshold = max(1, int(self.data.impressions[: self.data.old_ads].min()))
        return calibrating_offset(self.ranker, vectors, tasks, threshold)

    def _generate(self, generator: Generator, tasks: Tasks) -> Tensor:
        return generate(generator, self.ranker, self.ads, tasks.ads)

    def _baselines(self) -> dict[str, np.ndarray]:
        mean = self.ranker.ad_vectors.detach().cpu()[self.known].mean(0)
        is_old, labels = self.judge.ads < len(self.known), self.fit.rows.label
        rate = (float(labels.sum()) + 0.5) / (len(labels) + 1)
        return {
            "constant": np.full(len(self.judge.rows), rate),
            "mean-vector": probabilities(self.ranker, torch.where(is_old[:, None], self.center, mean), self.judge),
        }


def _require_evidence(data: TrainingData) -> None:
    if not data.old_ads:
        raise TooLittleData("no ad has more impressions than the threshold, so there is no old ad to learn from")
    impressions, clicks = (int(counts[: data.old_ads].sum()) for counts in (data.impressions, data.clicks))
    if not 0 < clicks < impressions:
        outcome = "non-clicks" if clicks else "clicks"
        raise TooLittleData(f"the old ads' {impressions:,} impressions hold no {outcome} to learn from")


def _finite(tensors: Iterable[Tensor]) -> bool:
    return all(bool(tensor.isfinite().all()) for tensor in tensors)
