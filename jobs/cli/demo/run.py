"""Writing the demo's files and running its nights."""

import re
from datetime import UTC, date, datetime
from importlib.resources import files
from pathlib import Path

import pandas as pd
import pyarrow.compute as pc

from gme_pipeline.jobs.cli.demo.campaigns import campaigns
from gme_pipeline.jobs.cli.demo.synthetic import AdServer, Size
from gme_pipeline.jobs.console import say
from gme_pipeline.jobs.errors import PipelineError
from gme_pipeline.jobs.runtime import startup
from gme_pipeline.jobs.runtime.night import Night
from gme_pipeline.jobs.runtime.runner import run_night
from gme_pipeline.jobs.runtime.spark import require_java
from gme_pipeline.jobs.runtime.step_list import Flags
from gme_pipeline.jobs.steps.report.page import page_path
from gme_pipeline.jobs.warehouse.bucket import transfer
from gme_pipeline.jobs.warehouse.feature_store import FeatureStore, read_current
from gme_pipeline.jobs.warehouse.files import Warehouse
from gme_pipeline.schemas import load_settings
from gme_pipeline.schemas.addresses import address_in, is_address

SETTINGS = files("gme_pipeline.jobs.cli.demo").joinpath("gme.yml").read_text()
WHOLE_DAYS = 14  # the log has these days for the nights, and today so far for the refresh


def write_demo(folder: Path, last_day: date, size: Size, now: datetime | None = None) -> None:
    """Write a synthetic log, its ads, its users and a settings file to the folder.

    With `now`, a time on the last day, there are campaigns too, and the log ends then.
    """
    server = AdServer(last_day, size)
    settings = SETTINGS
    ads = server.ads
    logs_by_day = dict(server.days())
    if now:
        campaign_ads, campaign_log = campaigns(server)
        ads = pd.concat([ads, campaign_ads])
        settings = settings.replace("    brand:", "    campaign: category\n    brand:")
        for day, steady_log in logs_by_day.items():
            log = pd.concat([steady_log, campaign_log[campaign_log["ts"].dt.date == day]])
            logs_by_day[day] = log[log["ts"] < now.replace(tzinfo=None)].sort_values("ts")
    (folder / "logs").mkdir(parents=True)
    ads.to_csv(folder / "ads.csv", index=False)
    server.users.to_csv(folder / "users.csv", index=False)
    for day, log in logs_by_day.items():
        log.to_csv(folder / "logs" / f"{day}.csv", index=False)
    (folder / "gme.yml").write_text(settings)


def _move_to_bucket(folder: Path, bucket: str) -> None:
    """Upload the log, and point the settings at it."""
    if not is_address(bucket):
        raise PipelineError("--bucket takes an address such as s3://bucket/gme-demo.")
    try:
        warehouse = Warehouse(f"{address_in(bucket)}/warehouse")
    except ValueError as error:
        raise PipelineError(f"--bucket: {error}.") from None
    config = folder / "gme.yml"
    bucket = warehouse.root.removesuffix("/warehouse")
    if str(load_settings(config).warehouse) == warehouse.root:
        return  # an earlier run has moved it
    targets = {f"{bucket}/{file.relative_to(folder)}": file for file in folder.rglob("*.csv")}
    sizes_to_upload = {target: file.stat().st_size for target, file in targets.items()}
    # The folder must be empty, or hold only some of these files, as it does after an upload that was cut short.
    if not warehouse.storage.sizes(bucket).items() <= sizes_to_upload.items():
        raise PipelineError(f"{bucket} holds other files. Give --bucket a new folder.")
    say(f"Uploading it to {bucket}.")
    for target, file in targets.items():
        transfer(str(file), target)
    # This matches each line of the settings that has a path. Its groups are the key and the path below the folder.
    path_setting = r"(?m)^(warehouse|  path): .*?(warehouse|logs/{ds}.csv|ads.csv|users.csv)'?$"
    quoted = bucket.replace("'", "''")  # YAML doubles an apostrophe inside single quotes
    config.write_text(re.sub(path_setting, lambda found: f"{found[1]}: '{quoted}/{found[2]}'", config.read_text()))


def run_demo(folder: Path, nights: int, bucket: str | None = None) -> None:
    require_java()
    config = folder / "gme.yml"
    demo_heading = SETTINGS.splitlines()[0].encode()
    if config.is_file() and config.read_bytes().startswith(demo_heading):
        say(f"Using the synthetic log that is in {folder} already.")
    elif any(folder.glob("*")):
        raise PipelineError(f"{folder} holds other files. Give --dir a new or empty folder.")
    else:
        say(f"Writing a synthetic ad log to {folder}.")
        now = datetime.now(UTC)
        write_demo(folder, now.date(), Size(WHOLE_DAYS + 1, daily_impressions=21_000), now)
    if bucket:
        _move_to_bucket(folder, bucket)
    if not nights:
        return
    settings = load_settings(config)
    startup.expect(startup.sources_of(settings), startup.GATES, startup.MODELS)
    whole_days = sorted(file.stem for file in (folder / "logs").glob("*.csv"))[:WHOLE_DAYS]
    for ds in whole_days[-nights:]:
        night = Night(settings, ds)
        run_night(night, Flags())
    from gme_pipeline.jobs.refresh.refresher import Refresher  # so that torch loads while Spark starts

    Refresher(settings, Flags()).refresh(None)  # as of now
    store = FeatureStore(night.warehouse)
    vectors = store.read(night.ds).sort_by([("impressions", "descending"), ("ad_id", "ascending")])
    example_ad = vectors["ad_id"][len(vectors) // 4]  # one that is shown more than most, so it has clicks to explain
    print(
        f"\nNight {night.ds} published {len(vectors):,} vectors for synthetic ads, then a refresh ran. To look at:\n"
        f"  the report    {page_path(night)}\n"
        f"  the vectors   {store.path}\n"
        f"  the nights    gme status -c {config}\n"
        f"  one new ad    gme explain {example_ad} -c {config}\n"
        f"  the newest    gme explain {pc.max(read_current(settings.warehouse)['ad_id'])} -c {config}\n"
        f"  any table     gme show neighbors -c {config}"
    )
