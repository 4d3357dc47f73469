import torch
from torch import Tensor

from gme_core.backbones.layers import MLP, Backbone


class PNN(Backbone):
    """An MLP over the fields and their pairwise inner products (Qu et al., 2016)."""

    def __init__(self, field_count: int, dim: int) -> None:
        super().__init__()
        self.mlp = MLP(field_count * dim + field_count * (field_count - 1) // 2)

    def forward(self, fields: Tensor, linear: Tensor) -> Tensor:
        i, j = torch.triu_indices(fields.shape[1], fields.shape[1], offset=1, device=fields.device)
        return self.mlp(fields, (fields @ fields.mT)[:, i, j])
