"""A refresh of the loop with 100,000 new events and 100 new ads, over 100,000 live ads and over a million. Synthetic.

Also the time of one vector from the embedder.
"""

import json
import resource
import tempfile
import time
import timeit
from concurrent.futures import ProcessPoolExecutor
from datetime import timedelta
from multiprocessing import get_context
from pathlib import Path
from statistics import median

import numpy as np
import pandas as pd
from pipeline_runs import LAST_DAY, SKEWED_ATTRIBUTES, run_gme, skewed_ads

from gme_pipeline.jobs.api import load_embedder
from gme_pipeline.jobs.runtime.step_list import Flags
from gme_pipeline.jobs.runtime.threads import share_cores
from gme_pipeline.schemas import load_settings

SIZES, OLD, EVENTS, NEW_ADS, RUNS = (100_000, 1_000_000), 10_000, 100_000, 100, 3
TRAFFIC = ["first", *["Zipf", "uniform"] * RUNS]  # the first refresh starts Spark, and loads the state and the catalog
EVERY = timedelta(minutes=15)


def events(ads: pd.DataFrame, shown: np.ndarray, start: pd.Timestamp, seconds: int) -> pd.DataFrame:
    random = np.random.default_rng(start.value)
    rate = 0.02 + 0.02 * (ads.category.iloc[shown].astype(int).to_numpy() % 5)
    times = start + pd.to_timedelta(random.integers(seconds * 1000, size=len(shown)), "ms")
    slots = random.integers(5, size=len(shown))
    return pd.DataFrame({"ad_id": shown, "ts": times, "slot": slots, "click": random.random(len(shown)) < rate})


def run_night(folder: Path, count: int) -> None:
    """A tenth of the ads, beside the old ones, have been shown."""
    ads, shown = (
        skewed_ads(OLD, count - OLD),
        np.r_[np.arange(OLD).repeat(10), np.arange(OLD, OLD + count // 10).repeat(2)],
    )
    for name in ("logs", "ads"):
        (folder / name).mkdir(parents=True)
    events(ads, shown, pd.Timestamp(LAST_DAY), 86_400).to_parquet(folder / "logs/night.parquet")
    ads.to_parquet(folder / "ads/night.parquet")
    impressions = {"path": "logs", "ad_id": "ad_id", "time": "ts", "label": "click", "features": {"slot": "category"}}
    catalog = {"path": "ads", "attributes": SKEWED_ATTRIBUTES}
    settings = {"impressions": impressions, "ads": catalog, "split": {"threshold": 9}, "model": {"generator": "gme-r"}}
    (folder / "gme.yml").write_text(json.dumps(settings))
    run_gme(folder, "run", "--date", str(LAST_DAY))


def write_day(folder: Path, count: int) -> None:
    """Each refresh's files, beside the folders that they will be dropped into."""
    ads, random = pd.read_parquet(folder / "ads/night.parquet"), np.random.default_rng(0)
    skewed, midnight = 1 / np.arange(10, count + 10), pd.Timestamp(LAST_DAY + timedelta(days=1), tz="UTC")
    for number, traffic in enumerate(TRAFFIC):
        shown = random.choice(count, EVENTS, p=None if traffic == "uniform" else skewed / skewed.sum())
        events(ads, shown, midnight + number * EVERY, EVERY.seconds).to_parquet(folder / f"logs-{number}")
        ads[:NEW_ADS].assign(ad_id=f"new-{number}-" + ads.ad_id[:NEW_ADS]).to_parquet(folder / f"ads-{number}")


def loop(folder: Path) -> dict[str, float]:
    share_cores()
    from gme_pipeline.jobs.refresh.refresher import Refresher

    settings, seconds = load_settings(folder / "gme.yml"), {}
    refresher, now = Refresher(settings, Flags()), settings.end_of_day(str(LAST_DAY))
    for number, traffic in enumerate(TRAFFIC):
        for source in ("logs", "ads"):
            (folder / f"{source}-{number}").rename(folder / f"{source}/{number}.parquet")
        started = time.monotonic()
        refresher.refresh(now := now + EVERY)
        seconds.setdefault(f"{traffic}, s", []).append(time.monotonic() - started)
    found = {name: median(each) for name, each in seconds.items()}
    found["Python's peak, MB"] = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6
    embedder, ad = load_embedder(settings), pd.read_parquet(folder / "ads/0.parquet").iloc[0].drop("ad_id").to_dict()
    calls = np.array(timeit.repeat(lambda: embedder.vector(ad), number=1, repeat=1000)) * 1e3
    return found | {"embedder's median, ms": np.median(calls), "embedder's 99%, ms": np.quantile(calls, 0.99)}


if __name__ == "__main__":
    results = {}
    with (
        tempfile.TemporaryDirectory() as name,
        ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool,
    ):
        for size in SIZES:
            pool.submit(run_night, Path(name, str(size)), size).result()
            pool.submit(write_day, Path(name, str(size)), size).result()
        for size in SIZES:
            results[size] = pool.submit(loop, Path(name, str(size))).result()
    table = pd.DataFrame(results)
    print(table.assign(ratio=table[SIZES[1]] / table[SIZES[0]]).round(2))
