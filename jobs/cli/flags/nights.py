"""The commands that run nights, single steps, refreshes and predictions."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from gme_pipeline.jobs.cli.flags.options import (
    Config,
    Date,
    day_option,
    ds_of,
    night_or_latest,
    settings_from,
    start_spark_while_importing,
)
from gme_pipeline.jobs.days import days_between, shift_day
from gme_pipeline.jobs.errors import PipelineError, one_line
from gme_pipeline.jobs.runtime.step_list import STEPS, Flags, Step

if TYPE_CHECKING:
    from gme_pipeline.schemas import Settings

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
    from gme_pipeline.jobs.runtime import startup

    settings = settings_from(config)
    first = ds_of(date)
    last = ds_of(until or date)
    if last < first:
        raise PipelineError(f"--until {last} is before --date {first}.")
    # If any setting under `model` is given, it is validated now, so that a misspelling fails before the log is read.
    if settings.model.model_fields_set:
        from gme_pipeline.jobs.models.recipe import recipe_of

        with _notify_on_failure(settings, first, "train"):
            recipe_of(settings.model)
    # Spark's start is tuned to the sources' size, and the slow imports of the gates and the models run beside it.
    startup.expect(startup.sources_of(settings), startup.GATES, startup.MODELS)
    for offset in range(days_between(first, last) + 1):
        _run_steps(settings, shift_day(first, offset), STEPS, Flags(retrain, reload, accept_unusual))


def step_command(step: Step) -> Callable[..., None]:
    """Return the subcommand that runs this one step."""

    def command(
        date: Date,
        config: Config = None,
        retrain: Retrain = False,
        reload: Reload = False,
        accept_unusual: Accept = False,
        will_retry: Annotated[bool, typer.Option("--will-retry", hidden=True)] = False,
    ) -> None:
        from gme_pipeline.jobs.runtime import startup

        settings = settings_from(config)
        if step.engine == "spark":
            startup.expect(startup.sources_of(settings), startup.GATES)
        _run_steps(settings, ds_of(date), [step], Flags(retrain, reload, accept_unusual), will_retry)

    command.__name__ = step.name
    command.__doc__ = step.summary
    return command


def refresh(
    as_of: Annotated[str | None, typer.Option(metavar="TIME", help="An ISO time. Default: now.")] = None,
    every: Annotated[float | None, typer.Option(min=0.01, metavar="MINUTES", help="Go on, at this interval.")] = None,
    config: Config = None,
    accept_unusual: Annotated[
        bool, typer.Option("--accept-unusual", help="Take in events that a gate refuses.")
    ] = False,
) -> None:
    """Update the table `current` by the ads and events that have come since the last refresh."""
    from gme_pipeline.jobs.cli.refresh import run_refresh

    run_refresh(settings_from(config), as_of, every, Flags(accept_unusual=accept_unusual))


def predict(
    input: Annotated[Path, typer.Option(exists=True, dir_okay=False, help="A file like the log; no label needed.")],
    output: Annotated[Path, typer.Option(dir_okay=False, help="The file to write: .parquet, .csv, .tsv or .jsonl.")],
    date: Annotated[datetime | None, day_option("By this night's vectors.")] = None,
    current: Annotated[bool, typer.Option("--current", help="By the table `current`.")] = False,
    config: Config = None,
) -> None:
    """Add a click probability to each row of a file, by the serving ranker and published vectors."""
    from gme_pipeline.jobs.cli.output_file import text_format
    from gme_pipeline.schemas.sources import Source

    if bool(date) == current:
        raise PipelineError("Give either --date or --current.")
    night = night_or_latest(config, date)
    text_format(output)  # a wrong suffix is better found before Spark starts
    if output.exists() and output.samefile(input):
        raise PipelineError("--output is the input file, which would be lost.")
    candidates = Source(path=str(input)), night.settings.ads, night.settings.users
    sources = [source for source in candidates if source and source.path]
    start_spark_while_importing(night.settings, sources, "gme_pipeline.jobs.cli.predict")
    from gme_pipeline.jobs.cli.predict import predict_file

    predict_file(night, input, output, current)


def _run_steps(settings: "Settings", ds: str, steps: Sequence[Step], flags: Flags, will_retry: bool = False) -> None:
    from gme_pipeline.jobs.migrations import migrate
    from gme_pipeline.jobs.runtime.night import Night
    from gme_pipeline.jobs.runtime.runner import run_step

    for step in steps:
        with _notify_on_failure(settings, ds, step.name, will_retry):
            migrate(settings)
            run_step(Night(settings, ds), step, flags)


@contextmanager
def _notify_on_failure(settings: "Settings", ds: str, step: str, will_retry: bool = False) -> Iterator[None]:
    """Send a notification if the block fails.

    With `will_retry`, only a permanent error is notified: the scheduler retries transient ones, and reports them itself
    when it gives up.
    """
    from gme_pipeline.jobs.runtime.notify import notify

    try:
        yield
    except KeyboardInterrupt:
        raise
    except BaseException as error:  # a panic in Rust is no `Exception`
        if isinstance(error, PipelineError) or not will_retry:
            notify(settings, "failed", ds, step, one_line(error))
        raise
