import torch
from torch import Tensor, nn

from gme_core.data import FIRST_KNOWN_CODE, column_offsets, total_size
from gme_core.generators.base import Blueprint, Generator, Neighborhood
from gme_core.generators.layers import EG, masked_softmax
from gme_core.ridge import indicators, ridge


class GmeR(Generator):
    """mean + a * R(x_0) + b * sum_j alpha_j (p_j - mean - R(x_j)) + EG(z_0), j = 1..N

    Index 0 is the ad and 1..N are its neighbors. x is an ad's attribute values, z their embeddings, and p its trained
    ID vector. `mean + R(x)` is a ridge regression of the old ads' vectors on their values, and the neighbors correct it
    by their own residuals.

    alpha = softmax(s, t * overlap_1..t * overlap_N), where overlap_j is the share of the ad's values that neighbor j
    has too, with each value weighted by its rarity. The weight that s takes goes to no neighbor.

    EG is a tanh layer that starts at zero, and learns how new ads differ from old ones. Meta-learning fits it, and the
    scalars a, b, s and t, on ads that the backbone has not seen.
    """

    columns: Tensor  # for each column of attribute codes, the row of `effect` and `rarity` at which its values start
    mean: Tensor  # the regression's intercept
    effect: Tensor  # its coefficients, for each attribute value
    rarity: Tensor  # each value's inverse document frequency among the old ads
    residual: Tensor  # what the regression misses of each old ad's vector

    def __init__(self, blueprint: Blueprint) -> None:
        super().__init__(blueprint)
        self.blueprint = blueprint
        value_count = total_size(blueprint.attributes)
        self.register_buffer("columns", column_offsets(blueprint.attributes), persistent=False)
        self.register_buffer("mean", torch.zeros(blueprint.dim))
        self.register_buffer("effect", torch.zeros(value_count, blueprint.dim))
        self.register_buffer("rarity", torch.zeros(value_count))
        self.register_buffer("residual", torch.zeros(blueprint.old_ads, blueprint.dim))
        self.a = nn.Parameter(torch.tensor(1.0))
        self.b = nn.Parameter(torch.tensor(0.5))
        self.s = nn.Parameter(torch.tensor(4.0))
        self.t = nn.Parameter(torch.tensor(4.0))
        self.eg = EG(blueprint.attribute_dim, blueprint.dim, blueprint.gamma)
        self.eg.W.weight.data.zero_()

    def study(self, codes: Tensor, vectors: Tensor, known: Tensor) -> None:
        """Fit the regression and the rarities on the old ads marked in `known`, and store every old ad's residual."""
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
        is_real_value = ads.codes[:, 0] >= FIRST_KNOWN_CODE  # not padding, missing or unseen
        weight = self.rarity[values[:, 0]] * is_real_value
        # For each ad, neighbor and value of the ad, this says whether the neighbor has that value too.
        is_shared = (values[:, :1, :, None] == values[:, 1:, None, :]).any(3)
        overlap = (is_shared * weight[:, None]).sum(2) / weight.sum(1, keepdim=True).clamp(min=1e-6)
        score = torch.cat([self.s.expand(len(overlap), 1), self.t * overlap], 1)
        # With attention off, all the scores become zero, which is average pooling.
        return masked_softmax(score * self.blueprint.attention, ads.trained)

    def equation(self, ads: Neighborhood) -> Tensor:
        neighbor_weights = self.attention(ads)[:, 1:, None]
        correction = (neighbor_weights * self.residual[ads.slot]).sum(1)
        regressed = self.mean + self.a * self.regression(ads.codes[:, 0])
        # Only new ads pass a gradient to EG, since a ranker may have memorized an old ad by its attributes alone.
        new_ad_term = self.eg(ads.z[:, 0])
        is_new = (ads.ad >= self.blueprint.old_ads).to(new_ad_term.device)[:, None]  # old ads come first in `Ads`
        return regressed + self.b * correction + torch.where(is_new, new_ad_term, new_ad_term.detach())
