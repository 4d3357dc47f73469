"""Training, stage by stage: lay the groundwork, fit generators, pick one, judge it."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from gme_core.content import click_effect
from gme_core.data import TrainingData
from gme_core.evaluation import Evaluation, can_judge, evaluate
from gme_core.generators import GENERATORS
from gme_core.generators.base import Generator
from gme_core.graph import generate
from gme_core.metrics import row_losses
from gme_core.model import Model, build_generator
from gme_core.ranker import Ranker, logits_and_slopes
from gme_core.recipe import Recipe
from gme_core.training.calibration import calibrating_offset, trusted_scale
from gme_core.training.held_out import probabilities, warm_scores
from gme_core.training.meta import meta_train
from gme_core.training.prior import scale_covariance
from gme_core.training.tasks import Tasks
from gme_core.training.trained_backbone import TrainedBackbone, prepare_backbone

# What "auto" serves when there are too few rows to compare on: the generator that needs the fewest.
SAFEST_GENERATOR = "gme-r"
MOST_JUDGED_ROWS = 200_000
SLOPE_ROWS = 4096


def train(
    data: TrainingData,
    recipe: Recipe,
    device: str | None = None,
    progress: Callable[[str], None] | None = None,
    ranker: Ranker | None = None,
) -> Model:
    """Train a backbone, unless a frozen `ranker` is given, and a generator for it. Read `.evaluation`."""
    progress = progress or (lambda _: None)
    return fit_generator_model(prepare_backbone(data, recipe, device, progress, ranker), recipe, progress)


def fit_generator_model(ground: TrainedBackbone, recipe: Recipe, progress: Callable[[str], None]) -> Model:
    """`recipe` may differ from the groundwork's in the settings of the generator and the warm-up."""
    generators, ranker, fit = {}, ground.ranker, ground.fit
    for name in GENERATORS if recipe.generator == "auto" else [recipe.generator]:
        progress(f"generator {name}: fitting on {len(fit):,} ads")
        generators[name] = _fitted(ground, name, recipe)
    served, taught, judges = _picked(ground, generators)
    generator, covariance = generators[served], ground.covariance
    prior = ground.generate(generator, fit)
    if recipe.warm_up == "bayesian" and covariance.isfinite().all():
        # Old ads are the survivors, more alike than new ones, so their word cannot narrow the prior.
        may_narrow = bool((fit.ads >= len(ground.known)).all())
        covariance = scale_covariance(covariance, ranker, prior, ground.blind(fit), may_narrow)
    # All but the judges may teach.
    if recipe.unseen_ads and list(generator.parameters()) and len(taught) > len(fit):
        _calibrate(ground, generator, taught)
    if not ground.known.all():
        _study(ground, generator, ~torch.isin(torch.arange(len(ground.known)), judges.ads))
    is_judge = torch.isin(torch.arange(len(ground.data.ads)), judges.ads)
    learns_content = bool(ground.data.layout.content and recipe.unseen_ads and list(generator.parameters()) and fit)
    if learns_content:
        _learn_content(ground, generator, ~is_judge)
    judge = ground.blind(judges).thinned(MOST_JUDGED_ROWS)
    evaluation = _evaluated(ground, generators, served, judge)
    layout = ground.data.layout
    model = Model(layout, recipe, ranker, served, generator, covariance, evaluation, ground.trains_ranker, judge.ads)
    if not all(tensor.isfinite().all() for tensor in (*model.weights().values(), prior)):
        broken = Evaluation("rejected", "The model has weights that are not finite.", evaluation.ads, evaluation.rows)
        return replace(model, evaluation=broken)
    progress(evaluation.reason)
    warm = warm_scores(model, ground.generate(generator, judge), judge)
    if learns_content:  # the judges hold up to half of the evidence, so this one regression is redone with them
        _learn_content(ground, generator, torch.ones_like(is_judge))
    return replace(model, evaluation=replace(evaluation, warm=warm))


def _fitted(ground: TrainedBackbone, name: str, recipe: Recipe) -> Generator:
    ranker, fit, center = ground.ranker, ground.fit, ground.center
    generator = build_generator(name, ranker, ground.data.layout, recipe)
    if not list(generator.parameters()):
        return generator
    generator.content_center[:], generator.content_effect[:] = ground.content
    _study(ground, generator, ground.known)
    if recipe.unseen_ads:
        start = generate(generator, ranker, ground.ads, ground.known.nonzero()[:1000, 0]).mean(0)
        generator.offset += (center - start).to(generator.offset)
        _calibrate(ground, generator, fit)
    meta_train(generator, ranker, ground.ads, fit, recipe)
    if recipe.unseen_ads:
        _calibrate(ground, generator, fit)
        plain = center + _offset(ground, center.expand(len(fit), -1), fit).cpu()
        if (scale := trusted_scale(ranker, ground.generate(generator, fit), plain, fit)) < 1:
            generator.scale.fill_(scale)
            generator.offset.lerp_(plain.to(generator.offset), 1 - scale)
            _calibrate(ground, generator, fit)
    return generator.requires_grad_(False)


def _learn_content(ground: TrainedBackbone, generator: Generator, teaches: Tensor) -> None:
    """Take the content's effect on the logit from all ads' clicks. The old ads' vectors still say who likes it."""
    rows = ground.fit.thinned(SLOPE_ROWS).rows
    inputs = ground.generate(generator, ground.fit)[rows.ad], ground.fit.attributes[rows.ad], rows.context
    _, slopes = logits_and_slopes(ground.ranker, *(part.to(generator.offset.device) for part in inputs))
    slope = slopes.mean(0)
    # This direction raises the logit, and by the most alike amounts in all rows.
    direction = torch.linalg.solve(slopes.T @ slopes / len(slopes) + 1e-4 * torch.eye(len(slope)).to(slope), slope)
    direction /= (direction @ slope).clamp(min=1e-4)
    wanted = click_effect(ground.data, teaches).to(slope) / generator.scale
    generator.content_effect += torch.outer(wanted - generator.content_effect @ slope, direction)
    _calibrate(ground, generator, ground.fit)


def _picked(ground: TrainedBackbone, generators: dict[str, Generator]) -> tuple[str, Tasks, Tasks]:
    """The generator to serve, the ads that fitted or picked it, and the others, which judge it."""
    # A random vector is not calibrated, so it could win only by the luck of the pickers' click rate.
    fitted = [name for name, each in generators.items() if list(each.parameters())]
    is_picker = torch.arange(len(ground.judge)) % 2 == 0
    pickers, judges = ground.judge.only(is_picker), ground.judge.only(~is_picker)
    if len(fitted) < 2 or not all(can_judge(x.rows.label.numpy(), x.rows.ad.numpy()) for x in (pickers, judges)):
        return SAFEST_GENERATOR if SAFEST_GENERATOR in generators else next(iter(generators)), ground.fit, ground.judge
    tried = ground.blind(pickers).thinned(MOST_JUDGED_ROWS)

    def loss(name: str) -> float:
        predicted = probabilities(ground.ranker, ground.generate(generators[name], tried), tried)
        return np.nan_to_num(row_losses(tried.rows.label.numpy(), predicted).mean(), nan=np.inf)

    return min(fitted, key=loss), ground.fit + pickers, judges


def _evaluated(ground: TrainedBackbone, generators: dict[str, Generator], served: str, judge: Tasks) -> Evaluation:
    ranker, label, ad = ground.ranker, judge.rows.label.numpy(), judge.rows.ad.numpy()
    predictions = {name: probabilities(ranker, ground.generate(g, judge), judge) for name, g in generators.items()}
    mean, taught = ranker.ad_vectors.detach().cpu()[ground.known].mean(0), ground.fit.rows.label
    vectors = torch.where((judge.ads < len(ground.known))[:, None], ground.center, mean)
    predictions["constant"] = np.full(len(label), (float(taught.sum()) + 0.5) / (len(taught) + 1))
    predictions["mean-vector"] = probabilities(ranker, vectors, judge)
    return evaluate(label, ad, predictions, served)


def _study(ground: TrainedBackbone, generator: Generator, known: Tensor) -> None:
    """Of the old ads' vectors as they would be had the ads only just crossed the threshold."""
    vectors = ground.ranker.ad_vectors.detach().cpu() - ground.lift
    vectors = vectors - generator.of_content(ground.data.ads.content[: len(known)]).cpu()
    generator.study(ground.data.ads.attributes[: len(known)], vectors, known)


def _calibrate(ground: TrainedBackbone, generator: Generator, tasks: Tasks) -> None:
    generator.offset += _offset(ground, ground.generate(generator, tasks), tasks)


def _offset(ground: TrainedBackbone, vectors: Tensor, tasks: Tasks) -> Tensor:
    threshold = max(1, int(ground.data.impressions[: len(ground.known)].min()))
    return calibrating_offset(ground.ranker, vectors, tasks, threshold)
