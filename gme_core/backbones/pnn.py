import torch
from torch import Tensor

from gme_core.backbones.layers import MLP, Backbone


class PNN(Backbone):
    """An MLP over the fields and their pairwise inner products (Qu et al., 2016)."""

    def __init__(self, field_count: int, dim: int) -> None:
        super().__init__()
        pair_count = field_count * (field_count - 1) // 2
        self.mlp = MLP(field_count * dim + pair_count)

    def forward(self, fields: Tensor, linear: Tensor) -> Tensor:
        i, j = torch.triu_indices(fields.shape[1], fields.shape[1], offset=1, device=fields.device)
        inner_products = (fields @ fields.mT)[:, i, j]  # each pair of fields once
        return self.mlp(fields, inner_products)
