from torch import Tensor

from gme_core.generators.base import Blueprint, Generator, Neighborhood
from gme_core.generators.layers import EG


class NgbEmb(Generator):
    """EG(mean(p_1..p_N)): the neighbors' trained vectors alone."""

    def __init__(self, blueprint: Blueprint) -> None:
        super().__init__(blueprint)
        self.eg = EG(blueprint.dim, blueprint.dim, blueprint.gamma)

    def equation(self, ads: Neighborhood) -> Tensor:
        trained = ads.trained[..., None]
        return self.eg((ads.p * trained).sum(1) / trained.sum(1).clamp(min=1))
