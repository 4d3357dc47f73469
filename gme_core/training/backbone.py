"""Trains a `BackboneRanker` on the old ads, streaming the shards."""

import copy
import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits

from gme_core.data import PADDING, Rows, TrainingData
from gme_core.ranker import BackboneRanker
from gme_core.recipe import Recipe
from gme_core.training.census import Census, shards_of, take_census
from gme_core.training.penalties import Penalties, probe
from gme_core.training.popularity import popularity
from gme_core.training.sparse_adam import SparseAdam
from gme_core.training.tasks import Holdout

# Cold-aware training only.
HIDDEN_IDS = 0.5
FEWEST_STEPS_PER_PASS = 100
FEWEST_CLICKS_TO_STEER = 30
PROBE_ROWS = 100_000
ROWS_IN_ALL_PASSES = 20_000_000


def train_backbone(
    data: TrainingData,
    recipe: Recipe,
    holdout: Holdout,
    device: torch.device,
    progress: Callable[[str], None],
) -> BackboneRanker:
    """After each cold-aware pass, unseen ads set each field's penalty, and the best pass is the one kept."""
    census = take_census(data, holdout.known)
    trainer = Trainer(data, recipe, census, device)
    unseen = holdout.fit.thinned(PROBE_ROWS)
    steered = recipe.cold_aware and recipe.unseen_ads and unseen.rarer_outcome() >= FEWEST_CLICKS_TO_STEER
    passes = recipe.passes
    if recipe.cold_aware:
        # A second pass overfits sparse logs, so it is not taken blind.
        passes = min(passes, math.ceil(ROWS_IN_ALL_PASSES / census.rows)) if steered else 1

    best_loss, best = math.inf, None
    for number in range(1, passes + 1):
        progress(f"backbone {recipe.backbone}: pass {number} of {passes} over {census.rows:,} rows")
        order = torch.randperm(len(data.shards), generator=trainer.random).tolist()
        for shard in shards_of(data, holdout.known, order):
            trainer.learn(shard, passes * census.rows)
        if steered:
            loss, pressure = probe(trainer.ranker, trainer.lift(unseen.ads), unseen)
            trainer.penalties.adapt(pressure)
            if loss < best_loss:
                best_loss, best = loss, trainer.frozen()
    return best or trainer.frozen()


class Trainer:
    """The state of one run: dense Adam for the backbone, sparse Adam for the three tables."""

    def __init__(self, data: TrainingData, recipe: Recipe, census: Census, device: torch.device) -> None:
        self.ranker = BackboneRanker(data.layout, data.old_ads, recipe).to(device)
        self.recipe, self.device = recipe, device
        self.random = torch.Generator().manual_seed(recipe.seed)
        self.attributes = data.ads.attributes[: data.old_ads].to(device)
        # Downsampling multiplies the odds by a known factor. Adding it here leaves the ranker unbiased.
        self.sampling_logit = -math.log(data.negative_rate)
        self.batch_size = recipe.batch_size
        self.rows_seen = 0
        self.penalties = Penalties(data.layout, census, device)

        level = popularity(data, recipe)
        self.popularity = (level - level[: data.old_ads].mean()).to(device)
        self.trend = torch.zeros(recipe.embedding_dim, device=device, requires_grad=True)
        self.weight = torch.ones(data.old_ads, device=device)
        if recipe.cold_aware:
            self.ranker.base_logit.fill_(
                math.log(census.clicks / (census.rows - census.clicks)) - self.sampling_logit
            )
            self.batch_size = min(recipe.batch_size, max(32, census.rows // FEWEST_STEPS_PER_PASS))
            # Halfway between counting rows and counting ads: attributes learn from the number of ads.
            weight = data.impressions[: data.old_ads].clamp(min=1) ** -0.5
            self.weight = (weight * census.rows / (weight * census.ads).sum()).to(device)

        self.dense = torch.optim.Adam([self.trend, *self.ranker.parameters()], fused=True)
        tables = self.ranker.ad_vectors, self.ranker.attributes.table, self.ranker.context.table
        self.sparse = [SparseAdam(table) for table in tables]

    def lift(self, ad: Tensor) -> Tensor:
        return self.popularity[ad, None] * self.trend

    def learn(self, shard: Rows, planned_rows: int) -> None:
        shard = shard[torch.randperm(len(shard), generator=self.random)].to(self.device)
        hidden = HIDDEN_IDS if self.recipe.cold_aware else 0
        shown = (torch.rand(len(shard), 1, generator=self.random) >= hidden).to(self.device)
        for start in range(0, len(shard), self.batch_size):
            batch = slice(start, start + self.batch_size)
            annealing = min(1, 2 * (1 - self.rows_seen / planned_rows)) if self.recipe.cold_aware else 1
            self.step(shard[batch], shown[batch], self.recipe.learning_rate * annealing)

    @torch.enable_grad()
    def step(self, rows: Rows, shown: Tensor, learning_rate: float) -> None:
        ranker = self.ranker
        lookups = (ranker.attributes, self.attributes[rows.ad]), (ranker.context, rows.context)
        vectors = ranker.ad_vectors[rows.ad].requires_grad_()
        fields = [embeddings(codes).requires_grad_() for embeddings, codes in lookups]
        logits = ranker(vectors * shown + self.lift(rows.ad), torch.cat(fields, 1)) + self.sampling_logit
        binary_cross_entropy_with_logits(logits, rows.label, self.weight[rows.ad], reduction="sum").backward()
        self.dense.param_groups[0]["lr"] = learning_rate
        self.dense.step()
        self.dense.zero_grad()

        assert vectors.grad is not None
        updates = [(rows.ad, vectors.grad)]
        for (embeddings, codes), field in zip(lookups, fields, strict=True):
            assert field.grad is not None
            row, column = (codes != PADDING).nonzero(as_tuple=True)
            gradient = field.grad.flatten(0, 1).index_select(
                0, row * field.shape[1] + embeddings.fields[column]
            )
            updates.append((codes[row, column] + embeddings.offsets[column], gradient))
        for optimizer, update, penalty in zip(self.sparse, updates, self.penalties.tables, strict=True):
            optimizer.step(*update, learning_rate, penalty if self.recipe.cold_aware else None)
        self.rows_seen += len(rows)

    @torch.no_grad()
    def frozen(self) -> BackboneRanker:
        """A copy whose vectors are the whole story: popularity is folded into them."""
        ranker = copy.deepcopy(self.ranker).requires_grad_(False)
        ranker.ad_vectors += self.lift(torch.arange(len(ranker.ad_vectors)))
        return ranker
