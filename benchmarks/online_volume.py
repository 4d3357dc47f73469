"""The published click rates' error after one night on a large synthetic log, beside that of smoothed counters.

`online_volume.py [--rows 8000000] [--seeds 3]`. The log has three days, 10,000 ads and a click rate of 3%.
"""

import argparse
import json
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.special import expit, logit

from gme_pipeline.jobs.api import read_current, run_night
from gme_pipeline.jobs.runtime.threads import share_cores
from gme_pipeline.schemas import load_settings

ADS, BRANDS, THRESHOLD = 10_000, 500, 1000
FIRST_DAY, LAST_DAY, SECONDS = np.datetime64("2024-03-01", "s"), "2024-03-03", 3 * 86_400
# The counters get whichever of these priors lands closest to the truth.
PRIOR_IMPRESSIONS = (25, 50, 75, 100, 150, 200, 400)


def write_project(folder: Path, rows: int, seed: int) -> pd.DataFrame:
    """Return each ad's true click rate, impressions and clicks."""
    random = np.random.default_rng(seed)
    brand = random.integers(BRANDS, size=ADS)
    truth = expit(logit(0.027) + random.normal(0, 0.2, BRANDS)[brand] + random.normal(0, 0.45, ADS))
    traffic = random.lognormal(0, 1, ADS)
    ad = random.choice(ADS, rows, p=traffic / traffic.sum())
    times = FIRST_DAY + random.integers(SECONDS, size=rows)
    log = pd.DataFrame({"ad": ad, "ts": times, "slot": random.integers(4, size=rows)})
    log["click"] = random.random(rows) < truth[ad]
    log.to_parquet(folder / "log.parquet", coerce_timestamps="us", row_group_size=500_000)
    pd.DataFrame({"ad": range(ADS), "brand": brand}).to_parquet(folder / "ads.parquet")
    columns = {"ad_id": "ad", "time": "ts", "label": "click", "features": {"slot": "category"}}
    settings = {
        "impressions": {"path": "log.parquet", **columns},
        "ads": {"path": "ads.parquet", "attributes": {"brand": "category"}},
        "split": {"threshold": THRESHOLD},
        "model": {"seed": seed},
    }
    (folder / "gme.yml").write_text(json.dumps(settings))
    counts = {"shown": np.bincount(ad, minlength=ADS), "clicked": np.bincount(ad, log.click, ADS)}
    return pd.DataFrame({"truth": truth, **counts}, index=np.arange(ADS).astype(str))


def errors(folder: Path, rows: int, seed: int) -> pd.DataFrame:
    """Return the root mean square errors of both methods, for new ads and for old ones."""
    ads = write_project(folder, rows, seed)
    run_night(load_settings(folder / "gme.yml"), LAST_DAY)
    rate = ads.clicked.sum() / ads.shown.sum()
    smoothed = [(ads.clicked + prior * rate) / (ads.shown + prior) for prior in PRIOR_IMPRESSIONS]
    estimates = {
        "gme": read_current(folder / "warehouse").to_pandas().set_index("ad_id").click_rate,
        "counters": min(smoothed, key=lambda estimate: ((estimate - ads.truth) ** 2).mean()),
    }
    squares = pd.DataFrame(estimates).sub(ads.truth, axis=0) ** 2
    return squares.groupby((ads.shown > THRESHOLD).map({False: "new", True: "old"})).mean() ** 0.5


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=8_000_000)
    parser.add_argument("--seeds", type=int, default=3)
    arguments = parser.parse_args()
    share_cores()
    found = []
    for seed in range(arguments.seeds):
        with tempfile.TemporaryDirectory() as scratch:
            found.append(errors(Path(scratch), arguments.rows, seed))
    means = pd.concat(found).groupby(level=0).mean()
    print(means.assign(ratio=means.gme / means.counters).to_markdown(floatfmt=".5f"))
