"""The commands that lead up to a first night."""

from datetime import datetime
from pathlib import Path
from typing import Annotated

import typer

from gme_pipeline.jobs.cli.flags.options import Config, day_option, ds_of, settings_from, start_spark_while_importing


def demo(
    dir: Annotated[Path, typer.Option(file_okay=False, help="A new or empty folder.")] = Path("demo"),
    nights: Annotated[int, typer.Option(min=0, max=14, help="How many nights to run.")] = 4,
    bucket: Annotated[
        str | None, typer.Option(help="Keep the log and the warehouse below this s3://, gs:// or az:// address.")
    ] = None,
) -> None:
    """Write a synthetic ad log, and run a few nights and a refresh on it."""
    from gme_pipeline.jobs.cli.demo.run import run_demo

    run_demo(dir, nights, bucket)


def init(
    log: Annotated[str, typer.Argument(help="The click log: a file, folder or quoted glob.")],
    clicks: Annotated[str | None, typer.Option(help="The clicks, if they come in files of their own.")] = None,
    ads: Annotated[str | None, typer.Option(help="The catalog of ads.")] = None,
    users: Annotated[str | None, typer.Option(help="The users' features.")] = None,
    encoding: Annotated[str, typer.Option(help="Of the text files.")] = "utf-8",
    config: Config = None,
    label: Annotated[str | None, typer.Option(help="The log's column with the label.")] = None,
    time: Annotated[str | None, typer.Option(help="Its column with the time.")] = None,
    ad_id: Annotated[str | None, typer.Option(help="Its column with the ad's ID.")] = None,
    count: Annotated[str | None, typer.Option(help="For rows that are totals, its column of impressions.")] = None,
    event_id: Annotated[str | None, typer.Option(help="Its column that identifies an event.")] = None,
    weight: Annotated[str | None, typer.Option(help="For a sampled log, its column of row weights.")] = None,
    score: Annotated[str | None, typer.Option(help="Its column with your own ranker's probability.")] = None,
) -> None:
    """Write a commented settings file, guessed from a sample of your files."""
    from gme_pipeline.jobs.cli.onboarding.init import write_settings
    from gme_pipeline.jobs.cli.onboarding.log_columns import LogColumns

    paths = {"impressions": log, "clicks": clicks, "ads": ads, "users": users}
    columns = LogColumns(time, label, ad_id, count, event_id, weight, score)
    write_settings(config, {name: path for name, path in paths.items() if path}, encoding, columns)


def check(
    config: Config = None,
    date: Annotated[datetime | None, day_option("The night to check. Default: the log's last day.")] = None,
) -> None:
    """Say whether a night would run, writing nothing."""
    from gme_pipeline.jobs.runtime.startup import sources_of

    settings = settings_from(config)
    start_spark_while_importing(
        settings, sources_of(settings), "gme_pipeline.jobs.cli.onboarding.check", "sklearn.metrics"
    )
    from gme_pipeline.jobs.cli.onboarding.check import check_settings

    check_settings(settings, ds_of(date) if date else None)


def precompile() -> None:
    """Once for an installation: archive Spark's classes, so that a local Spark starts seconds sooner."""
    from gme_pipeline.jobs.cli.precompile import write_archive

    write_archive()
