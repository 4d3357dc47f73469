from torch import Tensor

from gme_core.backbones.dnn import DNN


class WideDeep(DNN):
    """A linear term plus an MLP (Cheng et al., 2016)."""

    def forward(self, fields: Tensor, linear: Tensor) -> Tensor:
        return linear + self.mlp(fields)
