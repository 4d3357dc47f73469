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


@dataclass(frozen=True)
class Neighborhood:
    """m ads with N neighbors each. Along the second axis, index 0 is the ad itself.

    `ad` [m] rows in `Ads`; `codes` [m, 1 + N, W] attribute codes; `z` [m, 1 + N, D] their embeddings;
    `present` [m, N] whether the neighbor exists; `slot` [m, N] its slot, or -1 without a trained vector;
    `p` [m, N, k] that vector.
    """

    ad: Tensor
    codes: Tensor
    z: Tensor
    present: Tensor
    slot: Tensor
    p: Tensor

    @property
    def trained(self) -> Tensor:
        return self.slot >= 0


class Generator(nn.Module):
    """Maps a `Neighborhood` to ID vectors [m, k]: its `equation`, scaled and offset as calibration says."""

    scale: Tensor
    offset: Tensor

    def __init__(self, blueprint: Blueprint) -> None:
        super().__init__()
        self.register_buffer("scale", torch.ones(()))
        self.register_buffer("offset", torch.zeros(blueprint.dim))

    def equation(self, ads: Neighborhood) -> Tensor:
        raise NotImplementedError

    def forward(self, ads: Neighborhood) -> Tensor:
        return self.scale * self.equation(ads) + self.offset

    def attention(self, ads: Neighborhood) -> Tensor | None:
        """Weights [m, 1 + N] on the ad and its neighbors, for generators that attend."""
        return None

    def study(self, codes: Tensor, vectors: Tensor, known: Tensor) -> None:
        """Learn in closed form from the old ads marked `known`, before or after meta-learning."""
