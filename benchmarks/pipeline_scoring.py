"""Scoring and publishing a million new ads, against building their graph."""

import json
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
from pipeline_runs import LAST_DAY, SKEWED_ATTRIBUTES, manifests, run_gme, skewed_ads

from gme_pipeline.jobs.runtime.step_list import STEPS

OLD, NEW, NEW_AND_SHOWN = 100_000, 1_000_000, 100_000


def write_project(folder: Path) -> None:
    random, ads = np.random.default_rng(0), skewed_ads(OLD, NEW)
    shown = np.concatenate([np.arange(OLD).repeat(5), np.arange(OLD, OLD + NEW_AND_SHOWN).repeat(3)])
    rate = 0.02 + 0.02 * (ads.category.astype(int).to_numpy()[shown] % 5)
    log = {"ad_id": shown, "ts": str(LAST_DAY), "click": random.random(len(shown)) < rate}
    pd.DataFrame(log | {"slot": random.integers(5, size=len(shown))}).to_parquet(folder / "log.parquet")
    ads.to_parquet(folder / "ads.parquet")
    impressions = {"path": "log.parquet", "ad_id": "ad_id", "time": "ts", "label": "click"}
    settings = {
        "impressions": impressions | {"features": {"slot": "category"}},
        "ads": {"path": "ads.parquet", "attributes": SKEWED_ATTRIBUTES},
        "split": {"threshold": 4},
        "model": {"generator": "gme-a"},  # the costliest to run
    }
    (folder / "gme.yml").write_text(json.dumps(settings))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        write_project(folder := Path(name))
        runs = {step.name: run_gme(folder, step.name, "--date", str(LAST_DAY)) for step in STEPS[:-1]}
        print(manifests(folder, str(LAST_DAY))["score"]["counts"])
    for step in ("graph", "score", "publish"):
        print(f"{step}: {runs[step].seconds:.1f} s, {runs[step].memory}")
    ratio = (runs["score"].seconds + runs["publish"].seconds) / runs["graph"].seconds
    print(f"score and publish over graph: {ratio:.2f}x")
