"""A night's state, from its ads' vectors and its online model."""

from datetime import datetime

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from gme_core.online.weights import LAST_HOUR
from gme_core.steering import Lines, lines_through, typical_logits
from gme_pipeline.jobs.columns import list_column
from gme_pipeline.jobs.features.shown import counted_rows, joined, own_day
from gme_pipeline.jobs.models.loaded import TYPICAL_CONTEXTS, LoadedModel, served_vectors
from gme_pipeline.jobs.models.tensors import positions
from gme_pipeline.jobs.runtime.night import Night
from gme_pipeline.jobs.state.online import OnlineModel, ad_keys_in
from gme_pipeline.jobs.state.record import State, ad_rows
from gme_pipeline.jobs.state.replay import NightReplay, Replayed
from gme_pipeline.schemas.tables import AD_SPLIT, ADS, WARMED

# An ad that has not been shown for so long is unlikely to be touched by a refresh.
IDLE_HOURS = 7 * 24


def open_state(
    night: Night, model: LoadedModel, split: pa.Table, warmed: Tensor, generated: Tensor
) -> tuple[Replayed, State]:
    """`warmed` has the trained or warmed vectors of the ads in `split`, and `generated` their generated ones."""
    counts = split.select(["ad_id", "impressions", "clicks"]).rename_columns(["ad_id", "_impressions", "_clicks"])
    ads = joined(counts, "ad_id", night.read(ADS.with_fields(night.settings.ads.coded)), "ad_id")
    codes = torch.from_numpy(model.vocabulary.encode("attribute", ads))
    contexts = typical_contexts(night, model)
    prior_logit = typical_logits(model.core, generated, codes, contexts).numpy()
    priors = pa.table({"ad_id": ads["ad_id"], "prior_logit": prior_logit, "generated": list_column(generated.numpy())})
    replayed = NightReplay(night, model, contexts, priors).run()

    lines = lines_through(model.core, warmed, codes, contexts)
    state = state_of(replayed.online, night.settings.end_of_day(night.ds), ads, codes, lines, priors)
    # The active ads come last, beside those that refreshes add, so that a refresh rewrites few blocks.
    return replayed, State(state.online, state.ads.take(is_active(state).argsort(stable=True)), state.as_of)


def state_of(
    online: OnlineModel, as_of: datetime, ads: pa.Table, codes: Tensor, lines: Lines, priors: pa.Table
) -> State:
    """Return the state of any block of a night's `ads`, which have attributes, `_impressions` and `_clicks`.

    `priors` has each one's `generated` vector, and that vector's `prior_logit`.
    """
    impressions = ads["_impressions"].to_numpy()
    is_trained = online.is_trained(ads["ad_id"].combine_chunks())
    source = np.where(is_trained, "trained", np.where(impressions > 0, "warmed", "generated"))
    given = {"source": source, "impressions": impressions, "clicks": ads["_clicks"], "generated": priors["generated"]}
    rows = ad_rows(online, ads, codes, lines, priors["prior_logit"].to_numpy(), **given)
    return State(online, rows, as_of).moved(np.arange(len(rows)), *online.ad_logits(ad_keys_in(rows)))


def is_active(state: State) -> np.ndarray:
    """Return whether each ad has been shown lately, or is yet to be shown."""
    last_hour = state.online.weights.at(state.column("key"), state.online.hour)[:, LAST_HOUR]
    return (last_hour > state.online.hour - IDLE_HOURS) | (state.column("impressions") == 0)


def reopen_state(night: Night) -> tuple[Replayed, State]:
    """Rebuild the state of a published night whose own is lost, or was never written."""
    model, served = served_vectors(night)
    split = night.read(AD_SPLIT).sort_by("ad_id")
    ids = split["ad_id"].combine_chunks()
    warmed = generated = model.core.generate(model.ads(night, ids), torch.arange(len(ids)))
    for rows in (served, night.warehouse.read(WARMED, night.warehouse.files(WARMED, night.ds))):
        at = positions(rows["ad_id"], ids)
        warmed = warmed.index_copy(0, at[at >= 0], model.vectors_in(rows)[at >= 0])
    return open_state(night, model, split, warmed, generated)


def typical_contexts(night: Night, model: LoadedModel) -> Tensor:
    """Return the model's own. A model that has none gets a few of the impressions of the day that it was trained on."""
    if model.contexts is not None:
        return model.contexts
    trained = Night(night.settings, model.version[:10])
    ads = night.read(AD_SPLIT.only("ad_id"))
    rows = next(counted_rows(night, own_day(trained), ads, 10 * TYPICAL_CONTEXTS), pa.table({"ad_id": [""]}))
    return model.context(rows[: TYPICAL_CONTEXTS if model.core.layout.context else 1])
