import torch
from torch import Tensor, nn

from gme_core.data import FIRST_CODE, column_offsets
from gme_core.generators.base import Blueprint, Generator, Neighborhood
from gme_core.generators.layers import EG, masked_softmax
from gme_core.ridge import indicators, ridge


class GmeR(Generator):
    """mean + a * R(x_0) + b * sum_j alpha_j (p_j - mean - R(x_j)) + EG(z_0), j = 1..N

    R is a ridge regression of the old ads' vectors on their attribute values x, and the neighbors correct it by
    their own residuals. alpha = softmax(s, t * rarity_1..t * rarity_N), where rarity_j is the share of the ad's
    inverse-frequency weight that neighbor j has too. Meta-learning on unseen ads fits a, b, s, t and EG.
    EG starts at zero, and learns how new ads differ from old ones.
    """

    columns: Tensor
    mean: Tensor
    effect: Tensor
    rarity: Tensor
    residual: Tensor

    def __init__(self, blueprint: Blueprint) -> None:
        super().__init__(blueprint)
        self.blueprint = blueprint
        values = sum(field.size for field in blueprint.attributes)
        self.register_buffer("columns", column_offsets(blueprint.attributes), persistent=False)
        self.register_buffer("mean", torch.zeros(blueprint.dim))
        self.register_buffer("effect", torch.zeros(values, blueprint.dim))
        self.register_buffer("rarity", torch.zeros(values))
        self.register_buffer("residual", torch.zeros(blueprint.old_ads, blueprint.dim))
        self.a, self.b, self.s, self.t = (nn.Parameter(torch.tensor(start)) for start in (1.0, 0.5, 4.0, 4.0))
        self.eg = EG(blueprint.attribute_dim, blueprint.dim, blueprint.gamma)
        self.eg.W.weight.data.zero_()

    def study(self, codes: Tensor, vectors: Tensor, known: Tensor) -> None:
        x = indicators(codes[known], self.blueprint.attributes)
        self.mean[:], self.effect[:] = ridge(x, vectors[known])
        ads_per_value = torch.from_numpy(x.sum(0))
        self.rarity[:] = torch.log((1 + x.shape[0]) / (1 + ads_per_value))
        self.residual[:] = vectors.to(self.mean) - self.mean - self.regression(codes.to(self.columns))

    def regression(self, codes: Tensor) -> Tensor:
        """Return R(x), the ridge regression's prediction for the attribute codes, without its intercept."""
        return self.effect[codes + self.columns].sum(1)

    def attention(self, ads: Neighborhood) -> Tensor:
        values = ads.codes + self.columns
        weight = self.rarity[values[:, 0]] * (ads.codes[:, 0] >= FIRST_CODE)
        shared = (values[:, :1, :, None] == values[:, 1:, None, :]).any(3)
        rarity = (shared * weight[:, None]).sum(2) / weight.sum(1, keepdim=True).clamp(min=1e-6)
        score = torch.cat([self.s.expand(len(rarity), 1), self.t * rarity], 1)
        # With attention off, all the scores become zero, which is average pooling.
        return masked_softmax(score * self.blueprint.attention, ads.trained)

    def equation(self, ads: Neighborhood) -> Tensor:
        correction = (self.attention(ads)[:, 1:, None] * self.residual[ads.slot]).sum(1)
        regressed = self.mean + self.a * self.regression(ads.codes[:, 0])
        # EG is trained only on ads under the threshold, since a ranker may know an old ad by its attributes alone.
        novelty = self.eg(ads.z[:, 0])
        is_new = (ads.ad >= self.blueprint.old_ads).to(novelty.device)[:, None]
        return regressed + self.b * correction + torch.where(is_new, novelty, novelty.detach())
