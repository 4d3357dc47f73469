"""What a generator is given, and what it must do."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from gme_core.data import Field


@dataclass(frozen=True)
class Blueprint:
    """The sizes and settings that a generator is built from."""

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
    """m ads with N neighbors each. Along the second axis, index 0 is the ad itself.

    `ad` [m] rows in `Ads`; `codes` [m, 1 + N, W] attribute codes; `z` [m, 1 + N, D] their embeddings;
    `present` [m, N] whether the neighbor exists; `slot` [m, N] its slot, or -1 without a trained vector;
    `p` [m, N, k] that vector; `content` [m, d] the ad's own.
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
        return self.slot >= 0


class Generator(nn.Module):
    """Maps a `Neighborhood` to ID vectors [m, k]: its `equation` plus its content's effect, as calibrated."""

    scale: Tensor
    offset: Tensor
    content_center: Tensor
    content_effect: Tensor

    def __init__(self, blueprint: Blueprint) -> None:
        super().__init__()
        self.register_buffer("scale", torch.ones(()))
        self.register_buffer("offset", torch.zeros(blueprint.dim))
        width = sum(field.width for field in blueprint.content)
        self.register_buffer("content_center", torch.zeros(width), persistent=bool(width))
        self.register_buffer("content_effect", torch.zeros(width, blueprint.dim), persistent=bool(width))

    def equation(self, ads: Neighborhood) -> Tensor:
        raise NotImplementedError

    def forward(self, ads: Neighborhood) -> Tensor:
        said = 0 if ads.content is None else self.of_content(ads.content)
        return self.scale * (self.equation(ads) + said) + self.offset

    def of_content(self, content: Tensor) -> Tensor:
        return (content.to(self.offset) - self.content_center).nan_to_num() @ self.content_effect

    def attention(self, ads: Neighborhood) -> Tensor | None:
        """Weights [m, 1 + N] on the ad and its neighbors, for generators that attend."""
        return None

    def study(self, codes: Tensor, vectors: Tensor, known: Tensor) -> None:
        """Learn in closed form from the old ads marked `known`, before or after meta-learning."""
