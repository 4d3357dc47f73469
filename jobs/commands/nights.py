"""Running nights and their steps."""

from collections.abc import Callable, Sequence
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from jobs.commands.options import Config, Date, day_option, ds_of, night_or_latest, settings_from
from jobs.days import days_between, shifted
from jobs.errors import PipelineError, one_line
from jobs.steps import STEPS, Step

if TYPE_CHECKING:
    from jobs.night import Night

Retrain = Annotated[bool, typer.Option("--retrain", help="Train a model even if none is due.")]
Reload = Annotated[bool, typer.Option("--reload", help="Replace the night's stored rows by what its files hold now.")]
Accept = Annotated[
    bool,
    typer.Option("--accept-unusual", help="Pass the gates that compare with history. The manifest records it."),
]


def run(
    date: Date,
    until: Annotated[datetime | None, day_option("Go on through this night.")] = None,
    config: Config = None,
    retrain: Retrain = False,
    reload: Reload = False,
    accept_unusual: Accept = False,
) -> None:
    """Run whole nights, without Airflow."""
    from jobs.models.recipe import recipe_of
    from jobs.night import Night

    settings, first, last = settings_from(config), ds_of(date), ds_of(until or date)
    if last < first:
        raise PipelineError(f"--until {last} is before --date {first}.")
    recipe_of(settings.model)  # a misspelled name is better found before the log is read
    for offset in range(days_between(first, last) + 1):
        _run_steps(Night(settings, shifted(first, offset), retrain, reload, accept_unusual), STEPS)


def step_command(step: Step) -> Callable[..., None]:
    def command(
        date: Date,
        config: Config = None,
        retrain: Retrain = False,
        reload: Reload = False,
        accept_unusual: Accept = False,
        will_retry: Annotated[bool, typer.Option("--will-retry", hidden=True)] = False,
    ) -> None:
        from jobs.night import Night

        _run_steps(Night(settings_from(config), ds_of(date), retrain, reload, accept_unusual), [step], will_retry)

    command.__name__, command.__doc__ = step.name, step.summary
    return command


def predict(
    date: Date,
    input: Annotated[Path, typer.Option(exists=True, dir_okay=False, help="A file like the log; no label needed.")],
    output: Annotated[Path, typer.Option(dir_okay=False, help="The parquet file to write.")],
    config: Config = None,
) -> None:
    """Add a click probability to each row of a file, by a night's model and published vectors."""
    from jobs.tools.predict import predict_file

    predict_file(night_or_latest(config, date), input, output)


def _run_steps(night: "Night", steps: Sequence[Step], will_retry: bool = False) -> None:
    """`will_retry`: a scheduler repeats passing faults, and reports them itself when it gives up."""
    from jobs.notify import notify
    from jobs.runner import run_step

    for step in steps:
        try:
            run_step(night, step)
        except Exception as error:
            if isinstance(error, PipelineError) or not will_retry:
                notify(night.settings, "failed", night.ds, step.name, one_line(error))
            raise
