"""Click probabilities and features, as they are published. An ad without a vector gets a generated one."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from gme_pipeline.jobs.columns import list_column
from gme_pipeline.jobs.errors import PipelineError
from gme_pipeline.jobs.features.encoder import with_vectors
from gme_pipeline.jobs.features.shown import row_hashes
from gme_pipeline.jobs.models.loaded import LoadedModel, served_vectors, with_states_vectors
from gme_pipeline.jobs.models.tensors import attributes_of, positions, tensor_of
from gme_pipeline.jobs.runtime.night import Night
from gme_pipeline.jobs.state.effects import effects_of
from gme_pipeline.jobs.state.online import OnlineModel
from gme_pipeline.jobs.state.record import State, rate_deviation
from gme_pipeline.jobs.state.stored import load_online_model
from gme_pipeline.jobs.warehouse.current import Current
from gme_pipeline.jobs.warehouse.feature_store import FeatureStore
from gme_pipeline.jobs.warehouse.files import STORE
from gme_pipeline.jobs.warehouse.published import published_rows
from gme_pipeline.jobs.warehouse.states import StateFolder
from gme_pipeline.schemas import Settings


@dataclass(frozen=True)
class Served:
    """The model, the online model and the ads' vectors that a server would have at one time."""

    settings: Settings
    model: LoadedModel
    online: OnlineModel | None  # None for a night without a state
    ids: pa.Array
    vectors: Tensor
    attributes: Tensor  # their vocabulary codes. Like `vectors`, this has a row for each of the `ids`.

    @classmethod
    def by_night(cls, night: Night) -> "Served":
        """Return what a published night served before any refresh."""
        model, rows = served_vectors(night)
        online = None
        if record := FeatureStore(night.warehouse).state([night.ds]):
            rows = with_states_vectors(rows, StateFolder(night.warehouse, night.ds), record.night)
            online = load_online_model(night, record.night, model)
        ids = rows["ad_id"].combine_chunks()
        codes = attributes_of(night, model.vocabulary, ids)
        return cls(night.settings, model, online, ids, model.vectors_in(rows), codes)

    @classmethod
    def by_current(cls, night: Night) -> "Served":
        """Return what the table `current` serves now."""
        store = FeatureStore(night.warehouse)
        with night.lock(STORE):
            record = store.state(store.nights())
            if not record:
                raise PipelineError("The table `current` has no rows yet. Run `gme refresh`.")
            store.sync_with_history(record.latest)  # in case a refresh was killed before that
            online = load_online_model(night, record.latest)
            rows = Current(night.warehouse).dataset().to_table(["ad_id", "embedding", "attributes"])
        ids = rows["ad_id"].combine_chunks()
        vectors = online.model.vectors_in(rows)
        return cls(night.settings, online.model, online, ids, vectors, tensor_of(rows["attributes"]))

    @classmethod
    def by_state(cls, settings: Settings, state: State) -> "Served":
        """Return what a state in memory would serve."""
        tensors = (torch.from_numpy(state.column(name)) for name in ("embedding", "attributes"))
        return cls(settings, state.online.model, state.online, state.ads["ad_id"].combine_chunks(), *tensors)

    def without_vector(self, ids: pa.ChunkedArray) -> pa.ChunkedArray:
        """Return those of the `ids` that have no vector here."""
        return ids.filter((positions(ids, self.ids) < 0).numpy())

    def probabilities(self, rows: pa.Table, described: pa.Table) -> Tensor:
        """Return the click probability of each of the `rows`.

        `described` has each row's `ad_id` and attributes, which count only for an ad without a vector.
        """
        ad = positions(rows["ad_id"], self.ids)
        vectors = self.vectors[ad]
        attributes = self.attributes[ad]
        is_unknown = ad < 0
        if is_unknown.any():
            ads, distinct_index = _distinct_ads(self.settings, described.filter(is_unknown.numpy()))
            generated, codes = embed_unknown(self.model, self.online, ads)
            vectors[is_unknown] = generated[distinct_index]
            attributes[is_unknown] = codes[distinct_index]
        return predict(self.model, self.online, rows, vectors, attributes)


def embed_unknown(model: LoadedModel, online: OnlineModel | None, ads: pa.Table) -> tuple[Tensor, Tensor]:
    """Return the vectors that a server would generate for these rows of a catalog, and their attribute codes."""
    return online.unknown_ads(ads) if online else model.generated_alone(ads)


def predict(model: LoadedModel, online: OnlineModel | None, rows: pa.Table, vectors: Tensor, codes: Tensor) -> Tensor:
    """Return the click probability of each of the `rows`, given its ad's vector and attribute codes."""
    logits = model.core.logits(vectors, codes, model.context(rows))
    if online:
        logits += torch.from_numpy(online.added_logits(rows, codes))
    return logits.sigmoid()


def features_at(settings: Settings, state: State, described: pa.Table) -> pa.Table:
    """Return a row of `history` for each row of `described`, which has an `ad_id` and the ad's attributes.

    The attributes count only for an ad that the state lacks.
    """
    state_row = state.rows_of(described["ad_id"])
    is_known = state_row >= 0
    known_rows, known_index = np.unique(state_row[is_known], return_inverse=True)
    # `features` has each ad once, the known ones first.
    features = pa.concat_tables(state.published(known_rows))
    feature_row = np.empty_like(state_row)
    feature_row[is_known] = known_index
    if not is_known.all():
        unknown_ads, unknown_index = _distinct_ads(settings, described.filter(~is_known))
        feature_row[~is_known] = len(features) + unknown_index
        features = pa.concat_tables([features, unknown_features(state.online, unknown_ads)])
    return features.take(feature_row)


def unknown_features(online: OnlineModel, ads: pa.Table) -> pa.Table:
    """Return rows of `history`, without a vector or a time, for ads that no night or refresh has taken in."""
    keys = online.keys_of_generated(ads, *online.model.generated_alone(ads))
    logit, variance = online.ad_logits(keys)
    rate = online.served_click_rates(logit, keys.prior_logit)
    effects = effects_of(online, keys)
    columns = {
        **effects._asdict(),
        **dict.fromkeys(("embedding", "as_of"), pa.nulls(len(ads))),
        **dict.fromkeys(("impressions", "clicks"), np.zeros(len(ads))),
        "attribute_effects": list_column(effects.attribute_effects),
        "ad_id": ads["ad_id"],
        "source": pa.repeat("generated", len(ads)),
        "click_rate": rate,
        "click_rate_sd": rate_deviation(rate, variance),
    }
    return published_rows(pa.table(columns), online.model.version, online.attribute_names)


def _distinct_ads(settings: Settings, described: pa.Table) -> tuple[pa.Table, np.ndarray]:
    """Return the distinct rows with their texts encoded, and each row's place among them."""
    _, first, place = np.unique(row_hashes(described), return_index=True, return_inverse=True)
    return with_vectors(settings, described.take(first)), place
