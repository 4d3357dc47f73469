"""The work of `gme benchmark` and `gme study`: run trials, print the table and write the files."""

from collections.abc import Collection, Iterable, Sequence
from contextlib import ExitStack
from itertools import chain, product
from pathlib import Path

import pandas as pd
import pyarrow.parquet as pq

from gme_core import BACKBONES, GENERATORS, RECIPES
from gme_pipeline.jobs.backtest.movielens.experiment import Experiment, Trial, TrialResult
from gme_pipeline.jobs.backtest.movielens.source import PROTOCOLS, locate_data
from gme_pipeline.jobs.backtest.movielens.studies import STUDIES, trial
from gme_pipeline.jobs.backtest.movielens.summary import by_phase, by_setting, plot
from gme_pipeline.jobs.backtest.movielens.tables import Tables
from gme_pipeline.jobs.console import say
from gme_pipeline.jobs.errors import PipelineError


def experiment_of(data: Path | None, protocol: str, seeds: int, validate: bool, out: Path) -> Experiment:
    _require_choice("--protocol", protocol, PROTOCOLS)
    return Experiment(Tables(locate_data(data), PROTOCOLS[protocol], out / "prepared"), seeds, validate)


def benchmark_trials(recipe: str, backbones: Sequence[str], generators: Sequence[str], extra_data: bool) -> list[Trial]:
    """Return a trial for each backbone and generator.

    With `extra_data`, each has a second trial that also learns from the movies that the protocol leaves out.
    """
    _require_choice("--recipe", recipe, RECIPES)
    for name in backbones:
        _require_choice("--backbone", name, [*BACKBONES, "all"])
    for name in generators:
        _require_choice("--generator", name, [*GENERATORS, "auto", "all"])
    if "auto" in generators and len(set(generators)) > 1:
        raise PipelineError("--generator auto is recorded as the generator that it chose, so it must be the only one.")
    if extra_data and not RECIPES[recipe].unseen_ads:
        raise PipelineError(f"--recipe {recipe} learns from old ads alone, so --extra-data would change nothing.")
    choices = product(
        [False, True] if extra_data else [False],
        BACKBONES if "all" in backbones else dict.fromkeys(backbones or [RECIPES[recipe].backbone]),
        GENERATORS if "all" in generators else dict.fromkeys(generators or [RECIPES[recipe].generator]),
    )
    return [trial(recipe, backbone, generator, extra) for extra, backbone, generator in choices]


def study_trials(name: str, recipe: str) -> list[Trial]:
    _require_choice("The study", name, STUDIES)
    _require_choice("--recipe", recipe, RECIPES)
    return STUDIES[name].trials(recipe)


def run_benchmark(experiment: Experiment, trials: list[Trial], out: Path, baseline: bool, predictions: bool) -> None:
    """Run the trials. `baseline` adds logistic regression, and `predictions` writes every test row's probability."""
    outcomes = chain([experiment.logistic_regression()] if baseline else [], experiment.outcomes(trials))
    results = _collect_results(outcomes, out / "predictions.partial" if predictions else None)
    results.to_parquet(out / "results.parquet", index=False)
    (out / "predictions.parquet").unlink(missing_ok=True)  # an earlier run's would pass for this one's
    if predictions:
        (out / "predictions.partial").replace(out / "predictions.parquet")
    print(by_phase(results))
    other_files = " and predictions.parquet" if predictions else ""
    say(f"Wrote {out / 'results.parquet'}{other_files}")


def run_study(experiment: Experiment, trials: list[Trial], out: Path, name: str) -> None:
    results = _collect_results(experiment.outcomes(trials))
    results.to_parquet(out / f"{name}.parquet", index=False)
    plot(results, STUDIES[name], out / f"{name}.png")
    print(f"{STUDIES[name].title}\n\n{by_setting(results, STUDIES[name])}")
    say(f"Wrote {out / name}.parquet and {name}.png")


def _collect_results(outcomes: Iterable[TrialResult], predictions: Path | None = None) -> pd.DataFrame:
    """Return a row of metrics for each outcome, and write their predictions to that file if one is given."""
    results = []
    writer = None
    with ExitStack() as stack:
        for outcome in outcomes:
            results.append(outcome.result())
            if predictions:
                table = outcome.predictions()
                writer = writer or stack.enter_context(pq.ParquetWriter(predictions, table.schema))
                writer.write_table(table)
    fold = outcome.fold  # any outcome's will do, since the protocol fixes the old movies and the test rows
    data = fold.data
    say(
        f"{data.old_ads:,} old movies with {int(data.impressions[: data.old_ads].sum()):,} rows; "
        f"{len(fold.new):,} new movies with {len(fold.test):,} scored rows"
    )
    return pd.DataFrame(results)


def _require_choice(option: str, given: str, choices: Collection[str]) -> None:
    if given not in choices:
        raise PipelineError(f"{option} must be one of {', '.join(choices)}, not '{given}'.")
