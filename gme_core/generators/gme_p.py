import torch
from torch import Tensor

from gme_core.generators.base import Blueprint, Generator, Neighborhood
from gme_core.generators.layers import EG, GAT


class GmeP(Generator):
    """GAT(EG(z_0), p_1..p_N): a generated vector, refined by the neighbors' trained ones.

    z_0 holds the ad's attribute embeddings, and p_1..p_N are its neighbors' trained ID vectors. GAT is graph attention,
    and EG a tanh layer.
    """

    def __init__(self, blueprint: Blueprint) -> None:
        super().__init__(blueprint)
        self.eg = EG(blueprint.attribute_dim, blueprint.dim, blueprint.gamma)
        self.gat = GAT(blueprint.dim, blueprint.attention)

    def nodes(self, ads: Neighborhood) -> Tensor:
        """Return the vectors to attend over: each ad's generated one, and then its neighbors' trained ones."""
        return torch.cat([self.eg(ads.z[:, :1]), ads.p], 1)

    def equation(self, ads: Neighborhood) -> Tensor:
        return self.gat(self.nodes(ads), ads.trained)

    def attention(self, ads: Neighborhood) -> Tensor:
        return self.gat.alpha(self.nodes(ads), ads.trained)
