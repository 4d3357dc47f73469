"""Click counters, by whatever an impression has: they are a rival themselves, and the trees' input."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from gme_pipeline.jobs.features.shown import hours
from gme_pipeline.schemas import Settings

PRIOR_CLICKS = 3  # in the trees' rates; they also get the counts, to judge a rate by
RECENT_HOURS = 6  # the half-life of the recent counts, or the time between refreshes if that is longer


def keys_of(column: pa.ChunkedArray | pa.Array) -> np.ndarray:
    """A list is one key, and a number is one to two digits' precision or so."""
    if pa.types.is_list(column.type):
        column = pc.binary_join(column, " ")
    if pa.types.is_floating(column.type):
        return pd.util.hash_array(np.round(2 * np.arcsinh(100 * column.to_numpy(zero_copy_only=False))))
    encoded = pa.chunked_array(column).fill_null("").combine_chunks().dictionary_encode()
    return pd.util.hash_array(encoded.dictionary.to_numpy(zero_copy_only=False))[encoded.indices.to_numpy()]


class Slots:
    """Numbers keys as they come."""

    def __init__(self) -> None:
        self.known: dict[int, int] = {}

    def __call__(self, keys: np.ndarray) -> np.ndarray:
        distinct, inverse = np.unique(keys, return_inverse=True)
        return np.array([self.known.setdefault(key, len(self.known)) for key in distinct.tolist()], np.int64)[inverse]


class Counter:
    def __init__(self, half_life: float) -> None:
        self.slots, self.half_life = Slots(), half_life
        self.counts = np.zeros((0, 6))  # impressions, clicks, the same decayed, the hour of that, and the first hour

    def look_up(self, keys: np.ndarray, now: float) -> tuple[np.ndarray, np.ndarray]:
        slots = self.slots(keys)
        if len(self.slots.known) > len(self.counts):
            self.counts = np.pad(self.counts, ((0, len(self.slots.known) // 2 + len(keys)), (0, 0)))
        found = self.counts[slots]
        found[:, 2:4] *= 0.5 ** (np.maximum(now - found[:, 4:5], 0) / self.half_life)
        return slots, found

    def add(self, keys: np.ndarray, label: np.ndarray, hour: np.ndarray) -> None:
        slots, found = self.look_up(keys, now := hour.max())
        found[:, 4], found[:, 5] = np.maximum(now, found[:, 4]), np.where(found[:, 0] > 0, found[:, 5], hour)
        self.counts[slots[::-1]] = found[::-1]  # the earliest row of a key is written last
        recency = 0.5 ** ((found[:, 4] - now) / self.half_life)  # under 1 for rows that come late
        for column, values in enumerate((np.ones(len(label)), label, recency, recency * label)):
            np.add.at(self.counts[:, column], slots, values)


class Counters:
    """Of everything, the ad, each feature, and the user with each of the ad's attributes and the log's features."""

    def __init__(self, settings: Settings, period_hours: float) -> None:
        features = settings.ads.coded | settings.context_features
        logged = [name for name, each in settings.impressions.features.items() if each.type == "category"]
        user = settings.users.id if settings.users else next((name for name in logged if "user" in name.lower()), None)
        others = [name for name in (*settings.ads.coded, *settings.impressions.features) if name != user]
        families = [(), ("ad_id",), *((name,) for name in features), *((user, name) for name in others if user)]
        self.counters = {family: Counter(max(RECENT_HOURS, period_hours)) for family in families}
        self.numbers = [name for name, each in features.items() if each.type == "number"]

    def features(self, rows: pa.Table, now: float) -> np.ndarray:
        """The overall rate, the ad's impressions, clicks and age in hours; then each counter's figures."""
        everything, ad, *rest = (each.look_up(keys, now)[1] for each, keys in self._keyed(rows))
        rate = (everything[:, 1] + 0.5) / (everything[:, 0] + 1)
        prior = PRIOR_CLICKS / np.minimum(rate, 1 - rate)
        columns = [rate, ad[:, 0], ad[:, 1], np.where(ad[:, 0] > 0, now - ad[:, 5], 0)]
        for found in (everything, ad, *rest):
            columns += [(found[:, at + 1] + prior * rate) / (found[:, at] + prior) for at in (0, 2)]
        columns += [found[:, 0] for found in rest] + [rows[name].to_numpy() for name in self.numbers]
        return np.stack(columns, 1, dtype=np.float32)

    def observe(self, rows: pa.Table) -> None:
        for counter, keys in self._keyed(rows):
            counter.add(keys, rows["label"].to_numpy(), hours(rows))

    def _keyed(self, rows: pa.Table) -> list[tuple[Counter, np.ndarray]]:
        keys = {name: keys_of(rows[name]) for name in {name for family in self.counters for name in family}}
        nothing = np.zeros(len(rows), np.uint64)
        return [
            (counter, sum((keys[name] * np.uint64(2 * at + 1) for at, name in enumerate(family)), nothing))
            for family, counter in self.counters.items()
        ]
