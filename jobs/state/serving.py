"""Click probabilities from published vectors, and from generated ones for ads that have none yet."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from gme_pipeline.jobs.errors import PipelineError
from gme_pipeline.jobs.features.encoder import with_vectors
from gme_pipeline.jobs.models.loaded import LoadedModel, served_vectors
from gme_pipeline.jobs.models.tensors import attributes_of, positions
from gme_pipeline.jobs.runtime.night import Night
from gme_pipeline.jobs.state.outlook import Outlook
from gme_pipeline.jobs.state.record import State
from gme_pipeline.jobs.state.stored import load_outlook, nights_outlook
from gme_pipeline.jobs.warehouse import duck
from gme_pipeline.jobs.warehouse.current import Current
from gme_pipeline.jobs.warehouse.feature_store import FeatureStore
from gme_pipeline.jobs.warehouse.files import STORE
from gme_pipeline.schemas import Settings


@dataclass(frozen=True)
class Served:
    settings: Settings
    model: LoadedModel
    outlook: Outlook | None  # None for a night without a state
    ids: pa.Array
    vectors: Tensor
    attributes: Tensor

    @classmethod
    def by_night(cls, night: Night) -> "Served":
        model, rows = served_vectors(night)
        ids = rows["ad_id"].combine_chunks()
        codes = attributes_of(night, model.vocabulary, ids)
        return cls(night.settings, model, nights_outlook(night, model), ids, model.vectors_in(rows), codes)

    @classmethod
    def by_current(cls, night: Night) -> "Served":
        store = FeatureStore(night.warehouse)
        with night.lock(STORE):
            if not (record := store.state(store.nights())):
                raise PipelineError("The table `current` has no rows yet. Run `gme refresh`.")
            Current(night.warehouse).follow(record.latest)  # in case a refresh was killed before that
            outlook = load_outlook(night, record.latest)
            rows = Current(night.warehouse).dataset().to_table(["ad_id", "embedding", "attributes"])
        codes = torch.tensor(rows["attributes"].combine_chunks().flatten().to_numpy())
        ids, model = rows["ad_id"].combine_chunks(), outlook.model
        return cls(
            night.settings, model, outlook, ids, model.vectors_in(rows), codes.view(len(ids), len(codes) // len(ids))
        )

    @classmethod
    def by_state(cls, settings: Settings, state: State) -> "Served":
        tensors = (torch.from_numpy(state.column(name)) for name in ("embedding", "attributes"))
        return cls(settings, state.outlook.model, state.outlook, state.ads["ad_id"].combine_chunks(), *tensors)

    def without_vector(self, ids: pa.ChunkedArray) -> pa.ChunkedArray:
        return ids.filter((positions(ids, self.ids) < 0).numpy())

    def probabilities(self, rows: pa.Table, described: pa.Table) -> Tensor:
        """`described` has each row's `ad_id` and attributes, which count only for an ad without a vector."""
        ad = positions(rows["ad_id"], self.ids)
        vectors, attributes = self.vectors[ad], self.attributes[ad]
        if (unknown := ad < 0).any():
            described = described.filter(unknown.numpy())
            _, first, place = np.unique(_alike(described), return_index=True, return_inverse=True)
            ads = with_vectors(self.settings, described.take(first))
            found = self.outlook.strangers(ads) if self.outlook else self.model.generated_alone(ads)
            vectors[unknown], attributes[unknown] = (each[place] for each in found)
        return self.model.core.predict(vectors, attributes, self.model.context(rows))


def _alike(rows: pa.Table) -> np.ndarray:
    """A number for each row, equal for equal ones."""
    with duck.connect() as connection:
        return connection.from_arrow(rows).select("hash(*COLUMNS(*))").to_arrow_table()[0].to_numpy()
