"""Running trials: train each backbone once per seed, then every generator on it, and score the new movies."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import cache
from typing import Any

import numpy as np
import pyarrow as pa

from gme_core import RECIPES, Model, Recipe, TooLittleData, scores, train
from gme_pipeline.jobs.backtest.movielens.baseline import logistic_regression
from gme_pipeline.jobs.backtest.movielens.fold import Fold, fold_of
from gme_pipeline.jobs.backtest.movielens.online import OnlineTrial, tune
from gme_pipeline.jobs.backtest.movielens.source import WARM_ROWS
from gme_pipeline.jobs.backtest.movielens.tables import Tables
from gme_pipeline.jobs.console import say
from gme_pipeline.jobs.errors import PipelineError
from gme_pipeline.jobs.state.families import Family
from gme_pipeline.schemas.sections import Graph

NEIGHBORS = Graph().neighbors


@dataclass(frozen=True)
class Trial:
    """One configuration to measure. `base` trains the backbone, and `recipe` the generator and the warm-up on it.

    `name` is the `recipe` column of the results, and `columns` are a study's further columns.
    """

    name: str
    base: Recipe
    recipe: Recipe
    neighbors: int = NEIGHBORS
    extra_data: bool = False  # also learn from the movies that the protocol leaves out
    warm: bool = True  # also score after each round of warm-up, and not only before the first
    columns: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class TrialResult:
    """The test rows' probabilities after some number of warm-up rows. `key` holds the columns that identify it."""

    key: dict[str, Any]
    fold: Fold
    probability: np.ndarray

    def result(self) -> dict[str, Any]:
        return self.key | asdict(scores(self.fold.test.label.numpy(), self.probability))

    def predictions(self) -> pa.Table:
        ids = self.fold.test_ids
        label = self.fold.test.label.numpy().astype(np.int32)
        columns = {name: pa.repeat(value, len(ids)) for name, value in self.key.items()}
        columns |= {name: ids[name] for name in ids.column_names}
        return pa.table(columns | {"label": label, "probability": self.probability.astype(np.float64)})


@dataclass(frozen=True)
class Experiment:
    """A protocol's data, and how many `seeds` to run. `validate` scores the last warm-up round, not the test rows."""

    tables: Tables
    seeds: int
    validate: bool = False

    def outcomes(self, trials: Sequence[Trial], seeds: Sequence[int] = ()) -> Iterator[TrialResult]:
        """Yield the result of each seed, trial and round of warm-up."""
        for seed in seeds or range(self.seeds):
            for trial, fold, model, online in self._models(trials, seed):
                rows = fold.test
                attributes = fold.data.ads.attributes[fold.new]
                generated = model.generate(fold.data.ads, fold.new)
                position = fold.warm_up.positions()  # of each row among its movie's rows
                for warm_rows in self._warm_up_sizes(trial):
                    is_warm = position < warm_rows
                    vectors = model.warm_up(generated, attributes, fold.warm_up[is_warm])
                    logits = model.logits(vectors[rows.ad], attributes[rows.ad], rows.context)
                    if online:
                        logits += online.added_logits(vectors, is_warm)
                    probability = logits.sigmoid().numpy()
                    key = self._key(trial.name, trial.base.backbone, model.generator_name, seed, warm_rows)
                    yield TrialResult(key | trial.columns, fold, probability)

    def logistic_regression(self) -> TrialResult:
        """Return the result of logistic regression. It draws nothing at random, so one seed stands for all."""
        say("Logistic regression")
        fold = fold_of(self.tables, RECIPES["paper"], NEIGHBORS, extra_data=False, validate=self.validate)
        key = self._key("logistic-regression", backbone="none", generator="none", seed=0, warm_rows=0)
        return TrialResult(key, fold, logistic_regression(fold))

    def _warm_up_sizes(self, trial: Trial) -> Sequence[int]:
        """Return the numbers of warm-up rows to score after. Validation uses the last round as its test rows."""
        if not trial.warm:
            return WARM_ROWS[:1]
        return WARM_ROWS[:-1] if self.validate else WARM_ROWS

    def _models(self, trials: Sequence[Trial], seed: int) -> Iterator[tuple[Trial, Fold, Model, OnlineTrial | None]]:
        """Yield each trial with its fold and its trained models. Trials share whatever they have in common."""

        @cache
        def fold(base: Recipe, neighbors: int, extra_data: bool) -> Fold:
            return fold_of(self.tables, replace(base, seed=seed), neighbors, extra_data, self.validate)

        @cache
        def backbone(base: Recipe, extra_data: bool) -> Model:
            # Only its ranker is used, so it gets a generator and a warm-up that need no fitting.
            backbone_only = replace(base, seed=seed, generator="rnd-emb", warm_up="gradient")
            try:
                return train(fold(base, NEIGHBORS, extra_data).data, backbone_only)
            except TooLittleData as error:
                raise PipelineError(f"Too little data in {self.tables.data}: {error}.") from None

        @cache
        def priors(base: Recipe, extra_data: bool, has_context: bool) -> tuple[list[Family], np.ndarray]:
            return tune(fold(base, NEIGHBORS, extra_data), has_context)

        for number, trial in enumerate(trials, 1):
            about = [trial.name, trial.base.backbone, trial.recipe.generator, *trial.columns.items()]
            say(f"Seed {seed}, trial {number} of {len(trials)}: {', '.join(map(str, about))}")
            trial_fold = fold(trial.base, trial.neighbors, trial.extra_data)
            ranker = backbone(trial.base, trial.extra_data).ranker
            model = train(trial_fold.data, replace(trial.recipe, seed=seed), ranker=ranker)
            online = None
            # `levels` applies the online model's weights of the ad, and `all_rows` those of the context.
            if trial.recipe.levels or trial.recipe.all_rows:
                families, tuned_priors = priors(trial.base, trial.extra_data, trial.recipe.all_rows)
                online = OnlineTrial(trial_fold, model, families, tuned_priors)
            yield trial, trial_fold, model, online

    def _key(self, recipe: str, backbone: str, generator: str, seed: int, warm_rows: int) -> dict[str, Any]:
        protocol = self.tables.protocol.name
        if self.validate:
            protocol += "-validation"
        names = ("protocol", "recipe", "backbone", "generator", "seed", "warm_rows")
        return dict(zip(names, (protocol, recipe, backbone, generator, seed, warm_rows), strict=True))
