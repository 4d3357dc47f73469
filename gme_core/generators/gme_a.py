from torch import Tensor

from gme_core.generators.base import Blueprint, Generator, Neighborhood
from gme_core.generators.layers import EG, GAT


class GmeA(Generator):
    """EG(GAT(z_0, z_1..z_N)): attend over the attributes, then generate.

    z_0 holds the ad's attribute embeddings, and z_1..z_N its neighbors'. GAT is graph attention, and EG a tanh layer.
    """

    def __init__(self, blueprint: Blueprint) -> None:
        super().__init__(blueprint)
        self.gat = GAT(blueprint.attribute_dim, blueprint.attention)
        self.eg = EG(blueprint.attribute_dim, blueprint.dim, blueprint.gamma)

    def equation(self, ads: Neighborhood) -> Tensor:
        return self.eg(self.gat(ads.z, ads.present))

    def attention(self, ads: Neighborhood) -> Tensor:
        return self.gat.alpha(ads.z, ads.present)
