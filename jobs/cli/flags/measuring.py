"""Measuring the method: on your log, and on MovieLens."""

from datetime import datetime
from pathlib import Path
from typing import Annotated

import typer

from gme_pipeline.jobs.cli.flags.options import Config, day_option, ds_of, settings_from

Data = Annotated[Path | None, typer.Option(help="The MovieLens-1M folder. Default: download it from GroupLens.")]
Protocol = Annotated[str, typer.Option(help="The published split: gme or emerg.")]
Recipe = Annotated[str, typer.Option(help="paper, or default for the pipeline's defaults.")]
Seeds = Annotated[int, typer.Option(min=1, help="Run the seeds from 0 up to this one, exclusive.")]
Out = Annotated[Path, typer.Option(file_okay=False, help="The folder for the results and the prepared data.")]
Validate = Annotated[
    bool, typer.Option("--validate", help="Score the last round of warm-up, not the test rows: for choosing settings.")
]


def backtest(
    first: Annotated[
        datetime, typer.Option("--from", formats=["%Y-%m-%d"], metavar="YYYY-MM-DD", help="The first day.")
    ],
    until: Annotated[datetime, day_option("The last day.")],
    out: Annotated[Path, typer.Option(file_okay=False, help="The folder for the page and the tables.")],
    every: Annotated[int | None, typer.Option(min=1, help="Minutes between refreshes. Default: nights alone.")] = None,
    compare: Annotated[Path | None, typer.Option(help="Other settings for the same log, as a further method.")] = None,
    baseline_column: Annotated[str | None, typer.Option(help="The log's column with your own probability.")] = None,
    frozen: Annotated[bool, typer.Option("--frozen", help="Serve the first night throughout.")] = False,
    config: Config = None,
) -> None:
    """Replay past days as they would have been served, beside counters, logistic regression and trees."""
    from gme_pipeline.jobs.backtest.replay import Question
    from gme_pipeline.jobs.cli.backtest import run_backtest

    other = settings_from(compare) if compare else None
    run_backtest(
        Question(settings_from(config), ds_of(first), ds_of(until), every, other, baseline_column, frozen), out
    )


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
