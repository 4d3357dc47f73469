"""Options that several subcommands share."""

from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from gme_pipeline.jobs.errors import PipelineError, nothing_published

if TYPE_CHECKING:
    from gme_pipeline.jobs.runtime.night import Night
    from gme_pipeline.schemas import Settings
    from gme_pipeline.schemas.sources import Source


def day_option(help: str) -> Any:
    return typer.Option(formats=["%Y-%m-%d"], metavar="YYYY-MM-DD", help=help)


Config = Annotated[
    Path | None,
    typer.Option("--config", "-c", help="The settings file. Default: $GME_CONFIG, then ./gme.yml."),
]
Date = Annotated[datetime, day_option("The night, named after the day that it covers.")]
LatestDate = Annotated[datetime | None, day_option("The night. Default: the latest published.")]


def ds_of(day: datetime) -> str:
    return day.date().isoformat()


def settings_from(config: Path | None) -> "Settings":
    from gme_pipeline.schemas import SettingsError, load_settings

    try:
        return load_settings(config)
    except SettingsError as error:
        raise PipelineError(str(error)) from None


def night_or_latest(config: Path | None, day: datetime | None) -> "Night":
    """Return the night of `day`, or without one the latest published night."""
    from gme_pipeline.jobs.migrations import migrate_states
    from gme_pipeline.jobs.runtime.night import Night
    from gme_pipeline.jobs.warehouse.feature_store import FeatureStore
    from gme_pipeline.jobs.warehouse.files import Warehouse

    settings = settings_from(config)
    migrate_states(settings)
    nights = [ds_of(day)] if day else FeatureStore(Warehouse(settings.warehouse)).nights()
    if not nights:
        raise nothing_published(settings.warehouse)
    return Night(settings, nights[-1])


def start_spark_while_importing(settings: "Settings", sources: "list[Source]", *modules: str) -> None:
    """Start a local Spark while the `modules` load, so that the command need not wait for one after the other.

    The start is tuned to the size of the `sources`. With a cluster or with any path in a bucket, this does nothing.
    """
    from gme_pipeline.jobs.runtime import startup
    from gme_pipeline.jobs.runtime.spark import spark_session

    if settings.spark.is_in_process and not settings.addresses:
        startup.expect(sources, *modules)
        spark_session(settings.spark, settings.timezone)
