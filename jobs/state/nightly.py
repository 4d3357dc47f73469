"""Building a night's state: the online model learns the night's rows, and each ad's vector is moved to its logit."""

from collections.abc import Callable, Iterable, Iterator
from datetime import datetime

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from torch import Tensor

from gme_core.online.weights import LAST_HOUR
from gme_pipeline.jobs.features.shown import files_of_own_day, sample_stored_rows
from gme_pipeline.jobs.models.loaded import TYPICAL_CONTEXTS, LoadedModel, load_model
from gme_pipeline.jobs.runtime.night import Night
from gme_pipeline.jobs.state.families import own_keys
from gme_pipeline.jobs.state.local_blocks import embed_locally
from gme_pipeline.jobs.state.online import OnlineModel, ad_keys_in
from gme_pipeline.jobs.state.record import State, ad_rows
from gme_pipeline.jobs.state.replay import NightReplay
from gme_pipeline.jobs.state.stored import save_night
from gme_pipeline.jobs.state.vectors import VectorMaker
from gme_pipeline.jobs.warehouse.feature_store import FeatureStore
from gme_pipeline.jobs.warehouse.models import training_day_of
from gme_pipeline.jobs.warehouse.states import Snapshot, StateFolder
from gme_pipeline.schemas.tables import AD_SPLIT

# An ad that has not been shown for so long is unlikely to be touched by a refresh.
IDLE_HOURS = 7 * 24
# A function that starts a new pass over the tables of ads that `VectorMaker.embed` has made.
Blocks = Callable[[], Iterable[pa.Table]]


def write_state(night: Night, maker: VectorMaker, blocks: Blocks, folder: StateFolder) -> Snapshot:
    """Replay the night through the online model, move every ad's vector by the result, and save the state."""
    shown_ads = [
        ads.filter(pc.field("_impressions") > 0).select(["ad_id", "_generated", "_prior_logit"]) for ads in blocks()
    ]
    generated_vectors = pa.concat_tables(shown_ads).rename_columns(["ad_id", "generated", "prior_logit"])
    replayed = NightReplay(night, maker.model, maker.contexts, generated_vectors).run()
    midnight = night.end_of_day
    return save_night(night, folder, replayed, _state_rows(replayed.online, midnight, blocks))


def rebuild_state(night: Night, folder: StateFolder) -> Snapshot:
    """Write the state of a published night whose state is lost, or was never written."""
    model = load_model(night, FeatureStore(night.warehouse).model_version(night.ds))
    maker = VectorMaker.of_night(night, model, typical_contexts(night, model))
    blocks = [*embed_locally(night, maker)]
    return write_state(night, maker, lambda: blocks, folder)


def _state_rows(online: OnlineModel, midnight: datetime, blocks: Blocks) -> Iterator[pa.Table]:
    """Yield the state's rows, with their vectors moved.

    The active ads come last, beside those that refreshes add, so that a refresh rewrites few files.
    """
    for are_active in (False, True):
        for ads in blocks():
            chosen = ads.filter(_is_active(online, ads) == are_active)
            if chosen:
                rows = ad_rows(online, chosen)
                state = State(online, rows, midnight)
                ad_logit, variance = online.ad_logits(ad_keys_in(rows))
                yield state.move_vectors(np.arange(len(rows)), ad_logit, variance).ads


def _is_active(online: OnlineModel, ads: pa.Table) -> np.ndarray:
    """Return whether each ad has been shown lately, or is yet to be shown."""
    posterior = online.weights.at(own_keys(ads["ad_id"].combine_chunks()), online.hour)
    last_shown_hour = posterior[:, LAST_HOUR]
    return (last_shown_hour > online.hour - IDLE_HOURS) | (ads["_impressions"].to_numpy() == 0)


def typical_contexts(night: Night, model: LoadedModel) -> Tensor:
    """Return the few contexts over which an ad's logit is averaged.

    A model usually stores them. Otherwise they are those of a few impressions of the day of its training.
    """
    if model.contexts is not None:
        return model.contexts
    training_night = Night(night.settings, training_day_of(model.version))
    ads = night.read(AD_SPLIT.only("ad_id"))
    # The sample's size is random, so it is drawn far larger than needed.
    sample = sample_stored_rows(night, files_of_own_day(training_night), ads, most=10 * TYPICAL_CONTEXTS)
    row_without_features = pa.table({"ad_id": [""]})
    rows = next(sample, row_without_features)
    count = TYPICAL_CONTEXTS if model.core.layout.context else 1  # without such features, all contexts are alike
    return model.context(rows[:count])
