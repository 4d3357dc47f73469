"""Runs trials: trains each backbone once per seed, then every generator on it, and scores the new movies."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import cache
from typing import Any

import numpy as np
import pyarrow as pa

from gme_core import RECIPES, Model, Recipe, TooLittleData, scores, train
from jobs.benchmark.baseline import logistic_regression
from jobs.benchmark.movielens import WARM_ROWS
from jobs.benchmark.split import Split, split_of
from jobs.benchmark.tables import Tables
from jobs.console import say
from jobs.errors import PipelineError
from schemas.settings import Graph

NEIGHBORS = Graph().neighbors


@dataclass(frozen=True)
class Trial:
    """`base` trains the backbone, and `recipe` the generator and the warm-up on it.

    `name` is the `recipe` column of the results, and `columns` are a study's further ones.
    """

    name: str
    base: Recipe
    recipe: Recipe
    neighbors: int = NEIGHBORS
    extra_data: bool = False
    warm: bool = True
    columns: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Outcome:
    """The test rows' probabilities in one phase. `key` holds the columns that tell it from other outcomes."""

    key: dict[str, Any]
    split: Split
    probability: np.ndarray

    def result(self) -> dict[str, Any]:
        return self.key | asdict(scores(self.split.test.label.numpy(), self.probability))

    def predictions(self) -> pa.Table:
        ids, label = self.split.test_ids, self.split.test.label.numpy().astype(np.int32)
        columns = {name: pa.repeat(value, len(ids)) for name, value in self.key.items()}
        columns |= {name: ids[name] for name in ids.column_names}
        return pa.table(columns | {"label": label, "probability": self.probability.astype(np.float64)})


@dataclass(frozen=True)
class Experiment:
    tables: Tables
    seeds: int
    validate: bool = False

    def outcomes(self, trials: Sequence[Trial]) -> Iterator[Outcome]:
        for seed in range(self.seeds):
            for trial, split, model in self._models(trials, seed):
                rows, attributes = split.test, split.data.ads.attributes[split.new]
                prior, position = model.generate(split.data.ads, split.new), split.warm_up.positions()
                for count in WARM_ROWS[: len(WARM_ROWS) - self.validate if trial.warm else 1]:
                    vectors = model.warm_up(prior, attributes, split.warm_up[position < count])
                    probability = model.predict(vectors[rows.ad], attributes[rows.ad], rows.context).numpy()
                    key = self._key(trial.name, trial.base.backbone, model.generator_name, seed, count)
                    yield Outcome(key | trial.columns, split, probability)

    def logistic_regression(self) -> Outcome:
        """It draws nothing at random, so one seed stands for all."""
        say("Logistic regression")
        split = split_of(self.tables, RECIPES["paper"], NEIGHBORS, False, self.validate)
        return Outcome(self._key("logistic-regression", "none", "none", 0, 0), split, logistic_regression(split))

    def _models(self, trials: Sequence[Trial], seed: int) -> Iterator[tuple[Trial, Split, Model]]:
        @cache
        def split(base: Recipe, neighbors: int, extra_data: bool) -> Split:
            return split_of(self.tables, replace(base, seed=seed), neighbors, extra_data, self.validate)

        @cache
        def backbone(base: Recipe, extra_data: bool) -> Model:
            alone = replace(base, seed=seed, generator="rnd-emb", warm_up="gradient")
            try:
                return train(split(base, NEIGHBORS, extra_data).data, alone)
            except TooLittleData as error:
                raise PipelineError(f"Too little data in {self.tables.data}: {error}.") from None

        for number, trial in enumerate(trials, 1):
            about = [trial.name, trial.base.backbone, trial.recipe.generator, *trial.columns.items()]
            say(f"Seed {seed}, trial {number} of {len(trials)}: {', '.join(map(str, about))}")
            own, ranker = (
                split(trial.base, trial.neighbors, trial.extra_data),
                backbone(trial.base, trial.extra_data).ranker,
            )
            yield trial, own, train(own.data, replace(trial.recipe, seed=seed), ranker=ranker)

    def _key(self, recipe: str, backbone: str, generator: str, seed: int, warm_rows: int) -> dict[str, Any]:
        protocol = self.tables.protocol.name + "-validation" * self.validate
        names = ("protocol", "recipe", "backbone", "generator", "seed", "warm_rows")
        return dict(zip(names, (protocol, recipe, backbone, generator, seed, warm_rows), strict=True))
