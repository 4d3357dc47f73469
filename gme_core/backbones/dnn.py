from torch import Tensor

from gme_core.backbones.layers import MLP, Backbone


class DNN(Backbone):
    """An MLP over the concatenated fields."""

    def __init__(self, field_count: int, dim: int) -> None:
        super().__init__()
        self.mlp = MLP(field_count * dim)

    def forward(self, fields: Tensor, linear: Tensor) -> Tensor:
        return self.mlp(fields)
