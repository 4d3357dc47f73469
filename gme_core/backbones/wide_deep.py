from torch import Tensor

from gme_core.backbones.layers import MLP, Backbone


class WideDeep(Backbone):
    """A linear term plus an MLP (Cheng et al., 2016)."""

    def __init__(self, field_count: int, dim: int) -> None:
        super().__init__()
        self.mlp = MLP(field_count * dim)

    def forward(self, fields: Tensor, linear: Tensor) -> Tensor:
        return linear + self.mlp(fields)
