"""A seeded, synthetic ad server. Nothing in it is real.

Ads launch every day, get very unequal traffic and fade. Whether an impression is clicked depends on the
ad's attributes, on a quality of its own that no attribute shows, on the user's interest and on the position.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from datetime import date, timedelta

import numpy as np
import pandas as pd
from scipy.special import expit

# The products of each category. An ad's title is a pitch and a product, such as "cheap boots".
GOODS = {
    "shoes": ["boots", "sneakers", "sandals", "loafers"],
    "travel": ["flights", "hotels", "cruises", "tours"],
    "games": ["puzzles", "consoles", "racers", "quests"],
    "food": ["pizza", "coffee", "snacks", "noodles"],
    "home": ["lamps", "sofas", "rugs", "kettles"],
    "sport": ["bikes", "rackets", "tents", "weights"],
    "money": ["loans", "cards", "savings", "insurance"],
    "audio": ["speakers", "earbuds", "records", "radios"],
}
GOODS_PER_CATEGORY = 4
PITCHES = ["cheap", "new", "classic", "premium", "handy", "local", "bright", "quiet", "tough", "tiny"]
TAGS = ["sale", "video", "free-shipping", "seasonal", "gift", "app"]
BRANDS = 48
BASE_LOGIT = -3.35  # a click rate of 3.4%
MEAN_LOG_PRICE = 3.3
FADE_DAYS = 12  # an ad's traffic falls by a factor of e in this time


@dataclass(frozen=True)
class Size:
    days: int = 14
    daily_impressions: int = 25_000
    first_ads: int = 400  # the ads that exist when the log starts
    daily_ads: int = 60  # the ads that launch each day
    users: int = 4_000


class AdServer:
    """Synthetic ads and users, and the impressions that they make.

    For each ad, `launch` is the number of its first day in the catalog, `appeal` its term in the logit, and `budget`
    its relative traffic. For each user, `interest` is a category, and `eagerness` the user's term in the logit.
    """

    def __init__(self, last_day: date, size: Size) -> None:
        self.size = size
        self.random = np.random.default_rng(0)
        self.first_day = last_day - timedelta(days=size.days - 1)
        random = self.random
        ad_count = size.first_ads + size.daily_ads * size.days
        self.launch = np.concatenate([np.zeros(size.first_ads, int), np.arange(size.days).repeat(size.daily_ads)])
        popularity = 1 / np.arange(3, BRANDS + 3)
        brand = random.choice(BRANDS, ad_count, p=popularity / popularity.sum())
        # Each brand has a main category, which most of its ads are in.
        is_brands_category = random.random(ad_count) < 0.8
        self.category = np.where(is_brands_category, brand, random.integers(BRANDS, size=ad_count)) % len(GOODS)
        good = random.integers(GOODS_PER_CATEGORY, size=ad_count)
        pitch = random.integers(len(PITCHES), size=ad_count)
        tags = random.random((ad_count, len(TAGS))) < 0.25
        price = random.lognormal(MEAN_LOG_PRICE, 0.8, ad_count)
        self.appeal = (
            random.normal(0, 0.45, BRANDS)[brand]
            + random.normal(0, 0.3, (len(GOODS), GOODS_PER_CATEGORY))[self.category, good]
            + random.normal(0, 0.15, len(PITCHES))[pitch]
            + tags @ np.linspace(0.3, -0.3, len(TAGS))
            - 0.2 * (np.log(price) - MEAN_LOG_PRICE)
            + random.normal(0, 0.55, ad_count)  # the ad's own quality
        )
        self.budget = random.lognormal(0, 1.3, ad_count)
        categories = np.array(list(GOODS))
        self.ads = pd.DataFrame(
            {
                "ad_id": [f"ad-{number:05}" for number in range(ad_count)],
                "created_at": np.datetime64(self.first_day) + self.launch,
                "brand": [f"brand-{number:02}" for number in brand],
                "category": categories[self.category],
                "title": np.array(PITCHES)[pitch] + " " + np.array(list(GOODS.values()))[self.category, good],
                "tags": ["|".join(np.array(TAGS)[has_tag]) for has_tag in tags],
                "price": price.round(2),
            }
        )
        self.interest = random.integers(len(GOODS), size=size.users)
        age_group = random.integers(4, size=size.users)
        self.eagerness = random.normal(0, 0.3, size.users) + 0.15 * (1.5 - age_group)  # younger users click more
        self.users = pd.DataFrame(
            {
                "user_id": [f"user-{number:05}" for number in range(size.users)],
                "age": np.array(["18-24", "25-34", "35-54", "55+"])[age_group],
                "interest": categories[self.interest],
            }
        )

    def lift(self, ad: np.ndarray, user: np.ndarray, position: np.ndarray, is_phone: np.ndarray) -> np.ndarray:
        """Return what each impression's user, position and device add to its logit."""
        interest_bonus = 0.9 * (self.interest[user] == self.category[ad])
        return self.eagerness[user] + interest_bonus - 0.2 * (position - 1) + 0.15 * is_phone

    def days(self) -> Iterator[tuple[date, pd.DataFrame]]:
        """Yield each day with its impressions."""
        random = self.random
        rows = self.size.daily_impressions
        for number in range(self.size.days):
            day = self.first_day + timedelta(days=number)
            age_days = number - self.launch
            # An ad is first shown on the day after its launch, except for those of the log's first day.
            is_running = (age_days > 0) | (self.launch == 0)
            traffic = self.budget * np.exp(-age_days / FADE_DAYS) * is_running
            ad = random.choice(len(traffic), rows, p=traffic / traffic.sum())
            user = (self.size.users * random.random(rows) ** 2).astype(int)  # the square makes a few users very active
            position = random.integers(1, 5, size=rows)
            is_phone = random.random(rows) < 0.7
            logit = BASE_LOGIT + self.appeal[ad] + self.lift(ad, user, position, is_phone)
            log = {
                "impression_id": np.arange(rows) + number * rows,
                "ts": np.datetime64(day, "s") + np.sort(random.integers(86_400, size=rows)),
                "ad_id": self.ads["ad_id"].to_numpy()[ad],
                "user_id": self.users["user_id"].to_numpy()[user],
                "position": position,
                "device": np.where(is_phone, "phone", "desktop"),
                "click": (random.random(rows) < expit(logit)).astype(int),
            }
            yield day, pd.DataFrame(log)
