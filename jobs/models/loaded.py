"""A stored model, ready to score."""

from dataclasses import dataclass
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import torch
from torch import Tensor

from gme_core import Model
from jobs.errors import PipelineError
from jobs.models.own_ranker import own_ranker, own_ranker_digest
from jobs.models.records import VOCABULARY_FILE, Models
from jobs.models.vocabulary import Vocabulary
from jobs.night import Night
from schemas.tables import VOCABULARY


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


def embedding_column(vectors: Tensor) -> pa.Array:
    flat = pa.array(vectors.flatten().numpy())
    return pa.FixedSizeListArray.from_arrays(flat, vectors.shape[1]).cast(pa.list_(pa.float32()))
