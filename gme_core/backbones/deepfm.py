from torch import Tensor

from gme_core.backbones.layers import MLP, Backbone


class DeepFM(Backbone):
    """A linear term, a second-order factorization machine and an MLP (Guo et al., 2017)."""

    def __init__(self, field_count: int, dim: int) -> None:
        super().__init__()
        self.mlp = MLP(field_count * dim)

    def forward(self, fields: Tensor, linear: Tensor) -> Tensor:
        pairs = (fields.sum(1).square() - fields.square().sum(1)).sum(1) / 2
        return linear + pairs + self.mlp(fields)
