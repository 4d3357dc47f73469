"""The base class of the generators, and the records that they are given."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from gme_core.data import Field, total_width


@dataclass(frozen=True)
class Blueprint:
    """The configuration that a generator is built from.

    `attribute_dim` is the length D of an ad's concatenated attribute embeddings, and `dim` the length k of an ID
    vector. `old_ads` is their number. `gamma` bounds each number that the embedding generator `EG` of `layers.py`
    outputs. Without `attention`, neighbors are pooled by their average. `content` describes an ad's dense inputs, such
    as the embedding of its image or headline, whose total length is d.
    """

    attributes: tuple[Field, ...]
    attribute_dim: int
    dim: int
    old_ads: int
    gamma: float = 1.0
    attention: bool = True
    seed: int = 0
    content: tuple[Field, ...] = ()


@dataclass(frozen=True)
class Neighborhood:
    """A batch of m ads with N neighbors each. Along an axis of length 1 + N, index 0 is the ad itself.

    `ad` [m] holds the ads' rows in `Ads`.
    `codes` [m, 1 + N, W] holds the W columns of attribute codes, and `z` [m, 1 + N, D] their embeddings.
    `present` [m, N] says whether each neighbor exists.
    `slot` [m, N] is the row of the neighbor's trained ID vector in the ranker, and `p` [m, N, k] is that vector.
    Where a neighbor has none, its slot is -1 and its `p` is meaningless.
    `content` [m, d] holds the ads' own content vectors.

    The letters `z` and `p` are those of Ouyang et al., SIGIR 2021.
    """

    ad: Tensor
    codes: Tensor
    z: Tensor
    present: Tensor
    slot: Tensor
    p: Tensor
    content: Tensor | None = None

    @property
    def trained(self) -> Tensor:
        """Return whether each neighbor has a trained vector: [m, N]."""
        return self.slot >= 0


class Generator(nn.Module):
    """A module that maps a `Neighborhood` to ID vectors [m, k].

    The result is the subclass's `equation` plus the content's effect, calibrated by `scale` and `offset`.
    """

    scale: Tensor
    offset: Tensor
    content_center: Tensor
    content_effect: Tensor

    def __init__(self, blueprint: Blueprint) -> None:
        super().__init__()
        self.register_buffer("scale", torch.ones(()))
        self.register_buffer("offset", torch.zeros(blueprint.dim))
        width = total_width(blueprint.content)
        has_content = bool(width)  # without content, the next two are not saved
        self.register_buffer("content_center", torch.zeros(width), persistent=has_content)
        self.register_buffer("content_effect", torch.zeros(width, blueprint.dim), persistent=has_content)

    def equation(self, ads: Neighborhood) -> Tensor:
        """Return the vectors [m, k] before the content's effect and the calibration are applied."""
        raise NotImplementedError

    def forward(self, ads: Neighborhood) -> Tensor:
        from_content = 0 if ads.content is None else self.content_term(ads.content)
        return self.scale * (self.equation(ads) + from_content) + self.offset

    def content_term(self, content: Tensor) -> Tensor:
        """Return what the ads' content [m, d] adds to their vectors [m, k]. Missing content is NaN, and adds 0."""
        return (content.to(self.offset) - self.content_center).nan_to_num() @ self.content_effect

    def attention(self, ads: Neighborhood) -> Tensor | None:
        """Return the weights [m, 1 + N] on the ad and its neighbors, or None if the generator has no attention."""
        return None

    def study(self, codes: Tensor, vectors: Tensor, known: Tensor) -> None:
        """Fit the part of the generator, if any, that is solved for directly and not meta-learned.

        `codes` and `vectors` hold all old ads' attribute codes and trained vectors, and `known` marks those to fit on.
        This may be called again after meta-learning.
        """
