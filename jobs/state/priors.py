"""Choosing the online model's families and priors for a new model, on the days up to its training.

A weight is the sum of a lasting part and a fading part. A family's priors are those two parts' variances, and the
fading part's half-life in hours. Tuning switches a useless family off, with variances of 0.
`Family` lists the kinds of family. Those here are `attribute` (an attribute's whole value), `parts` (its words),
`trained` (whether the network was trained on the ad) and `activity` (a user's number of impressions, in buckets).

The network has been trained on those days, so it would make every field look less useful than it will be later. The
search therefore runs without the network, and the priors of what the network already knows are narrowed afterwards.
"""

from collections.abc import Collection

import numpy as np
import pyarrow as pa
from scipy.special import logit
from torch import Tensor

from gme_core.metrics import smoothed_rate
from gme_core.online.keys import AdKeys, Events, KeyLists
from gme_core.online.tuning import SearchSpace, priors_at, tune_priors
from gme_core.online.weights import LASTING_PRIOR, Weights, families_in_use
from gme_pipeline.jobs.days import hour_of
from gme_pipeline.jobs.features.delays import delay_of
from gme_pipeline.jobs.features.shown import hours, weighted_counts
from gme_pipeline.jobs.features.vocabulary import FIRST_KNOWN_CODE, Vocabulary
from gme_pipeline.jobs.models.loaded import LoadedModel
from gme_pipeline.jobs.models.tensors import positions
from gme_pipeline.jobs.runtime.night import Night
from gme_pipeline.jobs.state.families import Family, KeyMaker, families_for, own_keys
from gme_pipeline.jobs.state.offset import OffsetModel, scores_in
from gme_pipeline.jobs.state.online import OnlineModel
from gme_pipeline.jobs.state.tuning_samples import tuning_samples
from gme_pipeline.jobs.warehouse.day_files import DayFile
from gme_pipeline.jobs.warehouse.files import rows_in_order
from gme_pipeline.schemas.tables import ADS

# The share of a value's variance that the network is taken to explain, if it has learned that value.
EXPLAINED_BY_NETWORK = 0.8
# The offset model corrects the logged scores of the user's ranker. These are the priors of its weight on the
# generator's logit: the lasting variance, the fading variance and the half-life.
# They are not tuned, because the generator has seen the rows that would tune them.
GENERATOR_PRIORS = (0.0, 0.3, 54.0)


def tuned_online_model(
    night: Night,
    model: LoadedModel,
    contexts: Tensor,
    day_files: list[DayFile],
    click_spikes: pa.Table,
    mean_prior_logit: float,
) -> OnlineModel:
    """Return an online model that has its priors, and has learned nothing yet.

    `contexts` are the sample over which typical logits are taken.
    `mean_prior_logit` is the mean logit of the shown ads' generated vectors.
    """
    vocabulary = model.vocabulary
    samples = tuning_samples(night, vocabulary, day_files, click_spikes)
    user_field = samples.user_field
    # A large log is sampled twice: by whole ads, and by whole users for the families that are keyed by the user.
    rows = samples.by_ad
    has_context = model.core.recipe.all_rows  # that setting switches on the weights of the context
    families = families_for(vocabulary, user_field, {*night.settings.user_features}, has_context=has_context)
    events = _sample_events(night, vocabulary, families, rows) if len(rows) else None
    search = search_for(families)
    if not samples.by_user:
        priors = _best_priors(events, search)
    else:
        is_of_user = np.array([family.kind == "activity" or family.is_keyed_by(user_field) for family in families])
        user_events = _sample_events(night, vocabulary, families, samples.by_user)
        priors = _best_priors(events, search.only(~is_of_user))
        priors[is_of_user] = _best_priors(user_events, search.only(is_of_user))[is_of_user]
    encoded = [name for name, attribute in night.settings.ads.attributes.items() if attribute.encoder]
    priors = priors_beside_ranker(priors, families, model.vocabulary, rows, encoded)
    offset = None
    if night.settings.impressions.score:
        is_shared = np.array([family.kind in ("attribute", "parts") for family in families]) & families_in_use(priors)
        offset_priors = np.vstack([_offset_priors(events, scores_in(rows), is_shared), GENERATOR_PRIORS])
        offset = OffsetModel(Weights.untrained(offset_priors), mean_prior_logit)
    return OnlineModel(model, contexts, families, Weights.untrained(priors), offset=offset)


def priors_beside_ranker(
    priors: np.ndarray, families: list[Family], vocabulary: Vocabulary, rows: pa.Table, encoded: Collection[str] = ()
) -> np.ndarray:
    """Narrow the lasting priors of what the network already explains.

    The words of an `encoded` text are narrowed in full, since the network reads that text through a text encoder. A
    context field is narrowed in proportion to the share of the `rows` whose value is in the model's vocabulary.
    """
    priors = priors.copy()
    is_encoded = [family.kind == "parts" and family.field in encoded for family in families]
    priors[is_encoded, LASTING_PRIOR] *= 1 - EXPLAINED_BY_NETWORK
    if not len(rows):
        return priors
    for field in vocabulary.fields("context"):
        known_share = (field.encode(rows)[:, 0] >= FIRST_KNOWN_CODE).mean()
        is_of_field = [family.is_keyed_by(field.name) for family in families]
        priors[is_of_field, LASTING_PRIOR] *= 1 - EXPLAINED_BY_NETWORK * known_share
    return priors


def search_for(families: list[Family]) -> SearchSpace:
    """Return the space in which the priors of these families are tuned."""
    return SearchSpace.for_clicks(np.array([family.is_cross for family in families]))


def tuning_events(
    vocabulary: Vocabulary,
    families: list[Family],
    ads: pa.Table,
    rows: pa.Table,
    hour: np.ndarray,
    impressions: np.ndarray,
    clicks: np.ndarray,
) -> Events:
    """Return `rows`, which are in order of time, as events in which the log's mean logit replaces the network's."""
    # Which ads end up trained is not known at their launch, so that family keeps its starting prior.
    tuned_families = {number: family for number, family in enumerate(families) if family.kind != "trained"}
    key_maker = KeyMaker(vocabulary, tuned_families)
    ids = ads["ad_id"].combine_chunks()
    ad = positions(rows["ad_id"], ids).numpy()
    mean_rate = smoothed_rate(clicks.sum(), impressions.sum())
    prior_logit = np.full(len(ads), logit(mean_rate))
    shared_keys = key_maker.shared_keys(ads, is_trained=np.zeros(len(ads), bool))
    ad_keys = AdKeys.without_neighbors(own_keys(ids), shared_keys, prior_logit)
    context = key_maker.context_keys(rows, vocabulary.encode("attribute", ads)[ad]).lists
    return Events(ad_keys, ad, hour, impressions, clicks, context_logit=np.zeros(len(rows)), context=context)


def _best_priors(events: Events | None, search: SearchSpace) -> np.ndarray:
    """Return the priors that best predict each hour from those before it, or the starting ones without events."""
    return tune_priors(events, np.floor(events.hour), search) if events else priors_at(search.start)


def _sample_events(night: Night, vocabulary: Vocabulary, families: list[Family], rows: pa.Table) -> Events:
    """Return one of the `TuningSamples` as events, in which each row is weighted by what it stands for."""
    ads = rows_in_order(night.dataset(ADS.with_fields(night.settings.ads.embedded_attributes)), rows["ad_id"].unique())
    midnight = hour_of(night.end_of_day)
    impressions, clicks = weighted_counts(rows, delay_of(night), midnight)
    impressions = impressions * rows["_stands_for"].to_numpy()
    return tuning_events(vocabulary, families, ads, rows, hours(rows), impressions, clicks)


def _offset_priors(events: Events | None, scores: np.ndarray, is_shared: np.ndarray) -> np.ndarray:
    """Tune the offset model's priors on the events that have a score from the logged ranker.

    `is_shared` marks the families of attribute values, whose keys several ads share.
    """
    search = SearchSpace.for_errors(is_shared)
    scored = np.flatnonzero(~np.isnan(scores))
    if not events or not len(scored):
        return priors_at(search.start)
    ads = events.ads._replace(prior_logit=np.zeros(len(events.ads.own)))
    columns = (column[scored] for column in (events.ad, events.hour, events.impressions, events.clicks))
    ad, hour, impressions, clicks = columns
    no_keys = KeyLists.from_blocks(len(ad), [])
    scored_events = Events(ads, ad, hour, impressions, clicks, context_logit=logit(scores[scored]), context=no_keys)
    return tune_priors(scored_events, np.floor(hour), search)
