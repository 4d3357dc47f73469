"""MovieLens under a protocol, or published split: the rows to learn from, and the new movies' warm-up and test rows."""

import math
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from torch import Tensor

from gme_core import Ads, Recipe, Rows, TrainingData
from gme_pipeline.jobs.backtest.movielens.source import WARM_ROWS
from gme_pipeline.jobs.backtest.movielens.tables import Tables
from gme_pipeline.jobs.errors import PipelineError
from gme_pipeline.jobs.features.vocabulary import Vocabulary
from gme_pipeline.jobs.models.tensors import layout_of, positions
from gme_pipeline.jobs.state.vectors import with_edges
from gme_pipeline.jobs.steps.samples.training import SHARD_ROWS


@dataclass(frozen=True)
class Fold:
    """The training data and the new movies' warm-up and test rows.

    `new` holds the new movies' indices in `data.ads`, and the `ad` of `warm_up` and `test` indexes `new`. The four
    Arrow tables have the same movies and rows before they were encoded. `seen_ratings` are those that are trained on,
    in random order.
    """

    data: TrainingData
    new: Tensor
    warm_up: Rows
    test: Rows
    vocabulary: Vocabulary
    movies: pa.Table
    seen_ratings: pa.Table
    warm_up_ratings: pa.Table
    test_ratings: pa.Table

    @property
    def test_ids(self) -> pa.Table:
        return self.test_ratings.select(["user_id", "ad_id"])


def fold_of(tables: Tables, recipe: Recipe, neighbors: int, extra_data: bool, validate: bool) -> Fold:
    """Split and encode the ratings as the protocol says.

    `extra_data` adds the movies that the protocol leaves out. `validate` tests on the last round of warm-up.
    """
    protocol = tables.protocol
    vocabulary = tables.vocabulary(recipe)
    random = np.random.default_rng(recipe.seed)
    movies = tables.ads()
    ratings = tables.ratings()
    is_old = pc.field("_status") == "old"
    is_rated_enough = pc.field("impressions") >= protocol.fewest
    old = movies.filter(is_old)
    new = movies.filter(~is_old & is_rated_enough)
    left_out = movies.filter(~is_rated_enough)
    if not len(old) or not len(new):
        raise PipelineError(
            f"Protocol {protocol.name} finds {len(old)} old and {len(new)} new movies in {tables.data}."
        )
    # `TrainingData` wants the old ads first, in random order.
    shuffled = [group.take(random.permutation(len(group))) for group in (old, left_out)]
    movies = pa.concat_tables([*shuffled, new])
    ids = movies["ad_id"].combine_chunks()
    first_new = len(old) + len(left_out)

    # The paper's recipe, which alone trains its generator on old ads, also gets the paper's graph.
    edges = tables.edges(neighbors, recipe.seed, uses_paper_recipe=not recipe.unseen_ads)
    graph = torch.full((len(ids), neighbors), -1, dtype=torch.int32)  # each movie's neighbors by rank, or -1 for none
    rank = torch.tensor(edges["rank"].to_numpy())
    graph[positions(edges["ad_id"], ids), rank - 1] = positions(edges["neighbor_id"], ids).int()
    attributes = torch.from_numpy(vocabulary.encode("attribute", movies))
    embedding_rows = positions(ids, ids[: len(old)])  # only old movies have a trained vector, and the others get -1
    ads = Ads(attributes, graph, embedding_rows)

    if protocol.by_time:  # ties in time are ordered by the user
        order = np.lexsort((ratings["user_id"].cast(pa.int64()).to_numpy(), ratings["event_time"].to_numpy()))
        ratings = ratings.take(order)
    context = vocabulary.encode("context", ratings)
    label = np.array(ratings["label"], np.float32)
    rows = Rows(positions(ratings["ad_id"], ids), torch.from_numpy(context), torch.from_numpy(label))

    seen_movie_count = first_new if extra_data else len(old)
    [seen_indices] = torch.nonzero(rows.ad < seen_movie_count, as_tuple=True)
    seen_indices = seen_indices[torch.from_numpy(random.permutation(len(seen_indices)))]
    seen = rows[seen_indices]
    old_rows = seen[seen.ad < len(old)]
    shard_count = math.ceil(len(old_rows) / SHARD_ROWS)
    # A shard is a function that loads its rows.
    shards = [partial(old_rows.__getitem__, slice(first, None, shard_count)) for first in range(shard_count)]
    data = TrainingData(
        layout_of(vocabulary),
        ads,
        impressions=seen.ad.bincount(minlength=len(ads)),
        clicks=seen.ad[seen.label > 0].bincount(minlength=len(ads)),
        shards=shards,
        tasks=seen[seen.positions() < tables.settings.model.rows_per_ad],  # the rows that train the generator
    )

    position = rows.positions()  # of each row among its movie's rows
    is_new = rows.ad >= first_new
    rows = replace(rows, ad=rows.ad - first_new)
    test_start, test_end = WARM_ROWS[-2:] if validate else (WARM_ROWS[-1], len(rows))
    is_test = is_new & (position >= test_start) & (position < test_end)
    is_warm_up = is_new & (position < test_start)
    return Fold(
        data=data,
        new=torch.arange(first_new, len(ads)),
        warm_up=rows[is_warm_up],
        test=rows[is_test],
        vocabulary=vocabulary,
        movies=with_edges(movies, edges),
        seen_ratings=ratings.take(seen_indices.numpy()),
        warm_up_ratings=ratings.filter(is_warm_up.numpy()),
        test_ratings=ratings.filter(is_test.numpy()),
    )
