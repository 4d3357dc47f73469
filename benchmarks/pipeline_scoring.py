"""`score` on a `local-cluster`, on a first night and on the next, when 1% of the ads were shown.

`pipeline_scoring.py [ADS ...]`. The first day's log is the same at every size, so that only the catalog grows.
"""

import json
import sys
import tempfile
from datetime import timedelta
from pathlib import Path

import numpy as np
import pandas as pd
from pipeline_runs import LAST_DAY, SKEWED_ATTRIBUTES, run_gme, skewed_ads

OLD, NEW_AND_SHOWN, NEIGHBORS = 5_000, 50_000, 3
NIGHTS = str(LAST_DAY - timedelta(days=1)), str(LAST_DAY)
CLUSTER = {"master": "local-cluster[2,1,3072]", "conf": {"spark.executor.memory": "3g"}}


def write_project(folder: Path, count: int) -> None:
    random, ads = np.random.default_rng(0), skewed_ads(OLD, count - OLD)
    first = np.concatenate([np.arange(OLD).repeat(20), np.arange(OLD, OLD + NEW_AND_SHOWN).repeat(3)])
    for ds, shown in zip(NIGHTS, (first, np.arange(OLD, OLD + count // 100).repeat(3)), strict=True):
        rate = 0.02 + 0.02 * (ads.category.to_numpy()[shown].astype(int) % 5)
        log = {"ad_id": shown, "ts": ds, "click": random.random(len(shown)) < rate}
        pd.DataFrame(log | {"slot": random.integers(5, size=len(shown))}).to_parquet(folder / f"{ds}.parquet")
    ads.to_parquet(folder / "ads.parquet", row_group_size=250_000)
    impressions = {"path": "{ds}.parquet", "ad_id": "ad_id", "time": "ts", "label": "click"}
    settings = {
        "impressions": impressions | {"features": {"slot": "category"}},
        "ads": {"path": "ads.parquet", "attributes": SKEWED_ATTRIBUTES},
        "split": {"threshold": 10},
        "graph": {"neighbors": NEIGHBORS},
        "model": {"generator": "gme-a"},  # the costliest to run
        "spark": {"conf": {"spark.driver.memory": "6g"}},
    }
    (folder / "gme.yml").write_text(json.dumps(settings))
    (folder / "cluster.yml").write_text(json.dumps(settings | {"spark": CLUSTER}))


def measure(folder: Path, count: int) -> None:
    write_project(folder, count)
    for ds in NIGHTS:
        for step in ("ingest", "split", "graph", "samples", "train", "score", "publish")[: 7 - (ds != NIGHTS[0])]:
            run = run_gme(folder, step, "--date", ds, "-c", "cluster.yml" if step == "score" else "gme.yml")
            cost = f"{run.seconds:.0f} s, {run.core_seconds:.0f} core-s"
            print(f"== {count:,} ads, {ds} {step}: {cost}, {run.memory}", flush=True)


if __name__ == "__main__":
    for count in [*map(int, sys.argv[1:])] or (500_000, 5_000_000):
        with tempfile.TemporaryDirectory() as name:
            measure(Path(name), count)
