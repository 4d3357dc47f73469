"""Scoring a day's impressions of new ads with the vectors that were published the night before."""

from dataclasses import asdict, dataclass

import numpy as np
import pyarrow as pa
import torch

from gme_core import intervals, scores
from gme_core.metrics import mean_interval, row_losses, smoothed_rate
from gme_core.online.keys import KeyLists
from gme_core.online.weights import FADING_VARIANCE, VARIANCE
from gme_pipeline.jobs.columns import indices_in
from gme_pipeline.jobs.features.delays import labelled_share
from gme_pipeline.jobs.features.shown import ads_of_own_day, files_of_own_day, sample_impressions
from gme_pipeline.jobs.models.loaded import LoadedModel
from gme_pipeline.jobs.models.tensors import attributes_of, positions, with_row_numbers
from gme_pipeline.jobs.runtime.night import Night
from gme_pipeline.jobs.state.offset import scores_in
from gme_pipeline.jobs.state.online import OnlineModel, ad_keys_in
from gme_pipeline.jobs.state.serving import embed_unknown, predict
from gme_pipeline.jobs.state.stored import nights_online_model
from gme_pipeline.jobs.steps.report.verdicts import FEWEST_ADS
from gme_pipeline.jobs.warehouse.files import rows_in_order
from gme_pipeline.schemas.sources import LOGGED
from gme_pipeline.schemas.tables import AD_SPLIT, ADS, METRICS

MOST_ROWS = 1_000_000  # of a busier day, a uniform sample is measured
# Ads are grouped by their impressions as of the night before. Both ends of a range are included.
BUCKETS = {"all": (0, np.inf), "0": (0, 0), "1-19": (1, 19), "20-99": (20, 99), "100+": (100, np.inf)}
NO_VECTOR = -1  # stands in for the impressions of an ad that had no published vector
BUCKETS |= {"no-vector": (NO_VECTOR, NO_VECTOR)}
RELIABILITY_BINS = 10
LEAST_SPREAD = 0.1  # the least standard deviation that the ads' true click rates are assumed to have, in logits


@dataclass(frozen=True)
class Outcomes:
    """The measured rows: each one's ad, that ad's impressions the night before, its label and its predictions."""

    ad: np.ndarray
    group: np.ndarray  # of ads whose errors go together, such as a new campaign's; intervals resample these
    impressions: np.ndarray
    label: np.ndarray
    probabilities: dict[str, np.ndarray]  # by method: the published vectors, and each baseline


def replay_day(night: Night, last_night: Night, model: LoadedModel, published: pa.Table) -> Outcomes | None:
    """Predict the day's impressions of new ads with each method. Return None if only trained ads were shown.

    An ad without a vector gets the one that a server would generate for it on request. Other ads and users are as
    `last_night` knew them, because tonight's tables may already reflect the day's clicks.
    """
    shown = ads_of_own_day(night)
    published_ids = published["ad_id"].combine_chunks()
    known = pa.concat_arrays([published_ids, model.ad_ids])  # the model's own ads have trained vectors
    unknown = shown.filter(indices_in(shown, known) < 0)
    ids = pa.concat_arrays([known[: len(published)], unknown])  # the measured ads: first the published, then the rest
    unknown_ads = rows_in_order(night.dataset(ADS.with_fields(night.settings.ads.model_inputs)), unknown)
    online = nights_online_model(last_night, model)
    unknown_vectors, unknown_codes = embed_unknown(model, online, unknown_ads)
    attributes = torch.cat([attributes_of(last_night, model.vocabulary, known[: len(published)]), unknown_codes])
    group = np.arange(len(ids))  # each published ad is a group of its own
    if online and len(unknown):
        group[len(published) :] = len(published) + _error_groups(online, unknown_ads)
    vectors = {
        "published": torch.cat([model.vectors_in(published), unknown_vectors]),
        "mean-vector": model.core.baseline_vectors("mean", len(ids)),
        "random": model.core.baseline_vectors("random", len(ids)),
    }
    batches = []
    for rows in sample_impressions(
        night, files_of_own_day(night), with_row_numbers(ids), MOST_ROWS, users_of=last_night
    ):
        ad = torch.tensor(rows["_row"].to_numpy())
        predicted = [predict(model, online, rows, matrix[ad], attributes[ad]).numpy() for matrix in vectors.values()]
        batches.append([ad.numpy(), rows["label"].to_numpy(), scores_in(rows), *predicted])
    if not batches:
        return None
    row_ads, label, logged_scores, *probabilities = map(np.concatenate, zip(*batches, strict=True))
    impressions = np.concatenate([published["impressions"].to_numpy(), np.full(len(unknown), NO_VECTOR)])
    methods = dict(zip(vectors, probabilities, strict=True))
    methods["counters"] = _smoothed_click_rates(last_night, ids)[row_ads]
    # The log may have the scores of the logged ranker. A row without one takes our prediction, and so is a tie.
    if not np.isnan(logged_scores).all():
        methods[LOGGED] = np.where(np.isnan(logged_scores), methods["published"], logged_scores)
    return Outcomes(row_ads, group[row_ads], impressions[row_ads], label, methods)


def _error_groups(online: OnlineModel, ads: pa.Table) -> np.ndarray:
    """Return a group number for each ad, so that ads whose prediction errors have the same main cause share one.

    The online model has a weight for each key, which is an ad's own ID or an attribute value. An ad's group is its key
    that adds the most variance to its logit. That is its own, unless a new attribute value is about as uncertain.
    """
    keys = ad_keys_in(pa.table(online.key_columns(ads, prior_logit=np.zeros(len(ads)))))
    # The own key is scaled by a half, so that a shared key wins with over a quarter of its variance.
    own = KeyLists(starts=np.arange(len(ads) + 1), keys=keys.own, scales=np.full(len(ads), 0.5))
    lists = own.extended(keys.shared)
    posterior = online.weights.at(lists.keys, online.serving_hour)
    variance = lists.scales**2 * (posterior[:, VARIANCE] + posterior[:, FADING_VARIANCE])
    by_ad_and_variance = np.lexsort((-variance, lists.owners))  # puts each ad's largest variance first in its list
    least_certain = lists.keys[by_ad_and_variance[lists.starts[:-1]]]
    return np.unique(least_certain, return_inverse=True)[1]


def _smoothed_click_rates(last_night: Night, ids: pa.Array) -> np.ndarray:
    """Return each ad's click rate so far, shrunk toward the overall rate by as much as the ads' rates are alike."""
    split = last_night.read(AD_SPLIT)
    impressions, clicks = (split[name].to_numpy() for name in ("impressions", "clicks"))
    clicks = np.minimum(clicks / labelled_share(last_night), impressions)
    rate = smoothed_rate(clicks.sum(), impressions.sum())
    # By the method of moments: what the ads' rates vary by, beyond what chance alone would give.
    shown = impressions > 0
    excess = ((clicks - rate * impressions)[shown] ** 2 / impressions[shown] - rate * (1 - rate)).sum()
    variance = max(excess / max(impressions.sum(), 1), (LEAST_SPREAD * rate * (1 - rate)) ** 2)
    prior_impressions = rate * (1 - rate) / variance
    # The overall rate comes last, where the position -1 of an unknown ad finds it.
    rates = np.append((clicks + prior_impressions * rate) / (impressions + prior_impressions), rate)
    return rates[positions(ids, split["ad_id"].combine_chunks()).numpy()]


def metric_rows(outcomes: Outcomes, model_version: str) -> pa.Table:
    """Return the rows of the `metrics` table: each method's metrics in each bucket of earlier impressions."""
    rows = []
    for bucket, (fewest, most) in BUCKETS.items():
        in_bucket = (fewest <= outcomes.impressions) & (outcomes.impressions <= most)
        if not in_bucket.any():
            continue
        ad = outcomes.ad[in_bucket]
        group = outcomes.group[in_bucket]
        label = outcomes.label[in_bucket]
        group_count = len(np.unique(group))
        # Resampling a few groups that each hold many ads would give intervals that are too narrow.
        has_intervals = group_count >= FEWEST_ADS or group_count == len(np.unique(ad))
        size = {"ads": len(np.unique(ad)), "impressions": len(ad), "clicks": int(label.sum())}
        for name, probabilities in outcomes.probabilities.items():
            probability = probabilities[in_bucket]
            values = asdict(scores(label, probability))
            bounds = intervals(label, probability, group)
            if name != "published":
                published = outcomes.probabilities["published"][in_bucket]
                gains = row_losses(label, probability) - row_losses(label, published)
                values["logloss_gain"] = gains.mean()
                bounds["logloss_gain"] = mean_interval(gains, group)
            for metric, value in values.items():
                interval = bounds[metric] if has_intervals else None
                low, high = interval or (None, None)
                figure = {"metric": metric, "value": value, "low": low, "high": high}
                rows.append({"vectors": name, "bucket": bucket, **figure, **size, "model_version": model_version})
    return pa.Table.from_pylist(rows, METRICS.arrow_schema)


def reliability(outcomes: Outcomes) -> list[tuple[float, float]]:
    """Return the predicted and the observed click rate, in equal groups of rising prediction."""
    probability = outcomes.probabilities["published"]
    groups = np.array_split(probability.argsort(kind="stable"), min(RELIABILITY_BINS, len(probability)))
    return [(float(probability[rows].mean()), float(outcomes.label[rows].mean())) for rows in groups]
