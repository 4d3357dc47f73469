"""Sixty nights of a synthetic log whose ads each run for five days, in one process."""

import json
import tempfile
from datetime import date, timedelta
from pathlib import Path

import numpy as np
import pandas as pd
from pipeline_runs import manifests

from gme_pipeline.jobs.api import run_night
from gme_pipeline.jobs.runtime.threads import share_cores
from gme_pipeline.schemas import load_settings

FIRST_DAY, LIFE_DAYS, NIGHTS, DAILY_ADS, DAILY_ROWS = date(2024, 1, 1), 5, 60, 100, 10_000
SETTINGS = {
    "warehouse": "warehouse",
    "impressions": {"path": "log/{ds}.csv", "ad_id": "ad", "time": "ts", "label": "click"},
    "ads": {"path": "ads.csv", "created": "created", "attributes": {"brand": "category"}},
    "split": {"threshold": 120, "retire_after_days": 3, "window_days": 10},
    "model": {"generator": "gme-r", "retrain_every_days": 14},
}
TABLES = {"ingest": "ads", "split": "ad_split", "graph": "neighbors", "samples": "samples/warmup", "score": "vectors"}


def write_log(folder: Path, days: list[date]) -> None:
    random, count = np.random.default_rng(0), (len(days) + LIFE_DAYS) * DAILY_ADS
    brand, reach = random.integers(10, size=count), random.lognormal(0, 0.7, count)
    created = [FIRST_DAY + timedelta(ad // DAILY_ADS - LIFE_DAYS + 1) for ad in range(count)]
    pd.DataFrame({"ad": range(count), "brand": brand, "created": created}).to_csv(folder / "ads.csv", index=False)
    (folder / "log").mkdir()
    for at, day in enumerate(days):
        live = np.arange(at * DAILY_ADS, (at + LIFE_DAYS) * DAILY_ADS)
        ad = random.choice(live, DAILY_ROWS, p=reach[live] / reach[live].sum())
        times = np.datetime64(day, "s") + random.integers(86_400, size=DAILY_ROWS)
        rows = {"ad": ad, "ts": times, "click": random.random(DAILY_ROWS) < 0.04 + 0.02 * brand[ad]}
        pd.DataFrame(rows).to_csv(folder / f"log/{day}.csv", index=False)


if __name__ == "__main__":
    share_cores()
    with tempfile.TemporaryDirectory() as scratch:
        folder, days = Path(scratch), [FIRST_DAY + timedelta(at) for at in range(LIFE_DAYS + NIGHTS)]
        write_log(folder, days)
        (folder / "gme.yml").write_text(json.dumps(SETTINGS))
        nights = []
        for day in map(str, days[LIFE_DAYS:]):
            run_night(load_settings(folder / "gme.yml"), day)
            steps = manifests(folder, day)
            rows = {table: steps[step]["rows"][table] for step, table in TABLES.items()}
            nights.append(rows | {"seconds": sum(each["seconds"] for each in steps.values())})
        print(
            pd.DataFrame(nights).groupby(lambda at: f"nights {at // 10 * 10 + 1:02} on").median().round(1).to_string()
        )
