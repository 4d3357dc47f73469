from torch import Tensor

from gme_core.backbones.dnn import DNN


class DeepFM(DNN):
    """A linear term, a second-order factorization machine and an MLP (Guo et al., 2017)."""

    def forward(self, fields: Tensor, linear: Tensor) -> Tensor:
        # This is the sum of the inner products of all pairs of fields, computed in linear time.
        pairs = (fields.sum(1).square() - fields.square().sum(1)).sum(1) / 2
        return linear + pairs + self.mlp(fields)
