"""A night's state, from its vectors and the last days' clicks."""

from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from scipy import sparse
from scipy.special import expit, logit
from torch import Tensor

from gme_core.effects import Counts
from gme_core.ranker import batched_logits
from gme_core.state.cells import Cells
from gme_core.state.kinship import variances
from gme_core.state.levels import AGE_VARIANCE, Levels
from gme_core.state.steering import Lines, lines_through, typical_logits
from gme_pipeline.jobs.days import shifted
from gme_pipeline.jobs.features.delays import delay_of
from gme_pipeline.jobs.features.shown import counted_rows, hours, joined, weights_of
from gme_pipeline.jobs.features.storms import storms_of
from gme_pipeline.jobs.models.loaded import TYPICAL_CONTEXTS, LoadedModel, served_vectors
from gme_pipeline.jobs.models.tensors import numbered, positions
from gme_pipeline.jobs.runtime.night import Night
from gme_pipeline.jobs.state.outlook import Outlook
from gme_pipeline.jobs.state.record import State, ad_rows, hour_of
from gme_pipeline.jobs.state.ripening import Ripening
from gme_pipeline.jobs.state.traits import FIRST_FIELD, IS_TRAINED, Traits, kinds_of, values_of
from gme_pipeline.jobs.warehouse.history import Slice, as_of, paths_of
from gme_pipeline.jobs.warehouse.packs import packed
from gme_pipeline.schemas.tables import AD_SPLIT, ADS, DAILY_COUNTS, IMPRESSIONS, WARMED

RECENT_DAYS, MOST_RECENT_ROWS = 14, 1_000_000
COMMON_VARIANCE, NO_VARIANCE = 0.25, 1e-12
NIGHT_HOURS = 24
MOST_ADS_TO_WEIGH_ON = 50_000


class Starts(NamedTuple):
    """What is known of some ads before their levels are."""

    ads: pa.Table  # by `ad_id`, with their `_impressions` and attributes
    codes: Tensor
    lines: Lines  # through their vectors as their own clicks leave them
    cold_logit: np.ndarray  # of the generated vector, for those with recent rows
    is_older: np.ndarray  # whether they were shown before those


def opened(night: Night, model: LoadedModel, split: pa.Table, warmed: Tensor, cold: Tensor) -> State:
    """`warmed` are the vectors of the ads in `split` as their own clicks leave them, and `cold` the generated ones."""
    ids, counts = split["ad_id"].combine_chunks(), split.select(["ad_id", "impressions"])
    catalog = night.read(ADS.with_fields(night.settings.ads.coded))
    ads = joined(counts.rename_columns(["ad_id", "_impressions"]), "ad_id", catalog, "ad_id")
    slices, earlier = recent_slices(night)
    recent = without_storms(night, counted_rows(night, slices, numbered(ids), MOST_RECENT_ROWS))
    codes, contexts = torch.from_numpy(model.vocabulary.encode("attribute", ads)), typical_contexts(model, recent)
    shown, cold_logit = positions(recent["ad_id"].unique(), ids).sort().values, np.zeros(len(ids))
    cold_logit[shown.numpy()] = typical_logits(model.core, cold[shown], codes[shown], contexts).numpy()
    older = night.warehouse.read(DAILY_COUNTS.only("ad_id"), paths_of(packed(night.warehouse, earlier)))[0].unique()
    is_older = pc.is_in(ids, older).to_numpy(zero_copy_only=False)
    starts = Starts(ads, codes, lines_through(model.core, warmed, codes, contexts), cold_logit, is_older)
    return leveled(night, model, starts, recent)


def leveled(night: Night, model: LoadedModel, starts: Starts, recent: pa.Table) -> State:
    """Of these ads, which are at least all those of the `recent` rows."""
    core, settings, (ads, codes, lines, *_) = model.core, night.settings, starts
    ids, impressions = ads["ad_id"].combine_chunks(), ads["_impressions"].to_numpy()
    ad, contexts = positions(recent["ad_id"], ids).numpy(), typical_contexts(model, recent)
    midnight, delay = settings.end_of_day(night.ds), delay_of(night)
    (weight, clicks), count = weights_of(recent, delay, hour_of(midnight)), weights_of(recent)[0]
    context = model.context(recent)
    logits = batched_logits(core.ranker, lines.start, codes, torch.from_numpy(ad), context).numpy().astype(float)
    level, shown, has_levels = lines.logit.numpy(), np.unique(ad), core.recipe.levels

    # What an ad learned alone from these rows is learned anew, now with its siblings. The rest stays.
    share = (np.bincount(ad, count, len(ids)) / np.maximum(impressions, 1)).clip(max=1) * has_levels
    unlearned = np.zeros(len(ids))
    unlearned[shown] = share[shown] * (level[shown] - starts.cold_logit[shown])
    cells = Cells.of(ad, hours(recent), clicks, logits - unlearned[ad], weight)
    if not has_levels:  # the rows then say how sure the vectors are, and move none
        cells = cells._replace(clicks=cells.rows * expit(cells.logit))

    rate = np.average(expit(level[ad]), weights=count) if len(ad) else 0.5
    by_ad = Cells.of(ad, np.zeros(len(ad)), clicks, logits - level[ad] + logit(rate), weight)
    own, *spreads = _variances(model, ads, by_ad)
    traits = Traits(np.array(spreads) * has_levels, np.zeros(0, np.uint64), np.zeros(0, np.int32))
    traits = traits.including(model.vocabulary, ads)
    # The generator errs in its own way on ads that the ranker has learned from, and on popular ones.
    is_trained = (positions(ids, model.ad_ids) >= 0).numpy()
    standing = np.stack([is_trained, np.log(np.maximum(impressions / (settings.split.threshold + 1), 1))], 1)
    held, extra = traits.of(model.vocabulary, ads), sparse.csr_array(standing * share[:, None])
    held += sparse.csr_array((extra.data, extra.indices + IS_TRAINED, extra.indptr), held.shape)

    born = np.where(starts.is_older, -np.inf, np.inf)
    np.minimum.at(born, cells.ad, cells.hour)
    prior = np.concatenate(
        [np.full(FIRST_FIELD, COMMON_VARIANCE * has_levels), traits.variances, traits.variances[traits.kinds]]
    )
    levels = Levels(np.maximum(prior, NO_VARIANCE), own, cells, AGE_VARIANCE if has_levels else NO_VARIANCE)
    if has_levels:
        levels = levels.with_learned_half_life(held, born, hour_of(midnight))
    source = sources(is_trained, impressions)
    rows = ad_rows(ids, codes, lines, held, source=source, impressions=impressions, unlearned=unlearned, born=born)
    outlook = Outlook(model, traits, levels, contexts, _offset(level[ad], logits, count))
    if delay:
        now, sampled = hour_of(midnight), recent["_share"][0].as_py() if len(ad) else 1
        waiting = Cells(ad, hours(recent), logits - unlearned[ad], count, clicks)
        ripening = Ripening(delay, waiting, now, waiting.hour.min(initial=now), sampled)
        outlook = replace(outlook, ripening=ripening.awaiting(waiting, now))
    state, level, variance = State(outlook, rows, midnight).fitted(NIGHT_HOURS)
    return _by_activity(state.moved(np.arange(len(ids)), level, variance))


def reopened(night: Night) -> State:
    """Of a published night whose own state is lost, or was never written."""
    model, served = served_vectors(night)
    split = night.read(AD_SPLIT).sort_by("ad_id")
    ids = split["ad_id"].combine_chunks()
    warmed = cold = model.core.generate(model.ads(night, ids), torch.arange(len(ids)))
    for rows in (served, night.warehouse.read(WARMED, night.warehouse.files(WARMED, night.ds))):
        at = positions(rows["ad_id"], ids)
        warmed = warmed.index_copy(0, at[at >= 0], model.vectors_in(rows)[at >= 0])
    return opened(night, model, split, warmed, cold)


def recent_slices(night: Night) -> tuple[list[Slice], list[Slice]]:
    """Of the impressions that the levels learn from, and of the daily counts before them."""
    history = as_of(night.history(IMPRESSIONS), night.ds, night.settings.split.window_days)
    before = shifted(max((each.day for each in history), default=night.ds), -RECENT_DAYS)
    return [x for x in history if x.day > before], [x for x in night.history(DAILY_COUNTS) if x.day <= before]


def without_storms(night: Night, batches: Iterable[pa.Table]) -> pa.Table:
    rows = pa.concat_tables([*batches] or [IMPRESSIONS.arrow_schema.empty_table()])
    return rows.filter(~pc.field("ad_id").isin(pa.array({each.ad_id for each in storms_of(night)}, pa.string())))


def typical_contexts(model: LoadedModel, recent: pa.Table) -> Tensor:
    if model.contexts is not None:
        return model.contexts
    rows = recent[: TYPICAL_CONTEXTS if model.core.layout.context else 1]
    return model.context(rows if len(rows) else pa.table({"ad_id": [""]}))


def sources(is_trained: np.ndarray, impressions: np.ndarray) -> np.ndarray:
    return np.where(is_trained, "trained", np.where(impressions > 0, "warmed", "generated"))


def _variances(model: LoadedModel, ads: pa.Table, cells: Cells) -> np.ndarray:
    """`cells` has one for each ad, with the logit that any ad would have had in its place."""
    cells = cells.where(np.sort((-cells.rows).argsort(stable=True)[:MOST_ADS_TO_WEIGH_ON]))
    ads, kinds = ads.take(cells.ad), []
    for name, is_whole in kinds_of(model.vocabulary):
        owner, hashes, weight = values_of(ads, name, is_whole)
        distinct, value = np.unique(hashes, return_inverse=True)
        kinds.append(sparse.csr_array((weight, (owner, value)), (len(ads), max(len(distinct), 1))))
    return variances(kinds, Counts(cells.logit, cells.rows, cells.clicks))


def _offset(typical: np.ndarray, actual: np.ndarray, count: np.ndarray) -> float:
    offset = 0.0
    for _ in range(5 if len(actual) else 0):
        offset += logit(count @ expit(actual) / count.sum()) - logit(count @ expit(typical + offset) / count.sum())
    return float(offset)


def _by_activity(state: State) -> State:
    """The ads that a refresh is likely to touch come last, beside those that it adds, so that most blocks rest."""
    levels = state.outlook.levels
    last_seen = np.where(state.column("born") == np.inf, np.inf, -np.inf)
    np.maximum.at(last_seen, levels.cells.ad, levels.cells.hour)
    order = last_seen.argsort(stable=True)
    place, ripening = order.argsort(), state.outlook.ripening
    levels = replace(levels, own=levels.own[order], cells=levels.cells._replace(ad=place[levels.cells.ad]))
    ripening = ripening and replace(ripening, waiting=ripening.waiting._replace(ad=place[ripening.waiting.ad]))
    return State(replace(state.outlook, levels=levels, ripening=ripening), state.ads.take(order), state.as_of)
