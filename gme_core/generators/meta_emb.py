from torch import Tensor

from gme_core.generators.base import Blueprint, Generator, Neighborhood
from gme_core.generators.layers import EG


class MetaEmb(Generator):
    """EG(z_0): the ad's own attributes alone (Pan et al., SIGIR 2019).

    z_0 holds the ad's attribute embeddings, and EG is a tanh layer.
    """

    def __init__(self, blueprint: Blueprint) -> None:
        super().__init__(blueprint)
        self.eg = EG(blueprint.attribute_dim, blueprint.dim, blueprint.gamma)

    def equation(self, ads: Neighborhood) -> Tensor:
        return self.eg(ads.z[:, 0])
