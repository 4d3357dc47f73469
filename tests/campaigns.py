"""A synthetic log whose ads are born during the day, in campaigns that decide their click rate."""

import numpy as np
import pandas as pd
from project import Project
from scipy.special import expit

START = pd.Timestamp("2024-03-01", tz="UTC")


def campaign_log(days=6, seed=0):
    random, count = np.random.default_rng(seed), days * 60
    campaign = np.arange(count) // 5
    ads = pd.DataFrame({"ad": [f"a{n}" for n in range(count)], "campaign": [f"<b>{n}" for n in campaign]})
    ads["created"] = START + pd.to_timedelta(campaign * 2, "h")
    logit = -1.5 + random.normal(0, 0.8, count)[campaign] + random.normal(0, 0.2, count)
    ad = random.integers(count, size=count * 80)
    slot = random.integers(3, size=len(ad))
    truth = expit(logit[ad] + 0.4 * (slot - 1))
    times = ads.created.array[ad] + pd.to_timedelta(random.integers(8 * 3600, size=len(ad)), "s")
    columns = {"ad": ads.ad.array[ad], "ts": times, "slot": slot, "truth": truth}
    return ads, pd.DataFrame({**columns, "click": (random.random(len(ad)) < truth).astype(int)})


def campaign_project(folder, ads, log):
    given = {
        "impressions": {
            "path": "log.parquet",
            "ad_id": "ad",
            "time": "ts",
            "label": "click",
            "features": {"slot": "category"},
        },
        "ads": {"path": "ads.parquet", "created": "created", "attributes": {"campaign": "category"}},
        "split": {"threshold": 70},
        "model": {"generator": "gme-r"},
    }
    project = Project(folder, given)
    for name, frame in (("ads", ads), ("log", log)):
        frame.to_parquet(project.folder / f"{name}.parquet", coerce_timestamps="us")
    return project
