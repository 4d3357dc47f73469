"""The frozen CTR model for which the generators make ID vectors.

In the shapes, n counts rows and k is the length of an ID vector. W is the number of columns of an ad's attribute codes,
and D the total length of their embeddings.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Protocol

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from gme_core.backbones import BACKBONES
from gme_core.data import Layout
from gme_core.embeddings import INITIAL_STD, FieldEmbeddings
from gme_core.recipe import Recipe

# A CPU is fastest while a batch's activations fit its cache, and a GPU when it launches few kernels.
CPU_BATCH_ROWS = 1024
GPU_BATCH_ROWS = 32_768


class Ranker(Protocol):
    """All that generators, meta-learning and warm-up need of a ranker. Inputs are on the device of its vectors."""

    @property
    def ad_vectors(self) -> Tensor:
        """Return the old ads' trained ID vectors: float32 [old ads, k]. `Ads.slot` says which row is whose."""

    def embed_attributes(self, attributes: Tensor) -> Tensor:
        """Return the concatenated embeddings [n, D] of the attribute codes [n, W]."""

    def logits(self, vectors: Tensor, attributes: Tensor, context: Tensor) -> Tensor:
        """Return one logit per row, independent of the other rows and twice differentiable in `vectors` [n, k]."""


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seed the global random stream, from which layers draw their initial weights, and restore it afterwards."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        yield


class BackboneRanker(nn.Module):
    """The built-in ranker: embedding tables in front of a backbone."""

    ad_vectors: Tensor
    base_logit: Tensor  # a constant, which cold-aware training sets to the logit of the log's click rate

    def __init__(self, layout: Layout, old_ads: int, recipe: Recipe) -> None:
        super().__init__()
        dim = recipe.embedding_dim
        field_count = 1 + len(layout.attributes) + len(layout.context)  # the first field is the ad's ID
        # `Recipe` explains these two.
        self.cold_aware = recipe.cold_aware
        self.reserves_first_coordinate = recipe.reserves_first_coordinate
        with seeded(recipe.seed):
            self.attributes = FieldEmbeddings(layout.attributes, dim)
            self.context = FieldEmbeddings(layout.context, dim)
            self.backbone = BACKBONES[recipe.backbone](field_count, dim)
            self.register_buffer("ad_vectors", torch.randn(old_ads, dim) * INITIAL_STD)
        self.register_buffer("base_logit", torch.zeros(()))

    def embed_attributes(self, attributes: Tensor) -> Tensor:
        return self.attributes(attributes)[..., :-1].flatten(1)  # without the linear weights

    def logits(self, vectors: Tensor, attributes: Tensor, context: Tensor) -> Tensor:
        return self(vectors, torch.cat([self.attributes(attributes), self.context(context)], 1))

    def forward(self, vectors: Tensor, embedded: Tensor) -> Tensor:
        """Return the logits [n]. For each field but the ID, `embedded` holds its embedding and then a linear weight."""
        network_input = vectors
        if self.reserves_first_coordinate:
            # The online model later adds to the first number, which must reach the logit by the direct path alone.
            network_input = pad(vectors[:, 1:], (1, 0))  # puts a zero in its place
        fields = torch.cat([network_input[:, None], embedded[..., :-1]], 1)
        linear_term = embedded[..., -1].sum(1)
        logits = self.backbone(fields, linear_term)
        if self.cold_aware:
            # By this direct path, a vector can raise or lower its ad however little the network learned.
            return logits + vectors[:, 0] + self.base_logit
        return logits


def batch_rows(count: int, device: torch.device, most: int = GPU_BATCH_ROWS) -> Iterator[slice]:
    """Cut `count` rows into slices of the size that suits the device, and of at most `most` rows."""
    size = min(most, CPU_BATCH_ROWS if device.type == "cpu" else GPU_BATCH_ROWS)
    return (slice(start, start + size) for start in range(0, count, size))


@torch.no_grad()
def batched_logits(ranker: Ranker, vectors: Tensor, attributes: Tensor, ad: Tensor, context: Tensor) -> Tensor:
    """Return the logits of any number of rows, on the CPU. `ad` indexes `vectors` and `attributes`."""
    device = ranker.ad_vectors.device
    logits = torch.empty(len(ad))
    for rows in batch_rows(len(ad), device):
        inputs = vectors[ad[rows]], attributes[ad[rows]], context[rows]
        logits[rows] = ranker.logits(*(tensor.to(device) for tensor in inputs))
    return logits


@torch.enable_grad()
def logits_and_slopes(ranker: Ranker, vectors: Tensor, attributes: Tensor, context: Tensor) -> tuple[Tensor, Tensor]:
    """Return each row's logit [n], and its gradient with respect to that row's vector [n, k]."""
    vectors = vectors.detach().requires_grad_()
    logits = ranker.logits(vectors, attributes, context)
    return logits.detach(), torch.autograd.grad(logits.sum(), vectors)[0]
