"""A stored model, ready to score."""

from dataclasses import dataclass
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import torch
from torch import Tensor

from gme_core import Model
from gme_pipeline.jobs.errors import PipelineError
from gme_pipeline.jobs.features.vocabulary import Vocabulary
from gme_pipeline.jobs.models.own_ranker import own_ranker, own_ranker_digest
from gme_pipeline.jobs.runtime.night import Night
from gme_pipeline.jobs.warehouse.feature_store import FeatureStore
from gme_pipeline.jobs.warehouse.models import VOCABULARY_FILE, Models
from gme_pipeline.schemas.tables import VOCABULARY


@dataclass(frozen=True)
class LoadedModel:
    version: str
    core: Model
    vocabulary: Vocabulary
    ad_ids: pa.Array  # of `core.ad_vectors`

    def context(self, rows: pa.Table) -> Tensor:
        return torch.from_numpy(self.vocabulary.encode("context", rows))

    def vectors_in(self, rows: pa.Table) -> Tensor:
        """The column `embedding`: [rows, k]."""
        values = torch.tensor(pc.list_flatten(rows["embedding"]).to_numpy())
        return values.reshape(len(rows), self.core.ad_vectors.shape[1])


def load_model(night: Night, version: str | None) -> LoadedModel:
    assert version, "every step from train on records its model"
    models = Models(night.warehouse)
    record, advice = models.record(version), f"Run `gme run --date {night.ds}` to replace it."
    if not record or not models.is_intact(record):
        raise PipelineError(f"Model {version} is missing or damaged. {advice}")
    if record.own_ranker != own_ranker_digest(night.settings):
        raise PipelineError(f"Model {version} was made for another ranker than model.ranker gives now. {advice}")
    folder = models.folder(version)
    return LoadedModel(
        version,
        Model.load(Path(folder), "cpu", own_ranker(night.settings)),
        Vocabulary.from_table(night.warehouse.read(VOCABULARY, [f"{folder}/{VOCABULARY_FILE}"])),
        models.ad_ids(version),
    )


def served_vectors(night: Night) -> tuple[LoadedModel, pa.Table]:
    """The model of the night's published vectors, and `ad_id`, `embedding` and `source` of trained and new ads."""
    store = FeatureStore(night.warehouse)
    if night.ds not in store.nights():
        raise PipelineError(f"Night {night.ds} is not published. Run `gme run --date {night.ds}`, or see `gme status`.")
    model = load_model(night, store.model_version(night.ds))
    published = store.read(night.ds).select(["ad_id", "embedding", "source"])
    trained = [model.ad_ids, embedding_column(model.core.ad_vectors), pa.repeat("trained", len(model.ad_ids))]
    return model, pa.concat_tables([pa.table(trained, schema=published.schema), published]).sort_by("ad_id")


def embedding_column(vectors: Tensor) -> pa.Array:
    flat = pa.array(vectors.flatten().numpy())
    return pa.FixedSizeListArray.from_arrays(flat, vectors.shape[1]).cast(pa.list_(pa.float32()))
