"""A refresh of a million events over a million ads, beside one of 100,000 events in an earlier release. Synthetic.

Each refresh also brings 100 new ads. The script times one vector from the embedder too.
"""

import json
import os
import shutil
import sys
import tempfile
import time
import timeit
from datetime import timedelta
from importlib import import_module
from pathlib import Path

import numpy as np
import pandas as pd
from pipeline_runs import LAST_DAY, SKEWED_ATTRIBUTES, run_gme, run_python, skewed_ads, unpack_earlier_release

from gme_pipeline.jobs.api import load_embedder
from gme_pipeline.jobs.runtime.step_list import Flags
from gme_pipeline.jobs.runtime.threads import share_cores
from gme_pipeline.schemas import load_settings

ADS = 1_000_000
OLD = 10_000
NEW_ADS = 100
RUNS = 2
TRAFFIC = ["first", *["Zipf", "uniform"] * RUNS]  # the first refresh starts Spark, and loads the state and the catalog
EVERY = timedelta(minutes=15)


def events(ads: pd.DataFrame, shown: np.ndarray, start: pd.Timestamp, seconds: int) -> pd.DataFrame:
    random = np.random.default_rng(start.value)
    rate = 0.02 + 0.02 * (ads.category.iloc[shown].astype(int).to_numpy() % 5)
    times = start + pd.to_timedelta(random.integers(seconds * 1000, size=len(shown)), "ms")
    slots = random.integers(5, size=len(shown))
    return pd.DataFrame({"ad_id": shown, "ts": times, "slot": slots, "click": random.random(len(shown)) < rate})


def write_night(folder: Path) -> None:
    """Write a project in which a tenth of the ads, beside the old ones, have been shown."""
    ads = skewed_ads(OLD, ADS - OLD)
    shown = np.r_[np.arange(OLD).repeat(10), np.arange(OLD, OLD + ADS // 10).repeat(2)]
    for name in ("logs", "ads"):
        (folder / name).mkdir(parents=True)
    events(ads, shown, pd.Timestamp(LAST_DAY), 86_400).to_parquet(folder / "logs/night.parquet")
    ads.to_parquet(folder / "ads/night.parquet")
    impressions = {"path": "logs", "ad_id": "ad_id", "time": "ts", "label": "click", "features": {"slot": "category"}}
    catalog = {"path": "ads", "attributes": SKEWED_ATTRIBUTES}
    settings = {"impressions": impressions, "ads": catalog, "split": {"threshold": 9}, "model": {"generator": "gme-r"}}
    (folder / "gme.yml").write_text(json.dumps(settings))


def write_day(folder: Path, count: int) -> None:
    """Write each refresh's `count` events and its new ads, beside the folders that they will be moved into."""
    ads = pd.read_parquet(folder / "ads/night.parquet")
    random = np.random.default_rng(0)
    skewed = 1 / np.arange(10, ADS + 10)
    midnight = pd.Timestamp(LAST_DAY + timedelta(days=1), tz="UTC")
    for number, traffic in enumerate(TRAFFIC):
        shown = random.choice(ADS, count, p=None if traffic == "uniform" else skewed / skewed.sum())
        events(ads, shown, midnight + number * EVERY, EVERY.seconds).to_parquet(folder / f"logs-{number}")
        ads[:NEW_ADS].assign(ad_id=f"new-{number}-" + ads.ad_id[:NEW_ADS]).to_parquet(folder / f"ads-{number}")


def loop(folder: Path, refresher_module: str) -> None:
    """Run the refreshes in this process, and write each one's seconds into the folder."""
    share_cores()
    settings = load_settings(folder / "gme.yml")
    refresher = import_module(refresher_module).Refresher(settings, Flags())
    seconds = []
    for number in range(len(TRAFFIC)):
        for source in ("logs", "ads"):
            (folder / f"{source}-{number}").rename(folder / f"{source}/{number}.parquet")
        started = time.monotonic()
        refresher.refresh(settings.end_of_day(str(LAST_DAY)) + (number + 1) * EVERY)
        seconds.append(time.monotonic() - started)
    (folder / "seconds.json").write_text(json.dumps(seconds))


def time_embedder(folder: Path) -> None:
    embedder = load_embedder(load_settings(folder / "gme.yml"))
    ad = pd.read_parquet(folder / "ads/0.parquet").iloc[0].drop("ad_id").to_dict()
    calls = np.array(timeit.repeat(lambda: embedder.vector(ad), number=1, repeat=1000)) * 1e3
    print(f"== embedder: median {np.median(calls):.2f} ms, 99% within {np.quantile(calls, 0.99):.2f} ms")


def compare(scratch: Path) -> None:
    now = scratch / "now"
    write_night(now)
    sides = {
        shutil.copytree(now, scratch / "then"): (100_000, unpack_earlier_release(scratch), "steps.refresh.step"),
        now: (1_000_000, None, "refresh.refresher"),
    }
    os.environ["ARROW_DEFAULT_MEMORY_POOL"] = "system"  # as the command `gme` sets it in both releases
    seconds = {}
    for folder, (count, code, module) in sides.items():
        night = run_gme(folder, "run", "--date", str(LAST_DAY), path=code)
        write_day(folder, count)
        run = run_python(folder, __file__, f"gme_pipeline.jobs.{module}", path=code)
        print(f"== {folder.name}: night {night.seconds:.0f} s; refreshes of {count:,} events: {run.memory}", flush=True)
        seconds[folder.name] = json.loads((folder / "seconds.json").read_text())
    table = pd.DataFrame(seconds).groupby(TRAFFIC).mean()
    print(table.assign(ratio=table.now / table.then).round(2))
    time_embedder(now)


if __name__ == "__main__":
    if sys.argv[1:]:
        loop(Path.cwd(), sys.argv[1])
    else:
        with tempfile.TemporaryDirectory() as name:
            compare(Path(name))
