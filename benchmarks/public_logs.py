"""Turns a public download into the files that the benchmarks read, in the folder that `GME_DATA` names.

public_logs.py kuairand KuaiRand-Pure/data       from https://kuairand.com
public_logs.py upworthy exploratory-packages.csv from https://osf.io/jd64p
"""

import os
import sys
from pathlib import Path

import numpy as np
import pandas as pd

KUAIRAND_START = "2022-04-24 15:05:41"
UPWORTHY_DAYS = "2014-08-01", "2014-10-31"
# The archive has only totals. One impression in so many is drawn, at a time within so many hours of the test's start.
ONE_IN, TEST_HOURS = 10, 6


def kuairand(download: Path) -> dict[str, pd.DataFrame]:
    log = pd.read_csv(download / "log_standard_4_22_to_5_08_pure.csv")
    log["time"] = pd.to_datetime(log.time_ms, unit="ms")
    log = log[log.time >= KUAIRAND_START].sort_values("time", kind="stable")
    return {
        "log": log[["video_id", "time", "is_click", "user_id", "tab"]],
        "videos": pd.read_csv(download / "video_features_basic_pure.csv", dtype={"tag": str}),
        "users": pd.read_csv(download / "user_features_pure.csv"),
    }


def upworthy(download: Path) -> dict[str, pd.DataFrame]:
    ads = pd.read_csv(download, index_col=0, dtype={"clickability_test_id": str, "eyecatcher_id": str})
    ads = ads.rename(columns={"clickability_test_id": "test_id", "eyecatcher_id": "image_id"})
    ads["ad_id"] = ads.index.astype(str)
    # A test's ID is a MongoDB object ID, whose first eight digits are its time of creation.
    ads["created"] = pd.to_datetime(ads.test_id.str[:8].apply(int, base=16), unit="s")
    ads = ads[ads.created.dt.floor("D").between(*UPWORTHY_DAYS)]

    random = np.random.default_rng(0)
    shown = ads.impressions.to_numpy() // ONE_IN
    clicked = random.hypergeometric(ads.clicks, ads.impressions - ads.clicks, shown)
    log = ads[["ad_id", "created"]].iloc[np.arange(len(ads)).repeat(shown)].reset_index(drop=True)
    log["click"] = (log.groupby("ad_id").cumcount() < clicked.repeat(shown)).astype("int8")
    log["time"] = log.created + pd.to_timedelta(random.integers(TEST_HOURS * 3600, size=len(log)), unit="s")
    return {
        "ads": ads[["ad_id", "created", "test_id", "image_id", "headline"]],
        "totals": ads[["ad_id", "created", "impressions", "clicks"]],
        "log": log.sort_values("time", kind="stable")[["ad_id", "time", "click"]],
    }


def convert(name: str, download: Path, data: Path) -> None:
    tables = {"kuairand": kuairand, "upworthy": upworthy}[name](download)
    (data / name).mkdir(parents=True, exist_ok=True)
    for table, rows in tables.items():
        rows.to_parquet(data / name / f"{table}.parquet", index=False, coerce_timestamps="ms")


if __name__ == "__main__":
    convert(sys.argv[1], Path(sys.argv[2]), Path(os.environ["GME_DATA"]))
