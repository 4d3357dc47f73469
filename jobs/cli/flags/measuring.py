"""The commands that measure the method, on the user's log or on MovieLens."""

from datetime import datetime
from pathlib import Path
from typing import Annotated

import typer

from gme_pipeline.jobs.cli.flags.options import Config, day_option, ds_of, settings_from

First = Annotated[datetime, typer.Option("--from", formats=["%Y-%m-%d"], metavar="YYYY-MM-DD", help="The first day.")]
Until = Annotated[datetime, day_option("The last day.")]
Every = Annotated[int | None, typer.Option(min=1, help="Minutes between refreshes. Default: nights alone.")]
Lag = Annotated[int, typer.Option(min=0, help="The minutes that events take to land.")]
Data = Annotated[Path | None, typer.Option(help="The MovieLens-1M folder. Default: download it from GroupLens.")]
Protocol = Annotated[str, typer.Option(help="The published split: gme or emerg.")]
Recipe = Annotated[str, typer.Option(help="paper, or default for the pipeline's defaults.")]
Seeds = Annotated[int, typer.Option(min=1, help="Run the seeds from 0 up to this one, exclusive.")]
Out = Annotated[Path, typer.Option(file_okay=False, help="The folder for the results and the prepared data.")]
Validate = Annotated[
    bool, typer.Option("--validate", help="Score the last round of warm-up, not the test rows: for choosing settings.")
]


def backtest(
    first: First,
    until: Until,
    out: Annotated[Path, typer.Option(file_okay=False, help="The folder for the page and the tables.")],
    every: Every = None,
    lag: Lag = 0,
    compare: Annotated[Path | None, typer.Option(help="Other settings for the same log, as a further method.")] = None,
    baseline_column: Annotated[str | None, typer.Option(help="The same as impressions.score.")] = None,
    frozen: Annotated[bool, typer.Option("--frozen", help="Serve the first night throughout.")] = False,
    config: Config = None,
) -> None:
    """Replay past days, and say whether a ranker gains from our offset or our features."""
    from gme_pipeline.jobs.backtest.replay import BacktestSpec
    from gme_pipeline.jobs.cli.backtest import run_backtest

    settings = settings_from(config)
    if baseline_column:
        log = settings.impressions.model_copy(update={"score": baseline_column})
        settings = settings.model_copy(update={"impressions": log})
    other_settings = settings_from(compare) if compare else None
    run_backtest(BacktestSpec(settings, ds_of(first), ds_of(until), every, other_settings, frozen, lag), out)


def features(
    first: First,
    until: Until,
    out: Annotated[Path, typer.Option(file_okay=False, help="The folder for features.parquet.")],
    every: Every = None,
    lag: Lag = 0,
    config: Config = None,
) -> None:
    """Write a training set: each past impression, with our features as they would have been served."""
    from gme_pipeline.jobs.backtest.replay import BacktestSpec
    from gme_pipeline.jobs.cli.features import write_features

    write_features(BacktestSpec(settings_from(config), ds_of(first), ds_of(until), every, lag_minutes=lag), out)


def benchmark(
    data: Data = None,
    protocol: Protocol = "gme",
    recipe: Recipe = "default",
    backbone: Annotated[list[str] | None, typer.Option(help="A backbone, or all. May repeat. Default: dnn.")] = None,
    generator: Annotated[
        list[str] | None, typer.Option(help="A generator, or all. May repeat. Default: the recipe's choice.")
    ] = None,
    seeds: Seeds = 1,
    out: Out = Path("benchmark-results"),
    save_predictions: Annotated[bool, typer.Option("--save-predictions", help="Write predictions.parquet.")] = False,
    logistic_regression: Annotated[bool, typer.Option("--logistic-regression", help="Add that baseline.")] = False,
    extra_data: Annotated[
        bool, typer.Option("--extra-data", help="Add a run that also learns from the movies the protocol leaves out.")
    ] = False,
    validate: Validate = False,
) -> None:
    """Measure cold start and warm-up on a published split of MovieLens-1M."""
    from gme_pipeline.jobs.backtest.movielens.runs import benchmark_trials, experiment_of, run_benchmark

    trials = benchmark_trials(recipe, backbone or [], generator or [], extra_data)
    experiment = experiment_of(data, protocol, seeds, validate, out)
    run_benchmark(experiment, trials, out, logistic_regression, save_predictions)


def study(
    name: Annotated[str, typer.Argument(help="table, warm-up, gamma, neighbors, attention or ablation.")],
    data: Data = None,
    protocol: Protocol = "gme",
    recipe: Recipe = "paper",
    seeds: Seeds = 3,
    out: Out = Path("benchmark-results"),
    validate: Validate = False,
) -> None:
    """Run one of the paper's five studies, or the ablation of both recipes: print its table and plot it."""
    from gme_pipeline.jobs.backtest.movielens.runs import experiment_of, run_study, study_trials

    trials = study_trials(name, recipe)
    run_study(experiment_of(data, protocol, seeds, validate, out), trials, out, name)
