"""Write the synthetic files of the tutorial into the working folder: hourly impressions and clicks, and daily catalogs.

The log holds the score of a LightGBM ranker that is retrained each night, as a team's own ranker would be.
Ads start at any hour in campaigns of four, and last for about a day.
"""

from pathlib import Path

import lightgbm
import numpy as np
import pandas as pd
from scipy.special import expit

START = pd.Timestamp("2024-03-01")
DAYS, DAILY_ADS, IMPRESSIONS_PER_AD = 7, 80, 150
RANKER_FEATURES = ["category", "position", "device"]
random = np.random.default_rng(0)


def make_ads() -> pd.DataFrame:
    count = DAYS * DAILY_ADS
    campaign = np.arange(count) // 4
    category = random.integers(8, size=count)[campaign]
    appeal = random.normal(0, 0.4, 8)[category] + random.normal(0, 0.5, count)[campaign] + random.normal(0, 0.3, count)
    return pd.DataFrame(
        {
            "ad_id": [f"ad-{number}" for number in range(count)],
            "created_at": START + pd.to_timedelta(campaign * 4 * 86_400 // DAILY_ADS, "s"),
            "campaign": [f"campaign-{number}" for number in campaign],
            "category": [f"category-{number}" for number in category],
            "appeal": appeal,
        }
    )


def make_log(ads: pd.DataFrame) -> pd.DataFrame:
    log = ads.sample(len(ads) * IMPRESSIONS_PER_AD, replace=True, random_state=0, ignore_index=True)
    log["impression_id"] = [f"i{number}" for number in log.index]
    log["ts"] = log.created_at + pd.to_timedelta(random.exponential(10 * 3600, len(log)).round(), "s")
    log["position"] = random.integers(1, 5, len(log))
    log["device"] = random.choice(["phone", "desktop"], len(log))
    logit = -2.5 + log.appeal - 0.2 * log.position + 0.3 * (log.device == "phone")
    log["click"] = random.random(len(log)) < expit(logit)
    log["clicked_at"] = log.ts + pd.to_timedelta(random.exponential(120, len(log)).round(), "s")
    return log[log.ts < START + pd.Timedelta(days=DAYS)].sort_values("ts")


def score_nightly(log: pd.DataFrame) -> pd.Series:
    """Return each impression's probability from a ranker that knew only the days before. The first day has none."""
    features = log[RANKER_FEATURES].astype("category")
    day = log.ts.dt.floor("D")
    scores = pd.Series(np.nan, log.index)
    for today in day.unique()[1:]:
        ranker = lightgbm.LGBMClassifier(n_estimators=40, num_leaves=8, verbose=-1)
        ranker.fit(features[day < today], log.click[day < today])
        scores[day == today] = ranker.predict_proba(features[day == today])[:, 1]
    return scores.round(5)


def write_hourly(rows: pd.DataFrame, time: str, folder: str) -> None:
    for hour, of_hour in rows.groupby(rows[time].dt.floor("h")):
        path = Path(folder, f"{hour:%F}", f"{hour:%H}.csv.gz")
        path.parent.mkdir(parents=True, exist_ok=True)
        of_hour.to_csv(path, index=False)


if __name__ == "__main__":
    ads = make_ads()
    log = make_log(ads)
    log["pctr"] = score_nightly(log)
    write_hourly(log[["impression_id", "ts", "ad_id", "position", "device", "pctr"]], "ts", "impressions")
    write_hourly(log.loc[log.click, ["impression_id", "clicked_at"]], "clicked_at", "clicks")
    Path("ads").mkdir(exist_ok=True)
    for day in pd.date_range(START, periods=DAYS):
        listed = ads[ads.created_at < day + pd.Timedelta(days=1)]
        listed.drop(columns="appeal").to_csv(f"ads/{day:%F}.csv", index=False)
