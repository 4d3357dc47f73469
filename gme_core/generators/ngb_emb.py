from torch import Tensor

from gme_core.generators.base import Blueprint, Generator, Neighborhood
from gme_core.generators.layers import EG


class NgbEmb(Generator):
    """EG(mean(p_1..p_N)): the neighbors' trained vectors alone.

    p_1..p_N are the ID vectors of those neighbors that have one, and EG is a tanh layer.
    """

    def __init__(self, blueprint: Blueprint) -> None:
        super().__init__(blueprint)
        self.eg = EG(blueprint.dim, blueprint.dim, blueprint.gamma)

    def equation(self, ads: Neighborhood) -> Tensor:
        is_trained = ads.trained[..., None]
        mean_vector = (ads.p * is_trained).sum(1) / is_trained.sum(1).clamp(min=1)
        return self.eg(mean_vector)
