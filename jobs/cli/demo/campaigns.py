"""Synthetic campaigns on top of the ad server's steady ads.

They start at any hour. Their ads share a click rate that no attribute foretells, do best in their first hours and are
over in about a day.
"""

import numpy as np
import pandas as pd
from scipy.special import expit

from gme_pipeline.jobs.cli.demo.synthetic import BASE_LOGIT, AdServer

DAILY_CAMPAIGNS, ADS_EACH, IMPRESSIONS_EACH = 6, 5, 140
MEAN_AGE_HOURS, NOVELTY_HOURS = 8, 4


def campaigns(server: AdServer) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Their ads and their impressions."""
    random, count = np.random.default_rng(1), server.size.days * DAILY_CAMPAIGNS
    campaign, like = np.arange(count).repeat(ADS_EACH), random.integers(len(server.ads), size=count).repeat(ADS_EACH)
    ads = server.ads.iloc[like].assign(
        ad_id=[f"ad-c{number:04}" for number in range(len(campaign))],
        created_at=pd.Timestamp(server.first_day) + pd.to_timedelta(campaign * 24 / DAILY_CAMPAIGNS, "h"),
        campaign=[f"flash-{number:03}" for number in campaign],
    )
    appeal = server.appeal[like] + random.normal(0, 0.6, count)[campaign] + random.normal(0, 0.2, len(campaign))
    ad = random.integers(len(ads), size=len(ads) * IMPRESSIONS_EACH)
    age, user = random.exponential(MEAN_AGE_HOURS, len(ad)), random.integers(server.size.users, size=len(ad))
    position, is_phone = random.integers(1, 5, size=len(ad)), random.random(len(ad)) < 0.7
    logit = (
        BASE_LOGIT + appeal[ad] + 0.6 * np.exp(-age / NOVELTY_HOURS) + server.lift(like[ad], user, position, is_phone)
    )
    log = {
        "impression_id": [f"c{number}" for number in range(len(ad))],
        "ts": ads["created_at"].to_numpy()[ad] + (age * 3600).astype("timedelta64[s]"),
        "ad_id": ads["ad_id"].to_numpy()[ad],
        "user_id": server.users["user_id"].to_numpy()[user],
        "position": position,
        "device": np.where(is_phone, "phone", "desktop"),
        "click": (random.random(len(ad)) < expit(logit)).astype(int),
    }
    return ads, pd.DataFrame(log)
