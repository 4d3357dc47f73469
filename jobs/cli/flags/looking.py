"""The commands that look into the warehouse, or export a model from it."""

from datetime import datetime
from pathlib import Path
from typing import Annotated

import typer

from gme_pipeline.jobs.cli.flags.options import Config, LatestDate, day_option, ds_of, night_or_latest, settings_from


def show(
    table: Annotated[str | None, typer.Argument(help="A table's name. Leave it out to list them.")] = None,
    config: Config = None,
    date: Annotated[datetime | None, day_option("Only this partition.")] = None,
    sql: Annotated[str | None, typer.Option(help="A DuckDB query, in which every table is a view.")] = None,
) -> None:
    """Show a table's schema, counts and a sample, or query the tables."""
    from gme_pipeline.jobs.cli.show import show_tables

    show_tables(settings_from(config), table, ds_of(date) if date else None, sql)


def explain(ad_id: str, config: Config = None, date: LatestDate = None) -> None:
    """Say why an ad is old or new, who its neighbors are, and how its vector has moved."""
    from gme_pipeline.jobs.cli.explain import explain_ad

    explain_ad(night_or_latest(config, date), ad_id)


def export(
    out: Annotated[Path, typer.Option(file_okay=False, help="A new or empty folder.")] = Path("export"),
    config: Config = None,
    date: LatestDate = None,
) -> None:
    """Write a night's ranker as ONNX, with its vocabulary and every ad's vector."""
    from gme_pipeline.jobs.models.export import export_night

    export_night(night_or_latest(config, date), out)
