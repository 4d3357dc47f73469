"""Click probabilities from the published vectors and weights. An ad without a vector gets a generated one."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from gme_pipeline.jobs.errors import PipelineError
from gme_pipeline.jobs.features.encoder import with_vectors
from gme_pipeline.jobs.features.shown import row_hashes
from gme_pipeline.jobs.models.loaded import LoadedModel, served_vectors, with_states_vectors
from gme_pipeline.jobs.models.tensors import attributes_of, positions, tensor_of
from gme_pipeline.jobs.runtime.night import Night
from gme_pipeline.jobs.state.online import OnlineModel
from gme_pipeline.jobs.state.record import State
from gme_pipeline.jobs.state.stored import load_online_model
from gme_pipeline.jobs.warehouse.current import Current
from gme_pipeline.jobs.warehouse.feature_store import FeatureStore
from gme_pipeline.jobs.warehouse.files import STORE
from gme_pipeline.jobs.warehouse.states import StateFolder
from gme_pipeline.schemas import Settings


@dataclass(frozen=True)
class Served:
    settings: Settings
    model: LoadedModel
    online: OnlineModel | None  # None for a night without a state
    ids: pa.Array
    vectors: Tensor
    attributes: Tensor

    @classmethod
    def by_night(cls, night: Night) -> "Served":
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
        store = FeatureStore(night.warehouse)
        with night.lock(STORE):
            if not (record := store.state(store.nights())):
                raise PipelineError("The table `current` has no rows yet. Run `gme refresh`.")
            Current(night.warehouse).follow(record.latest)  # in case a refresh was killed before that
            online = load_online_model(night, record.latest)
            rows = Current(night.warehouse).dataset().to_table(["ad_id", "embedding", "attributes"])
        ids = rows["ad_id"].combine_chunks()
        vectors = online.model.vectors_in(rows)
        return cls(night.settings, online.model, online, ids, vectors, tensor_of(rows["attributes"]))

    @classmethod
    def by_state(cls, settings: Settings, state: State) -> "Served":
        tensors = (torch.from_numpy(state.column(name)) for name in ("embedding", "attributes"))
        return cls(settings, state.online.model, state.online, state.ads["ad_id"].combine_chunks(), *tensors)

    def without_vector(self, ids: pa.ChunkedArray) -> pa.ChunkedArray:
        return ids.filter((positions(ids, self.ids) < 0).numpy())

    def probabilities(self, rows: pa.Table, described: pa.Table) -> Tensor:
        """`described` has each row's `ad_id` and attributes, which count only for an ad without a vector."""
        ad = positions(rows["ad_id"], self.ids)
        vectors, attributes = self.vectors[ad], self.attributes[ad]
        if (unknown := ad < 0).any():
            described = described.filter(unknown.numpy())
            _, first, place = np.unique(row_hashes(described), return_index=True, return_inverse=True)
            ads = with_vectors(self.settings, described.take(first))
            found = self.online.unknown_ads(ads) if self.online else self.model.generated_alone(ads)
            vectors[unknown], attributes[unknown] = (each[place] for each in found)
        return predict(self.model, self.online, rows, vectors, attributes)


def predict(model: LoadedModel, online: OnlineModel | None, rows: pa.Table, vectors: Tensor, codes: Tensor) -> Tensor:
    """Return the click probability of each of the `rows`, given its ad's vector and attribute codes."""
    logits = model.core.logits(vectors, codes, model.context(rows))
    if online:
        logits += torch.from_numpy(online.added_logits(rows, codes))
    return logits.sigmoid()
