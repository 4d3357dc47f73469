"""Training the online model. The night, the refresh and the backtest all learn through this file.

A key is a hashed feature value that has a weight. A row's `context_logit` is how far the network's logit for it lies
above the ad's typical logit, which is its mean over a few fixed contexts.
A score is the probability that the user's ranker logged for a row. The offset model learns that ranker's errors.
"""

from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from scipy.special import expit

from gme_core.online.keys import AdKeys, Events, KeyLists
from gme_core.online.learning import Learner
from gme_core.ranker import batched_logits
from gme_pipeline.jobs.features.shown import hours, row_hashes
from gme_pipeline.jobs.models.tensors import positions, tensor_of
from gme_pipeline.jobs.state.families import ContextKeys
from gme_pipeline.jobs.state.offset import scored_totals, scores_in
from gme_pipeline.jobs.state.online import NAMES, OnlineModel, ad_keys_in
from gme_pipeline.jobs.state.pending import Totals


@dataclass(frozen=True)
class OnlineBatch:
    """Some impressions, ready to be learned from."""

    events: Events
    context: ContextKeys
    ids: pa.Array  # the ID of each of `events.ads`
    rows: np.ndarray  # how many stored rows each event has merged
    reference_logit: np.ndarray  # the typical logit of each ad's trained vector, or else of its generated one
    scored: Totals  # the impressions that have a score, with its logit
    scored_rows: Totals  # the same, with each stored row as one impression

    def totals(self) -> Totals:
        """Return the events as totals, without the keys of their context."""
        events = self.events
        return Totals(events.ads.own[events.ad], events.hour, events.impressions, events.clicks, events.context_logit)


def online_batch(
    online: OnlineModel, rows: pa.Table, impressions: np.ndarray, clicks: np.ndarray, ads: pa.Table
) -> OnlineBatch:
    """Return the `rows` as a training batch. Each row stands for so many `impressions` and `clicks`.

    `ads` has the `ad_id`, `attributes` and `AD_KEYS` of at least the rows' ads, and what `with_references` adds.
    """
    model = online.model
    context_names = [field.name for field in model.vocabulary.fields("context") if field.name in rows.column_names]
    row_hash = row_hashes(rows.select(["ad_id", *context_names]))
    hour = hours(rows)
    # Rows that differ only in their labels become one, and ties in time are ordered by the hash.
    # So what is learned does not depend on the order of the rows in their files.
    order = np.lexsort((row_hash, hour))
    is_first = np.append(True, (np.diff(hour[order]) != 0) | (np.diff(row_hash[order]) != 0))
    group_starts = np.flatnonzero(is_first)
    # Only the ads that were shown are kept, and `ad` is each row's index among them.
    shown, ad = positions(rows["ad_id"], ads["ad_id"]).unique(return_inverse=True)
    ads = ads.take(shown.numpy())
    ids = ads["ad_id"].combine_chunks()

    scored = Totals.concatenate()  # empty
    scored_rows = Totals.concatenate()
    if online.offset:
        scores = scores_in(rows)[order]
        own_key = ads["key"].to_numpy()[ad.numpy()]
        unmerged = Totals(own_key, hour, impressions, clicks, context_logit=np.zeros(len(rows))).where(order)
        scored = scored_totals(unmerged, scores, group_starts)
        scored_rows = scored_totals(unmerged._replace(impressions=np.ones(len(rows))), scores, group_starts)

    impressions = np.add.reduceat(impressions[order], group_starts)
    clicks = np.add.reduceat(clicks[order], group_starts)
    first_rows = order[group_starts]
    rows = rows.select(["ad_id", *context_names]).take(first_rows)
    ad = ad[torch.from_numpy(first_rows)]
    codes = tensor_of(ads["attributes"])
    vectors = tensor_of(ads["reference"])
    reference_logit = tensor_of(ads["reference_logit"])
    # The network runs once for each distinct pair of an ad and a context.
    _, distinct_rows, pair_of_row = np.unique(row_hash[first_rows], return_index=True, return_inverse=True)
    distinct_ad = ad[torch.from_numpy(distinct_rows)]
    logits = batched_logits(model.core.ranker, vectors, codes, distinct_ad, model.context(rows.take(distinct_rows)))
    context_logit = (logits - reference_logit[distinct_ad]).numpy()[pair_of_row]

    context = online.key_maker.context_keys(rows, codes[ad].numpy())
    events = Events(ad_keys_in(ads), ad.numpy(), hour[first_rows], impressions, clicks, context_logit, context.lists)
    merged_rows = np.diff(group_starts, append=len(order)).astype(float)
    return OnlineBatch(events, context, ids, merged_rows, reference_logit.numpy(), scored, scored_rows)


def keys_of_shown(totals: Totals, ads: pa.Table) -> AdKeys:
    """Return the keys of the ads that the totals have. `ads` has the `AD_KEYS` of at least those."""
    return ad_keys_in(ads.filter(pc.is_in(ads["key"], pa.array(totals.key))))


def events_of_totals(totals: Totals, ads: AdKeys) -> Events:
    """Return events without keys of the context."""
    ad = positions(pa.array(totals.key), pa.array(ads.own)).numpy()
    no_context = KeyLists.from_blocks(len(ad), [])
    return Events(ads, ad, totals.hour, totals.impressions, totals.clicks, totals.context_logit, no_context)


def expected_clicks(online: OnlineModel, events: Events) -> np.ndarray:
    """Return the clicks that the online model predicts for each row, without learning from any."""
    weights = online.weights
    ad_logit, _ = weights.ad_logits(events.ads, online.hour, online.period_hours)
    logits = ad_logit[events.ad] + weights.bias(online.serving_hour) + events.context_logit
    return events.impressions * expit(logits + weights.context_logits(events.context, online.serving_hour))


class OnlineTrainer:
    """A trainer that continues an online model, and never changes the one that it was given."""

    def __init__(self, online: OnlineModel) -> None:
        self.start = online
        self.learner = Learner(online.weights)
        self.offset_learner = Learner(online.offset.weights) if online.offset else None
        self.names = [online.names]  # tables of the values that the context's keys stand for

    def learn(self, batch: OnlineBatch) -> None:
        earlier_key_count = self.learner.count
        self.learner.learn(batch.events)
        new_keys = self.learner.keys[earlier_key_count : self.learner.count]
        self.names += batch.context.names_of(new_keys)
        self.learn_scored(batch.scored, batch.events.ads)

    def learn_totals(self, totals: Totals, ads: pa.Table) -> None:
        self.learner.learn(events_of_totals(totals, keys_of_shown(totals, ads)))

    def learn_scored(self, scored: Totals, ads: AdKeys) -> None:
        """Train the offset model on impressions whose `context_logit` is the logit of their score."""
        if self.start.offset and self.offset_learner and len(scored.key):
            self.offset_learner.learn(events_of_totals(scored, self.start.offset.keys_for(ads)))

    def online_model(self, hour: float, period_hours: float) -> OnlineModel:
        """Return the model as trained so far, dated `hour`, to serve for `period_hours`."""
        offset = self.start.offset
        if offset and self.offset_learner:
            offset = replace(offset, weights=self.offset_learner.weights())
        weights = self.learner.weights()
        names = pa.concat_tables(table.cast(NAMES) for table in self.names).combine_chunks()
        return replace(self.start, weights=weights, names=names, offset=offset, hour=hour, period_hours=period_hours)
