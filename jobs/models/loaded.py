"""A stored model, ready to score."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import pyarrow as pa
import pyarrow.compute as pc
import torch
from torch import Tensor

from gme_core import Ads, Model, Ranker
from gme_core.model import DESCRIPTION, WEIGHTS
from gme_pipeline.jobs.columns import list_column, list_matrix
from gme_pipeline.jobs.errors import PipelineError
from gme_pipeline.jobs.features.vocabulary import Vocabulary
from gme_pipeline.jobs.models.choice import incompatibility
from gme_pipeline.jobs.models.own_ranker import own_ranker, own_ranker_digest
from gme_pipeline.jobs.models.ranker_copy import COPY_FILE, restore_ranker
from gme_pipeline.jobs.models.tensors import ads_of, content_in
from gme_pipeline.jobs.runtime.night import Night
from gme_pipeline.jobs.runtime.threads import Item, Result, map_ahead
from gme_pipeline.jobs.warehouse.feature_store import FeatureStore
from gme_pipeline.jobs.warehouse.models import AD_IDS, AD_IDS_FILE, VOCABULARY_FILE, Models
from gme_pipeline.jobs.warehouse.states import Snapshot, StateFolder
from gme_pipeline.schemas.tables import SHARDS, VOCABULARY

TEST_ADS_FILE = "judges.parquet"  # the test ads, which the model learned nothing from
CONTEXTS_FILE = "contexts.parquet"
CONTEXTS = SHARDS.only("context")
TYPICAL_CONTEXTS = 8  # the number of contexts over which an ad's logit is averaged


@dataclass(frozen=True)
class LoadedModel:
    """A network and its generator (`core`), with the vocabulary that turns feature values into their integer codes."""

    version: str
    core: Model
    vocabulary: Vocabulary
    ad_ids: pa.Array  # the ID of each row of `core.ad_vectors`
    contexts: Tensor | None  # the contexts that a logit is averaged over: those of a few training rows, if any

    def context(self, rows: pa.Table) -> Tensor:
        """Return the codes of the rows' context features."""
        return torch.from_numpy(self.vocabulary.encode("context", rows))

    def ads(self, night: Night, ids: pa.Array) -> Ads:
        """Return the night's ads `ids` as this model's generator takes them."""
        return ads_of(night, self.vocabulary, ids, self.ad_ids, self.core.layout.content)

    def generated_alone(self, ads: pa.Table) -> tuple[Tensor, Tensor]:
        """Return the vectors that these rows of a catalog get without neighbors, and their attribute codes."""
        codes = torch.from_numpy(self.vocabulary.encode("attribute", ads))
        no_slots = torch.full((len(ads),), -1)  # a slot is the row of an ad's trained vector
        no_neighbors = no_slots[:, None].int()
        alone = Ads(codes, no_neighbors, no_slots, content_in(ads, self.core.layout.content))
        return self.core.generate(alone, torch.arange(len(ads))), codes

    def map_blocks(self, function: Callable[[Item], Result], blocks: Iterable[Item]) -> Iterator[Result]:
        """Apply a function that calls the ranker to each block, on several threads unless the ranker is the user's.

        Nothing requires a user's ranker to be safe for threads.
        """
        return map_ahead(function, blocks) if self.core.stores_ranker else map(function, blocks)

    def vectors_in(self, rows: pa.Table) -> Tensor:
        """Return the column `embedding` as a matrix, with a row for each ad."""
        return torch.tensor(list_matrix(rows["embedding"], self.core.ad_vectors.shape[1]))


def load_model(night: Night, version: str | None, as_it_served: bool = False) -> LoadedModel:
    """Load a stored model, after checking that it is intact and fits the settings.

    `as_it_served` is for measuring: it brings back the weights of a user's ranker that has changed since.
    """
    assert version, "every step from train on records its model"
    models = Models(night.warehouse)
    record = models.record(version)
    advice = f"Run `gme run --date {night.ds}` to replace it."
    if not record or not models.is_intact(record):
        raise PipelineError(f"Model {version} is missing or damaged. {advice}")
    if reason := incompatibility(record, night.settings):
        raise PipelineError(f"Model {version} cannot serve: {reason}. {advice}")
    folder = models.folder(version)
    ranker = own_ranker(night.settings)
    if record.own_ranker == own_ranker_digest(night.settings):
        return model_in(night, folder, version, ranker)
    if as_it_served and ranker and record.own_ranker:
        with night.warehouse.storage.on_disk(folder, COPY_FILE) as local:
            return model_in(night, folder, version, restore_ranker(ranker, _vocabulary_in(night, folder), local))
    raise PipelineError(f"Model {version} was made for another ranker than model.ranker gives now. {advice}")


def model_in(night: Night, folder: str, version: str, ranker: Ranker | None) -> LoadedModel:
    """Load the model whose files are in `folder`, without any checks."""
    ids = night.warehouse.read(AD_IDS, [f"{folder}/{AD_IDS_FILE}"])["ad_id"].combine_chunks()
    contexts = None
    file = f"{folder}/{CONTEXTS_FILE}"
    if night.warehouse.storage.exists(file):
        contexts = torch.tensor(night.warehouse.read(CONTEXTS, [file])[0].to_pylist(), dtype=torch.int32)
    with night.warehouse.storage.on_disk(folder, WEIGHTS, DESCRIPTION) as local:
        return LoadedModel(version, Model.load(local, "cpu", ranker), _vocabulary_in(night, folder), ids, contexts)


def _vocabulary_in(night: Night, folder: str) -> Vocabulary:
    return Vocabulary.from_table(night.warehouse.read(VOCABULARY, [f"{folder}/{VOCABULARY_FILE}"]))


def served_vectors(night: Night) -> tuple[LoadedModel, pa.Table]:
    """Return a published night's model, and the `ad_id`, `embedding` and `source` of its trained and new ads."""
    store = FeatureStore(night.warehouse)
    if night.ds not in store.nights():
        raise PipelineError(f"Night {night.ds} is not published. Run `gme run --date {night.ds}`, or see `gme status`.")
    model = load_model(night, store.model_version(night.ds))
    return model, with_trained(model, store.read(night.ds))


def with_trained(model: LoadedModel, vectors: pa.Table) -> pa.Table:
    """Return the published `vectors` of new ads together with the model's trained ones, sorted by ID."""
    published = vectors.select(["ad_id", "embedding", "source"])
    trained = [model.ad_ids, list_column(model.core.ad_vectors.numpy()), pa.repeat("trained", len(model.ad_ids))]
    return pa.concat_tables([pa.table(trained, schema=published.schema), published]).sort_by("ad_id")


def with_states_vectors(ads: pa.Table, folder: StateFolder, snapshot: Snapshot) -> pa.Table:
    """Give the trained ones among the `ads` their vectors from a night's state, which the online model has adjusted.

    An ad that has ended is in no state, and keeps its trained vector.
    """
    if snapshot.serves_trained_vectors:
        return ads
    trained_blocks = [
        block.select(ads.column_names).filter(pc.field("source") == "trained")
        for block in folder.blocks(snapshot.blocks)
    ]
    trained = pa.concat_tables(trained_blocks).cast(ads.schema)
    others = ads.filter(~pc.field("ad_id").isin(trained["ad_id"].combine_chunks()))
    return pa.concat_tables([others, trained]).sort_by("ad_id")
