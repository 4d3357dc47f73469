"""A synthetic log of any size, with a known click rate for every ad.

The attributes have the same values at every size.
"""

import json
from datetime import timedelta
from pathlib import Path

import numpy as np
import pandas as pd
from pipeline_runs import LAST_DAY
from scipy.special import expit

DAYS = 10  # of the first night. The following night has one more.
FILES_PER_DAY = 8
FIRST_DAY = LAST_DAY - timedelta(days=DAYS - 1)
INTERESTS = 8
# Each attribute's number of values, and the standard deviation of their effects on the logit.
ATTRIBUTES = {"format": (12, 0.15), "category": (800, 0.3), "advertiser": (30_000, 0.35)}
OWN_DEVIATION = 0.35
BASE_LOGIT = -3.9
SETTINGS = {
    "impressions": {
        "path": "logs/{ds}",
        "ad_id": "ad_id",
        "time": "ts",
        "label": "click",
        "event_id": "impression_id",
        "features": dict.fromkeys(("user_id", "position", "device"), "category"),
    },
    "ads": {"path": "ads.parquet", "created": "created_at", "attributes": dict.fromkeys(ATTRIBUTES, "category")},
    "users": {"path": "users.parquet", "id": "user_id", "features": {"age": "category", "interest": "category"}},
}


class LargeLog:
    """Half of the ads exist on the first day, and the others begin evenly over the days."""

    def __init__(self, ad_count: int, user_count: int) -> None:
        random = self.random = np.random.default_rng(0)
        effects = {name: random.normal(0, deviation, values) for name, (values, deviation) in ATTRIBUTES.items()}
        self.launch_day = np.maximum(random.integers(-DAYS, DAYS + 1, size=ad_count), 0)
        self.budget = random.lognormal(0, 1.5, ad_count)
        self.appeal = BASE_LOGIT + random.normal(0, OWN_DEVIATION, ad_count)
        self.ads = pd.DataFrame({"ad_id": range(ad_count), "created_at": np.datetime64(FIRST_DAY) + self.launch_day})
        for name, effect in effects.items():
            popularity = 1 / np.arange(5, len(effect) + 5)
            self.ads[name] = random.choice(len(effect), ad_count, p=popularity / popularity.sum())
            self.appeal += effect[self.ads[name]]
        self.topic = self.ads["category"].to_numpy() % INTERESTS
        self.interest = random.integers(INTERESTS, size=user_count)
        age = random.integers(4, size=user_count)
        self.eagerness = random.normal(0, 0.3, user_count) + 0.15 * (1.5 - age)
        self.users = pd.DataFrame({"user_id": range(user_count), "age": age, "interest": self.interest})

    def contexts(self, ad: np.ndarray) -> tuple[dict[str, np.ndarray], np.ndarray]:
        """Draw a context for each of these ads. Return its columns, and what it adds to the logit."""
        user = (len(self.users) * self.random.random(len(ad)) ** 2).astype(int)
        position = self.random.integers(1, 5, size=len(ad))
        device = self.random.integers(3, size=len(ad))
        is_interested = self.interest[user] == self.topic[ad]
        effect = self.eagerness[user] + 0.7 * is_interested - 0.2 * (position - 1) + 0.1 * device
        return {"user_id": user, "position": position, "device": device}, effect

    def true_rates(self) -> np.ndarray:
        """Return each ad's click rate, averaged over the contexts."""
        _, effects = self.contexts(self.random.integers(len(self.ads), size=100_000))
        grid = np.linspace(self.appeal.min(), self.appeal.max(), 500)
        return np.interp(self.appeal, grid, [expit(appeal + effects).mean() for appeal in grid])

    def write(self, folder: Path, impressions: int) -> None:
        """Write a project whose first `DAYS` days have this many impressions, and each ad's truth beside it."""
        folder.mkdir(parents=True)
        self.ads.to_parquet(folder / "ads.parquet")
        self.users.to_parquet(folder / "users.parquet")
        (folder / "gme.yml").write_text(json.dumps(SETTINGS))
        rows = impressions // DAYS // FILES_PER_DAY
        seconds = 86_400 // FILES_PER_DAY
        shown = np.zeros(len(self.ads))
        clicked = np.zeros(len(self.ads))
        for number in range((DAYS + 1) * FILES_PER_DAY):
            day, part = divmod(number, FILES_PER_DAY)
            share = self.budget * (self.launch_day <= day)
            ad = self.random.choice(len(share), rows, p=share / share.sum())
            context, effect = self.contexts(ad)
            click = self.random.random(rows) < expit(self.appeal[ad] + effect)
            times = np.datetime64(FIRST_DAY, "s") + number * seconds + np.sort(self.random.integers(seconds, size=rows))
            log = pd.DataFrame({"impression_id": np.arange(rows) + number * rows, "ts": times, "ad_id": ad, **context})
            day_folder = folder / f"logs/{FIRST_DAY + timedelta(days=day)}"
            day_folder.mkdir(parents=True, exist_ok=True)
            log.assign(click=click).to_parquet(day_folder / f"{part}.parquet", coerce_timestamps="us")
            shown += np.bincount(ad, minlength=len(shown))
            clicked += np.bincount(ad, click, len(shown))
        truth = pd.DataFrame({"truth": self.true_rates(), "shown": shown, "clicked": clicked})
        truth.set_axis(truth.index.astype(str)).to_parquet(folder / "truth.parquet")
