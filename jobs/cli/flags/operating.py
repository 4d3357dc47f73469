"""The commands that monitor, undo and clean up."""

from datetime import datetime
from pathlib import Path
from typing import Annotated

import typer

from gme_pipeline.jobs.cli.flags.options import Config, day_option, ds_of, night_or_latest, settings_from
from gme_pipeline.jobs.errors import PipelineError


def status(
    config: Config = None,
    json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
    nights: Annotated[int, typer.Option(min=1, help="How many nights to list.")] = 7,
    max_age_hours: Annotated[float, typer.Option(help="Stale from this long after the serving night's day.")] = 36,
    max_age_minutes: Annotated[
        float | None, typer.Option(help="The same for `current`. Default: three times refresh.every_minutes, if set.")
    ] = None,
) -> None:
    """Show recent nights, the serving model and its freshness. Exits 1 when the vectors are stale."""
    from gme_pipeline.jobs.cli.status import print_status, status_of

    report = status_of(settings_from(config), nights, max_age_hours, max_age_minutes)
    if json:
        typer.echo(report.model_dump_json(indent=2))
    else:
        print_status(report)
    raise typer.Exit(int(report.stale))


def rollback(
    config: Config = None,
    date: Annotated[datetime | None, day_option("Withdraw this night's vectors.")] = None,
    model: Annotated[str | None, typer.Option(help="Withdraw this model version, and all vectors made for it.")] = None,
    undo: Annotated[bool, typer.Option("--undo", help="Bring back what was withdrawn.")] = False,
    allow_erased: Annotated[
        bool, typer.Option("--allow-erased", help="Go back even to a model that learned from erased users.")
    ] = False,
) -> None:
    """Withdraw a night or a model from the feature store, reversibly."""
    from gme_pipeline.jobs.cli.rollback import roll_back

    if bool(date) == bool(model):
        raise PipelineError("Give either --date or --model.")
    roll_back(settings_from(config), ds_of(date) if date else None, model, undo, allow_erased)


def restore(date: Annotated[datetime, day_option("The day that was corrected.")], config: Config = None) -> None:
    """Bring back the stored impressions that a day's latest correction replaced. Run again, it undoes that."""
    from gme_pipeline.jobs.cli.restore import restore_day

    restore_day(night_or_latest(config, date))


def forget(
    config: Config = None,
    user: Annotated[list[str] | None, typer.Option(help="The user's ID. May be repeated.")] = None,
    file: Annotated[Path | None, typer.Option(exists=True, dir_okay=False, help="A file with one ID a line.")] = None,
    feature: Annotated[str | None, typer.Option(help="The log's feature with that ID. Default: users.id.")] = None,
) -> None:
    """Erase users from the warehouse, for good."""
    from gme_pipeline.jobs.cli.forget.run import forget_users

    forget_users(settings_from(config), user or [], file, feature)


def prune(
    config: Config = None,
    keep_days: Annotated[int, typer.Option(min=1, help="Keep this many days, up to the serving night.")] = 30,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only list what would go.")] = False,
    replaced_only: Annotated[
        bool,
        typer.Option("--replaced-only", help="Keep every night, and delete only the Delta tables' replaced files."),
    ] = False,
) -> None:
    """Delete old nights, and whatever no kept night needs."""
    from gme_pipeline.jobs.cli.prune import prune_warehouse

    prune_warehouse(settings_from(config), None if replaced_only else keep_days, dry_run)
