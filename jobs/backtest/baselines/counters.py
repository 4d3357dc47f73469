"""Click counters for each feature of an impression. They are a baseline themselves, and the trees' input."""

import numpy as np
import pyarrow as pa

from gme_core.metrics import smoothed_rate
from gme_pipeline.jobs.backtest.baselines.keys import KeyIndex, cross_keys, hash_column
from gme_pipeline.jobs.features.shown import hours
from gme_pipeline.schemas import Settings

PRIOR_CLICKS = 3  # smooths the trees' click rates; they also get the counts, to tell how reliable a rate is
RECENT_HOURS = 6  # the half-life of the recent counts, or the time between refreshes if that is longer
# The columns of `Counter.counts`. The recent counts have been decayed up to the hour in DECAYED_UNTIL.
IMPRESSIONS, CLICKS, RECENT_IMPRESSIONS, RECENT_CLICKS, DECAYED_UNTIL, FIRST_HOUR = range(6)
# The first columns of `Counters.features`.
OVERALL_RATE, AD_IMPRESSIONS, AD_CLICKS, AD_AGE_HOURS = range(4)


def shrunk_rate(impressions: np.ndarray, clicks: np.ndarray, overall: np.ndarray, prior_clicks: float) -> np.ndarray:
    """Return the click rates, shrunk toward the `overall` rate by a prior that weighs as much as `prior_clicks`."""
    weight = prior_clicks / np.minimum(overall, 1 - overall)
    return (clicks + weight * overall) / (impressions + weight)


class Counter:
    """Total and recent counts of impressions and clicks, by key. Times are in hours since the Unix epoch.

    A key is a hashed feature value, and its slot is its row in `counts`.
    """

    def __init__(self, half_life: float) -> None:
        self.slots = KeyIndex()
        self.half_life = half_life
        self.counts = np.zeros((0, 6))

    def look_up(self, keys: np.ndarray, now: float) -> tuple[np.ndarray, np.ndarray]:
        """Return the keys' slots, and a copy of their counts with the recent ones decayed up to `now`."""
        slots = self.slots(keys)
        if len(self.slots.known) > len(self.counts):
            added_rows = len(self.slots.known) // 2 + len(keys)  # with room to spare, so that growing is rare
            self.counts = np.pad(self.counts, ((0, added_rows), (0, 0)))
        counts = self.counts[slots]
        decay = 0.5 ** (np.maximum(now - counts[:, DECAYED_UNTIL, None], 0) / self.half_life)
        counts[:, RECENT_IMPRESSIONS : RECENT_CLICKS + 1] *= decay
        return slots, counts

    def add(self, keys: np.ndarray, label: np.ndarray, hour: np.ndarray) -> None:
        """Count these impressions, which are in order of time."""
        now = hour.max()
        slots, counts = self.look_up(keys, now)
        counts[:, DECAYED_UNTIL] = np.maximum(now, counts[:, DECAYED_UNTIL])
        counts[:, FIRST_HOUR] = np.where(counts[:, IMPRESSIONS] > 0, counts[:, FIRST_HOUR], hour)
        self.counts[slots[::-1]] = counts[::-1]  # reversed, so that a key's earliest row sets its FIRST_HOUR
        recency = 0.5 ** ((counts[:, DECAYED_UNTIL] - now) / self.half_life)  # under 1 for rows that come late
        increments = {
            IMPRESSIONS: np.ones(len(label)),
            CLICKS: label,
            RECENT_IMPRESSIONS: recency,
            RECENT_CLICKS: recency * label,
        }
        for column, values in increments.items():
            np.add.at(self.counts[:, column], slots, values)


class Counters:
    """A counter for all traffic, for the ad and for each feature.

    Further counters cross the user with each of the ad's attributes and of the log's features.
    """

    def __init__(self, settings: Settings, period_hours: float) -> None:
        features = settings.ads.embedded_attributes | settings.context_features
        categories = [name for name, feature in settings.impressions.features.items() if feature.type == "category"]
        guessed_user = next((name for name in categories if "user" in name.lower()), None)
        user = settings.users.id if settings.users else guessed_user
        others = [name for name in (*settings.ads.embedded_attributes, *settings.impressions.features) if name != user]
        # A family is the columns that one counter is keyed by. The empty one counts all traffic.
        families = [(), ("ad_id",), *((name,) for name in features), *((user, name) for name in others if user)]
        self.counters = {family: Counter(max(RECENT_HOURS, period_hours)) for family in families}
        self.numbers = [name for name, feature in features.items() if feature.type == "number"]

    def features(self, rows: pa.Table, now: float) -> np.ndarray:
        """Return the overall click rate, the ad's impressions, clicks and age in hours, and then the other features.

        Those are each counter's total and recent click rate, each feature counter's impressions, and the raw numbers.
        """
        all_traffic, ad, *rest = (counter.look_up(keys, now)[1] for counter, keys in self._keys_by_counter(rows))
        rate = smoothed_rate(all_traffic[:, CLICKS], all_traffic[:, IMPRESSIONS])
        age_hours = np.where(ad[:, IMPRESSIONS] > 0, now - ad[:, FIRST_HOUR], 0)
        columns = [rate, ad[:, IMPRESSIONS], ad[:, CLICKS], age_hours]
        for counts in (all_traffic, ad, *rest):
            for impressions, clicks in ((IMPRESSIONS, CLICKS), (RECENT_IMPRESSIONS, RECENT_CLICKS)):
                columns.append(shrunk_rate(counts[:, impressions], counts[:, clicks], rate, PRIOR_CLICKS))
        columns += [counts[:, IMPRESSIONS] for counts in rest]
        columns += [rows[name].to_numpy() for name in self.numbers]
        return np.stack(columns, axis=1, dtype=np.float32)

    def observe(self, rows: pa.Table) -> None:
        for counter, keys in self._keys_by_counter(rows):
            counter.add(keys, rows["label"].to_numpy(), hours(rows))

    def _keys_by_counter(self, rows: pa.Table) -> list[tuple[Counter, np.ndarray]]:
        keys = {name: hash_column(rows[name]) for name in {name for family in self.counters for name in family}}
        return [
            (counter, cross_keys([keys[name] for name in family], len(rows)))
            for family, counter in self.counters.items()
        ]
