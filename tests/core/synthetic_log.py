"""A synthetic click log with a planted signal, as tensors."""

from dataclasses import dataclass

import numpy as np
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder

from gme_core import Ads, Field, Layout, Rows, TrainingData, scores

BRANDS, TAGS, PLACES = 12, 30, 4


@dataclass
class Log:
    data: TrainingData
    new: torch.Tensor  # ads that training never sees a row of
    rows: Rows  # theirs, with `ad` indexing `new`
    truth: torch.Tensor  # the true probability of each of those rows

    def score(self, model, vectors=None, keep=slice(None)):
        vectors = model.generate(self.data.ads, self.new) if vectors is None else vectors
        rows = self.rows[keep]
        attributes = self.data.ads.attributes[self.new]
        predicted = model.predict(vectors[rows.ad], attributes[rows.ad], rows.context)
        return scores(rows.label.numpy(), predicted.numpy())

    def logistic_regression(self):
        """The scores of scikit-learn on brand, first tag and place, fitted to all that training sees."""
        seen, attributes = self.data.tasks, self.data.ads.attributes[:, :2]
        model = make_pipeline(OneHotEncoder(), LogisticRegression())
        model.fit(np.c_[attributes[seen.ad], seen.context[:, 1]], seen.label)
        predicted = model.predict_proba(np.c_[attributes[self.new][self.rows.ad], self.rows.context[:, 1]])
        return scores(self.rows.label.numpy(), predicted[:, 1])


def make_log(
    old=120,
    young=0,
    new=60,
    rows_per_ad=100,
    new_rows=100,
    base=-1.0,
    users=50,
    signal=1.0,
    quality=0.4,
    young_shift=0.0,
    negative_rate=1.0,
    seed=0,
):
    """Clicks follow the ad's brand and tags, its own quality, the user, and the brand's fit to the place."""
    random = np.random.default_rng(seed)
    count = old + young + new
    brand, tags = random.integers(BRANDS, size=count), random.integers(TAGS, size=(count, 2))
    logit = signal * (random.normal(size=BRANDS)[brand] + 0.3 * random.normal(size=TAGS)[tags[:, 0]])
    logit += base + quality * random.normal(size=count) + young_shift * (np.arange(count) >= old)
    eagerness, fit = 0.5 * random.normal(size=users), 0.4 * signal * random.normal(size=(BRANDS, PLACES))

    sizes = np.repeat([rows_per_ad, 2 * rows_per_ad // 3, new_rows], [old, young, new])
    ad = np.repeat(np.arange(count), sizes)
    user, place = random.integers(users, size=len(ad)), random.integers(PLACES, size=len(ad))
    truth = torch.tensor(logit[ad] + eagerness[user] + fit[brand[ad], place]).sigmoid().float()
    label = (torch.tensor(random.random(len(ad))) < truth).float()
    rows = Rows(torch.tensor(ad), torch.tensor(np.c_[user, place] + 3, dtype=torch.int32), label)

    second_tag = np.where((tags[:, 1] != tags[:, 0]) & (tags[:, 1] % 2 == 0), tags[:, 1] + 3, 0)
    attributes = torch.tensor(np.c_[brand + 3, tags[:, 0] + 3, second_tag], dtype=torch.int32)
    shared = 2 * (brand[:, None] == brand[:old]) + (tags[:, None, 0] == tags[:old, 0])
    shared[np.arange(old), np.arange(old)] = 0
    best = np.argsort(-shared, axis=1, kind="stable")[:, :5]
    neighbors = torch.tensor(np.where(np.take_along_axis(shared, best, 1) > 0, best, -1), dtype=torch.int32)
    slot = torch.where(torch.arange(count) < old, torch.arange(count), -1)

    seen, future = rows[rows.ad < old + young], rows.ad >= old + young
    kept = seen[(seen.ad < old) & ((seen.label > 0) | torch.tensor(random.random(len(seen)) < negative_rate))]
    data = TrainingData(
        Layout(
            (Field("brand", BRANDS + 3), Field("tags", TAGS + 3, 2)),
            (Field("user", users + 3), Field("place", PLACES + 3)),
        ),
        Ads(attributes, neighbors, slot),
        impressions=seen.ad.bincount(minlength=count),
        clicks=seen.ad[seen.label > 0].bincount(minlength=count),
        shards=[lambda: kept[0::2], lambda: kept[1::2]],
        tasks=seen,
        negative_rate=negative_rate,
    )
    later = rows[future]
    return Log(
        data,
        torch.arange(old + young, count),
        Rows(later.ad - old - young, later.context, later.label),
        truth[future],
    )
