"""Training, stage by stage: train the backbone, fit the generators, select one, and evaluate it.

The known ads are the old ads that the backbone learned from. The unseen ads are the rest: new ads, and any old ones
that were held out. Each ad with its rows is one meta-learning task, so `Tasks` is a set of ads with their rows.
Old ads come first in the table of ads, so an ad is old if its row is below `len(trained.known)`.

The popularity effect is the part of an old ad's vector that goes with its number of impressions: see `popularity.py`.
Content is an ad's dense input, such as the embedding of its image or headline.
"""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from gme_core.content import click_effect
from gme_core.data import TrainingData
from gme_core.evaluation import Evaluation, evaluate, has_enough_evidence
from gme_core.generators import GENERATORS
from gme_core.generators.base import Generator
from gme_core.graph import generate
from gme_core.metrics import row_losses, smoothed_rate
from gme_core.model import Model, build_generator
from gme_core.ranker import Ranker, logits_and_slopes
from gme_core.recipe import Recipe
from gme_core.training.calibration import calibrating_offset, trusted_scale
from gme_core.training.held_out import warm_scores
from gme_core.training.meta import meta_train
from gme_core.training.prior import scale_covariance
from gme_core.training.tasks import Tasks
from gme_core.training.trained_backbone import TrainedBackbone, prepare_backbone

# What "auto" serves when there are too few rows to compare on: the generator that needs the fewest.
SAFEST_GENERATOR = "gme-r"
MOST_EVALUATED_ROWS = 200_000
SLOPE_ROWS = 4096  # the rows on which the logit's gradient with respect to the vector is measured
CENTERING_ADS = 1000  # the known ads on which an untrained generator's mean vector is measured


def train(
    data: TrainingData,
    recipe: Recipe,
    device: str | None = None,
    progress: Callable[[str], None] | None = None,
    ranker: Ranker | None = None,
) -> Model:
    """Train a backbone, unless a frozen `ranker` is given, and a generator for it.

    A bad model raises no error, so check the result's `evaluation`.
    """
    progress = progress or (lambda _: None)
    trained = prepare_backbone(data, recipe, device, progress, ranker)
    return fit_generator_model(trained, recipe, progress)


def fit_generator_model(trained: TrainedBackbone, recipe: Recipe, progress: Callable[[str], None]) -> Model:
    """Fit, select and evaluate a generator for a trained backbone, and return the whole model.

    `recipe` may differ from the backbone's in the settings of the generator and the warm-up.
    """
    generators = {}
    ranker = trained.ranker
    training = trained.training
    generator_names = list(GENERATORS) if recipe.generator == "auto" else [recipe.generator]
    for name in generator_names:
        progress(f"generator {name}: fitting on {len(training):,} ads")
        generators[name] = _fit_generator(trained, name, recipe)
    served, seen_tasks, test_tasks = _select_generator(trained, generators)
    generator = generators[served]
    covariance = trained.covariance
    generated_vectors = trained.generate(generator, training)
    if recipe.warm_up == "bayesian" and covariance.isfinite().all():
        # Old ads are those that did well, so they are more alike than new ones. The warm-up's prior may therefore be
        # narrowed only if all the training ads are new.
        may_narrow = bool((training.ads >= len(trained.known)).all())
        covariance = scale_covariance(
            covariance, ranker, generated_vectors, trained.with_mean_popularity(training), may_narrow
        )

    # Now that the generator is chosen, it may learn from all ads but the test ads.
    is_trainable = bool(list(generator.parameters()))
    if recipe.unseen_ads and is_trainable and len(seen_tasks) > len(training):
        _calibrate(trained, generator, seen_tasks)
    if not trained.known.all():
        is_old_test_ad = torch.isin(torch.arange(len(trained.known)), test_tasks.ads)
        _fit_closed_form(trained, generator, ~is_old_test_ad)
    is_test_ad = torch.isin(torch.arange(len(trained.data.ads)), test_tasks.ads)
    learns_content = bool(trained.data.layout.content and recipe.unseen_ads and is_trainable and len(training))
    if learns_content:
        _learn_content(trained, generator, ~is_test_ad)

    test_sample = trained.with_mean_popularity(test_tasks).subsample(MOST_EVALUATED_ROWS)
    evaluation = _evaluate_generators(trained, generators, served, test_sample)
    layout = trained.data.layout
    model = Model(
        layout, recipe, ranker, served, generator, covariance, evaluation, trained.stores_ranker, judges=test_sample.ads
    )
    if not all(tensor.isfinite().all() for tensor in (*model.weights().values(), generated_vectors)):
        rejection = Evaluation(
            "rejected", "The model has weights that are not finite.", evaluation.ads, evaluation.rows
        )
        return replace(model, evaluation=rejection)
    progress(evaluation.reason)
    scores_after_warm_up = warm_scores(model, trained.generate(generator, test_sample), test_sample)
    if learns_content:
        # The test ads hold up to half of the evidence, so after the verdict this one regression is redone with them.
        _learn_content(trained, generator, torch.ones_like(is_test_ad))
    return replace(model, evaluation=replace(evaluation, warm=scores_after_warm_up))


def _fit_generator(trained: TrainedBackbone, name: str, recipe: Recipe) -> Generator:
    """Build the named generator, meta-train it, and calibrate it on unseen ads if the recipe says so."""
    ranker = trained.ranker
    training = trained.training
    center = trained.center
    generator = build_generator(name, ranker, trained.data.layout, recipe)
    if not list(generator.parameters()):
        return generator
    generator.content_center[:], generator.content_effect[:] = trained.content
    _fit_closed_form(trained, generator, trained.known)
    if recipe.unseen_ads:
        # Meta-learning starts from vectors that are centered on the old ads' mean, and calibrated.
        some_known_ads = trained.known.nonzero()[:CENTERING_ADS, 0]
        generated_mean = generate(generator, ranker, trained.ads, some_known_ads).mean(0)
        generator.offset += (center - generated_mean).to(generator.offset)
        _calibrate(trained, generator, training)
    meta_train(generator, ranker, trained.ads, training, recipe)
    if recipe.unseen_ads:
        _calibrate(trained, generator, training)
        # On a sparse log a generator can be mostly noise. If one calibrated vector for all ads predicts better, the
        # generator's vectors are shrunk toward that one.
        common_vector = center + _calibration_offset(trained, center.expand(len(training), -1), training).cpu()
        scale = trusted_scale(ranker, trained.generate(generator, training), common_vector, training)
        if scale < 1:
            generator.scale.fill_(scale)
            generator.offset.lerp_(common_vector.to(generator.offset), 1 - scale)
            _calibrate(trained, generator, training)
    return generator.requires_grad_(False)


def _learn_content(trained: TrainedBackbone, generator: Generator, is_training: Tensor) -> None:
    """Fit the content's effect on the logit to the clicks of the ads marked in `is_training`.

    The rest of its effect, which says whom the content appeals to, still comes from the old ads' vectors.
    """
    rows = trained.training.subsample(SLOPE_ROWS).rows
    vectors = trained.generate(generator, trained.training)
    inputs = vectors[rows.ad], trained.training.attributes[rows.ad], rows.context
    # A slope is the gradient of a row's logit with respect to its ad's vector.
    _, slopes = logits_and_slopes(trained.ranker, *(tensor.to(generator.offset.device) for tensor in inputs))
    mean_slope = slopes.mean(0)
    # Of the moves of a vector that raise the mean logit by 1, find the one whose effect varies least between rows.
    second_moment = slopes.T @ slopes / len(slopes)
    direction = torch.linalg.solve(second_moment + 1e-4 * torch.eye(len(mean_slope)).to(mean_slope), mean_slope)
    direction /= (direction @ mean_slope).clamp(min=1e-4)
    wanted_logit_effect = click_effect(trained.data, is_training).to(mean_slope) / generator.scale
    current_logit_effect = generator.content_effect @ mean_slope
    generator.content_effect += torch.outer(wanted_logit_effect - current_logit_effect, direction)
    _calibrate(trained, generator, trained.training)


def _select_generator(trained: TrainedBackbone, generators: dict[str, Generator]) -> tuple[str, Tasks, Tasks]:
    """Return the name of the generator to serve, the ads that trained or selected it, and the test ads."""
    # This leaves out `rnd-emb`. It is not calibrated, so it could win only by a lucky validation click rate.
    candidates = [name for name, generator in generators.items() if list(generator.parameters())]
    is_validation = torch.arange(len(trained.test)) % 2 == 0
    validation = trained.test.only(is_validation)
    test = trained.test.only(~is_validation)
    can_compare = len(candidates) >= 2 and all(
        has_enough_evidence(tasks.rows.label.numpy(), tasks.rows.ad.numpy()) for tasks in (validation, test)
    )
    if not can_compare:
        served = SAFEST_GENERATOR if SAFEST_GENERATOR in generators else next(iter(generators))
        return served, trained.training, trained.test
    sample = trained.with_mean_popularity(validation).subsample(MOST_EVALUATED_ROWS)

    def loss(name: str) -> float:
        predicted = sample.probabilities(trained.ranker, trained.generate(generators[name], sample))
        return np.nan_to_num(row_losses(sample.rows.label.numpy(), predicted).mean(), nan=np.inf)

    return min(candidates, key=loss), trained.training + validation, test


def _evaluate_generators(
    trained: TrainedBackbone, generators: dict[str, Generator], served: str, test: Tasks
) -> Evaluation:
    """Score every generator and the two baselines on the test ads, and give a verdict on the `served` one."""
    ranker = trained.ranker
    label = test.rows.label.numpy()
    ad = test.rows.ad.numpy()
    predictions = {
        name: test.probabilities(ranker, trained.generate(generator, test)) for name, generator in generators.items()
    }
    mean_vector = ranker.ad_vectors.detach().cpu()[trained.known].mean(0)
    training_labels = trained.training.rows.label
    # `probabilities` adds a popularity effect for old ads, so theirs is the mean vector without that effect.
    is_old = test.ads < len(trained.known)
    baseline_vectors = torch.where(is_old[:, None], trained.center, mean_vector)
    smoothed_click_rate = smoothed_rate(float(training_labels.sum()), len(training_labels))
    predictions["constant"] = np.full(len(label), smoothed_click_rate)
    predictions["mean-vector"] = test.probabilities(ranker, baseline_vectors)
    return evaluate(label, ad, predictions, served)


def _fit_closed_form(trained: TrainedBackbone, generator: Generator, known: Tensor) -> None:
    """Fit the generator's closed-form part on the `known` old ads' vectors, with the popularity effect removed.

    The closed-form part is what a generator solves for directly, such as a ridge regression. The content's effect is
    removed from the vectors too, since the generator adds it separately.
    """
    vectors = trained.ranker.ad_vectors.detach().cpu() - trained.popularity_effect
    vectors = vectors - generator.content_term(trained.data.ads.content[: len(known)]).cpu()
    generator.study(trained.data.ads.attributes[: len(known)], vectors, known)


def _calibrate(trained: TrainedBackbone, generator: Generator, tasks: Tasks) -> None:
    """Shift all the generator's vectors alike, toward where the tasks' mean prediction equals their click rate."""
    generator.offset += _calibration_offset(trained, trained.generate(generator, tasks), tasks)


def _calibration_offset(trained: TrainedBackbone, vectors: Tensor, tasks: Tasks) -> Tensor:
    # The library is not told `split.threshold`, so the impressions of the least shown old ad stand in for it.
    threshold = max(1, int(trained.data.impressions[: len(trained.known)].min()))
    return calibrating_offset(trained.ranker, vectors, tasks, threshold)
