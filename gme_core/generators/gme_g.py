from torch import Tensor

from gme_core.generators.base import Blueprint, Generator, Neighborhood
from gme_core.generators.layers import EG, GAT


class GmeG(Generator):
    """GAT(EG(z_0), EG(z_1)..EG(z_N)): generate for the ad and its neighbors, then attend.

    z_0 holds the ad's attribute embeddings, and z_1..z_N its neighbors'. GAT is graph attention, and EG a tanh layer.
    """

    def __init__(self, blueprint: Blueprint) -> None:
        super().__init__(blueprint)
        self.eg = EG(blueprint.attribute_dim, blueprint.dim, blueprint.gamma)
        self.gat = GAT(blueprint.dim, blueprint.attention)

    def equation(self, ads: Neighborhood) -> Tensor:
        return self.gat(self.eg(ads.z), ads.present)

    def attention(self, ads: Neighborhood) -> Tensor:
        return self.gat.alpha(self.eg(ads.z), ads.present)
