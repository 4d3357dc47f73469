"""Turning a night's tables into the tensors that gme_core takes.

Codes are the vocabulary's integers for feature values. An ad's slot is its row in the table of trained vectors, or -1.
Its content is its ready-made vectors, such as a text's embedding.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from torch import Tensor

from gme_core import Ads, Field, Layout, Rows, TrainingData
from gme_pipeline.jobs.columns import array_of, indices_in
from gme_pipeline.jobs.features.click_spikes import spiked_ad_ids
from gme_pipeline.jobs.features.content import matrix_of
from gme_pipeline.jobs.features.delays import labelled_share
from gme_pipeline.jobs.features.vocabulary import FIRST_KNOWN_CODE, Role, Vocabulary
from gme_pipeline.jobs.graph.rule import earlier_ads_of
from gme_pipeline.jobs.graph.similarity import value_matrix
from gme_pipeline.jobs.models.own_ranker import own_ranker
from gme_pipeline.jobs.runtime.chain import finished_manifest
from gme_pipeline.jobs.runtime.night import Night
from gme_pipeline.jobs.warehouse import duck
from gme_pipeline.jobs.warehouse.files import rows_in_order
from gme_pipeline.schemas.declaration import Table
from gme_pipeline.schemas.tables import AD_SPLIT, ADS, ENDED_ADS, ENDED_NEIGHBORS, ENDED_SPLIT, NEIGHBORS, SHARDS, TASKS

BATCH_ROWS = 100_000
# The name under which the step `samples` records its rate of negative sampling in its manifest, if it chose one.
NEGATIVE_RATE = "share of non-clicks among the training rows"
# For each table of live ads, the table in which `samples` keeps the same for the ended ads.
ENDED = {AD_SPLIT.name: ENDED_SPLIT, ADS.name: ENDED_ADS, NEIGHBORS.name: ENDED_NEIGHBORS}


@dataclass
class TrainingNight(Night):
    """A night that trains. Its split, catalog and graph have the ended ads too."""

    def files(self, table: Table) -> list[str]:
        samples_manifest = self.manifests.get(self.ds, "samples")
        ended_table = ENDED.get(table.name)
        files = super().files(table)
        if samples_manifest and ended_table and ended_table.name in samples_manifest.rows:
            return files + super().files(ended_table)
        return files


def positions(ids: pa.Array | pa.ChunkedArray, among: pa.Array) -> Tensor:
    """Return the index of each of the `ids` in `among`, or -1 for one that is not there."""
    return torch.from_numpy(indices_in(ids, among))


def tensor_of(column: pa.ChunkedArray) -> Tensor:
    """Return a column as a tensor. A column of lists becomes a matrix."""
    return torch.from_numpy(array_of(column))


def with_row_numbers(ids: pa.Array) -> pa.Table:
    """Return a table of the IDs as `ad_id`, with their indices as `_row`."""
    return pa.table({"ad_id": ids, "_row": np.arange(len(ids))})


def layout_of(vocabulary: Vocabulary) -> Layout:
    """Return each field's name, number of codes and width, from which gme_core sizes the embedding tables."""

    def fields(role: Role) -> tuple[Field, ...]:
        return tuple(
            Field(field.name, FIRST_KNOWN_CODE + len(field.values), field.width) for field in vocabulary.fields(role)
        )

    return Layout(fields("attribute"), fields("context"))


def attributes_of(night: Night, vocabulary: Vocabulary, ids: pa.Array) -> Tensor:
    """Return the ads' attribute codes, [ads, columns]. An ad outside the catalog has every attribute missing."""
    ads = rows_in_order(night.dataset(ADS.with_fields(night.settings.ads.embedded_attributes)), ids)
    return torch.from_numpy(vocabulary.encode("attribute", ads))


def content_in(ads: pa.Table, fields: Sequence[Field]) -> Tensor:
    """Return the ads' content vectors side by side, with NaN where an ad lacks one."""
    matrices = (matrix_of(ads, field.name, field.width) for field in fields)
    return torch.from_numpy(np.hstack([np.empty((len(ads), 0), np.float32), *matrices]))


def _contents(night: Night, ids: pa.Array) -> pa.Table:
    """Return the catalog's content vectors of the ads `ids`, in that order."""
    return rows_in_order(night.dataset(ADS.with_fields(night.settings.ads.contents)), ids)


def ads_of(night: Night, vocabulary: Vocabulary, ids: pa.Array, trained_ids: pa.Array, content: Sequence[Field]) -> Ads:
    """Return the ads `ids`, in that order, with the night's edges to the old or trained ones among them."""
    slots = positions(ids, trained_ids)
    is_old = ((slots >= 0) | (positions(ids, old_ids(night)) >= 0)).numpy()
    neighbors = np.full((len(ids), night.settings.graph.neighbors), -1, np.int32)
    with duck.connect() as connection:
        connection.register("ids", with_row_numbers(ids))
        connection.register("edges", night.dataset(NEIGHBORS))
        edges = connection.sql(
            "SELECT ad._row, rank - 1, neighbor._row FROM edges "
            "JOIN ids ad ON ad.ad_id = edges.ad_id JOIN ids neighbor ON neighbor.ad_id = neighbor_id"
        )
        for batch in edges.to_arrow_reader(BATCH_ROWS):
            ad, rank, neighbor = (column.to_numpy() for column in batch.columns)
            neighbors[ad, rank] = np.where(is_old[neighbor], neighbor, -1)
    codes = attributes_of(night, vocabulary, ids)
    return Ads(codes, torch.from_numpy(neighbors), slots, content_in(_contents(night, ids), content))


def old_ids(night: Night) -> pa.Array:
    """Return the sorted IDs of the night's old ads."""
    return night.dataset(AD_SPLIT).to_table(["ad_id"], pc.field("status") == "old")[0].combine_chunks().sort()


def training_data(night: Night, vocabulary: Vocabulary) -> tuple[TrainingData, pa.Array]:
    """Return the night's training data and the IDs of its ads, the old ones first."""
    night = TrainingNight(night.settings, night.ds)
    settings = night.settings
    if ranker := own_ranker(settings):
        old_ad_ids = pa.array(ranker.ad_ids, pa.string())
    else:
        old_ad_ids = _shuffle(old_ids(night), settings.model.seed)
    tasks = night.read(TASKS)  # the impressions that train the generator, for which each ad is a meta-learning task
    task_ad_ids = pc.unique(tasks["ad_id"]).sort()
    new_ad_ids = _shuffle(task_ad_ids.filter(pc.invert(pc.is_in(task_ad_ids, old_ad_ids))), settings.model.seed)
    ids = pa.concat_arrays([old_ad_ids, new_ad_ids])
    counts = rows_in_order(night.dataset(AD_SPLIT), ids)
    impressions, clicks = (torch.tensor(counts[name].fill_null(0).to_numpy()) for name in ("impressions", "clicks"))
    if settings.clicks:  # the counts are scaled up by the clicks that are yet to come
        clicks = (clicks / labelled_share(night)).round().long().minimum(impressions)

    def read_shard(file: str) -> Rows:
        return _rows_by_draw(night.warehouse.read(SHARDS, [file]), old_ad_ids)

    task_rows = _rows_by_draw(tasks, ids)
    contents = _contents(night, ids)
    widths = {name: pc.max(pc.list_value_length(contents[name])).as_py() for name in sorted(settings.ads.contents)}
    # A content vector has no values to encode, so its field has only the reserved codes.
    content = tuple(Field(name, FIRST_KNOWN_CODE, width) for name, width in widths.items() if width)
    data = TrainingData(
        replace(layout_of(vocabulary), content=content),
        ads_of(night, vocabulary, ids, old_ad_ids, content),
        impressions,
        clicks,
        [partial(read_shard, file) for file in night.files(SHARDS)],
        task_rows[task_rows.ad.argsort(stable=True)],
        finished_manifest(night, "samples").shares.get(NEGATIVE_RATE, settings.model.negative_rate),
    )
    if content:
        # The regression of clicks on content weighs each ad by its recency, and leaves out those with a click spike.
        earlier = rows_in_order(earlier_ads_of(night), ids, "recency", "values", "scales")
        spiked_ids = spiked_ad_ids(night)
        recency = tensor_of(earlier["recency"].fill_null(1)).masked_fill(positions(ids, spiked_ids) >= 0, 0)
        data = replace(data, values=value_matrix(earlier), recency=recency)
    return data, ids


def _shuffle(ids: pa.Array | pa.ChunkedArray, seed: int) -> pa.Array:
    return pa.array(ids.take(np.random.default_rng(seed).permutation(len(ids))), pa.string())


def _rows_by_draw(table: pa.Table, ids: pa.Array) -> Rows:
    """Return encoded rows in the order of their draws, which does not depend on how Spark partitioned them."""
    rows = Rows(positions(table["ad_id"], ids), tensor_of(table["context"]), tensor_of(table["label"]).float())
    return rows[tensor_of(table["draw"]).argsort()]
