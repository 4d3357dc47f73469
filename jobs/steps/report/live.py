"""Scoring a day's impressions of new ads with the vectors that were published the night before."""

from dataclasses import asdict, dataclass

import numpy as np
import pyarrow as pa
import torch

from gme_core import intervals, scores
from gme_core.metrics import mean_interval, row_losses
from gme_pipeline.jobs.features.shown import own_day, shown_rows
from gme_pipeline.jobs.models.loaded import LoadedModel
from gme_pipeline.jobs.models.tensors import attributes_of, numbered
from gme_pipeline.jobs.runtime.night import Night
from gme_pipeline.schemas.tables import METRICS

MOST_ROWS = 1_000_000  # of a busier day, a uniform sample is measured
BUCKETS = {"all": (0, np.inf), "0": (0, 0), "1-19": (1, 19), "20-99": (20, 99), "100+": (100, np.inf)}
RELIABILITY_BINS = 10


@dataclass(frozen=True)
class Outcomes:
    """By row: its ad, its label, and its click probability under our vectors and under each baseline's."""

    ad: np.ndarray
    label: np.ndarray
    probabilities: dict[str, np.ndarray]


def replay_day(night: Night, eve: Night, model: LoadedModel, published: pa.Table) -> Outcomes | None:
    """`ad` indexes `published`. None if none of those ads was shown.

    Ads and users are as the night before, `eve`, knew them: tonight's may already reflect the day's clicks.
    """
    ids = published["ad_id"].combine_chunks()
    attributes = attributes_of(eve, model.vocabulary, ids)
    vectors = {
        "published": model.vectors_in(published),
        "mean-vector": model.core.baseline_vectors("mean", len(ids)),
        "random": model.core.baseline_vectors("random", len(ids)),
    }
    parts = []
    for rows in shown_rows(eve, own_day(night), numbered(ids), MOST_ROWS):
        ad, context = torch.tensor(rows["_row"].to_numpy()), model.context(rows)
        predicted = [model.core.predict(each[ad], attributes[ad], context).numpy() for each in vectors.values()]
        parts.append([ad.numpy(), rows["label"].to_numpy(), *predicted])
    if not parts:
        return None
    ads, label, *probabilities = map(np.concatenate, zip(*parts, strict=True))
    return Outcomes(ads, label, dict(zip(vectors, probabilities, strict=True)))


def metric_rows(outcomes: Outcomes, impressions: np.ndarray, model_version: str) -> pa.Table:
    """`impressions`: each ad's count the night before."""
    found = []
    for bucket, (fewest, most) in BUCKETS.items():
        inside = ((fewest <= impressions) & (impressions <= most))[outcomes.ad]
        ad, label = outcomes.ad[inside], outcomes.label[inside]
        size = {"ads": len(np.unique(ad)), "impressions": len(ad), "clicks": int(label.sum())}
        for name, everyones in outcomes.probabilities.items() if len(ad) else ():
            probability = everyones[inside]
            values, ranges = asdict(scores(label, probability)), intervals(label, probability, ad)
            if name != "published":
                gains = row_losses(label, probability) - row_losses(label, outcomes.probabilities["published"][inside])
                values["logloss_gain"], ranges["logloss_gain"] = gains.mean(), mean_interval(gains, ad)
            for metric, value in values.items():
                low, high = ranges[metric] or (None, None)
                figure = {"metric": metric, "value": value, "low": low, "high": high}
                found.append({"vectors": name, "bucket": bucket, **figure, **size, "model_version": model_version})
    return pa.Table.from_pylist(found, METRICS.arrow_schema)


def reliability(outcomes: Outcomes) -> list[tuple[float, float]]:
    """The predicted and the seen click rate, in equal groups of rising prediction."""
    probability = outcomes.probabilities["published"]
    groups = np.array_split(probability.argsort(kind="stable"), min(RELIABILITY_BINS, len(probability)))
    return [(float(probability[rows].mean()), float(outcomes.label[rows].mean())) for rows in groups]
