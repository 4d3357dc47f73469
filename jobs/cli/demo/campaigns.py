"""Synthetic campaigns on top of the ad server's steady ads.

They start every few hours. A campaign's ads share a quality that their other attributes do not predict, do best in
their first hours and are over in about a day.
"""

import numpy as np
import pandas as pd
from scipy.special import expit

from gme_pipeline.jobs.cli.demo.synthetic import BASE_LOGIT, AdServer

DAILY_CAMPAIGNS = 6
ADS_PER_CAMPAIGN = 5
IMPRESSIONS_PER_AD = 140
MEAN_AGE_HOURS = 8  # of an ad at its impressions
NOVELTY_HOURS = 4  # a new ad's bonus falls by a factor of e in this time


def campaigns(server: AdServer) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Return the campaigns' ads and their impressions."""
    random = np.random.default_rng(1)
    campaign_count = server.size.days * DAILY_CAMPAIGNS
    campaign = np.arange(campaign_count).repeat(ADS_PER_CAMPAIGN)  # the campaign of each ad
    # All ads of a campaign copy the attributes of one steady ad.
    template = random.integers(len(server.ads), size=campaign_count).repeat(ADS_PER_CAMPAIGN)
    ads = server.ads.iloc[template].assign(
        ad_id=[f"ad-c{number:04}" for number in range(len(campaign))],
        created_at=pd.Timestamp(server.first_day) + pd.to_timedelta(campaign * 24 / DAILY_CAMPAIGNS, "h"),
        campaign=[f"flash-{number:03}" for number in campaign],
    )
    campaign_quality = random.normal(0, 0.6, campaign_count)[campaign]
    ad_quality = random.normal(0, 0.2, len(campaign))
    appeal = server.appeal[template] + campaign_quality + ad_quality

    # From here on, each array has an entry for each impression.
    ad = random.integers(len(ads), size=len(ads) * IMPRESSIONS_PER_AD)
    age_hours = random.exponential(MEAN_AGE_HOURS, len(ad))
    user = random.integers(server.size.users, size=len(ad))
    position = random.integers(1, 5, size=len(ad))
    is_phone = random.random(len(ad)) < 0.7
    novelty = 0.6 * np.exp(-age_hours / NOVELTY_HOURS)
    logit = BASE_LOGIT + appeal[ad] + novelty + server.lift(template[ad], user, position, is_phone)
    log = {
        "impression_id": [f"c{number}" for number in range(len(ad))],
        "ts": ads["created_at"].to_numpy()[ad] + (age_hours * 3600).astype("timedelta64[s]"),
        "ad_id": ads["ad_id"].to_numpy()[ad],
        "user_id": server.users["user_id"].to_numpy()[user],
        "position": position,
        "device": np.where(is_phone, "phone", "desktop"),
        "click": (random.random(len(ad)) < expit(logit)).astype(int),
    }
    return ads, pd.DataFrame(log)
