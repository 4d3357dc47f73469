"""The two building blocks of Ouyang et al., SIGIR 2021."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from gme_core.backbones.layers import glorot


class EG(nn.Module):
    """The embedding generator: EG(x) = gamma * tanh(W x). Each number of its output lies within `gamma` of zero."""

    def __init__(self, inputs: int, outputs: int, gamma: float) -> None:
        super().__init__()
        self.gamma = gamma
        self.W = glorot(inputs, outputs)

    def forward(self, x: Tensor) -> Tensor:
        return self.gamma * torch.tanh(self.W(x))


class GAT(nn.Module):
    """Graph attention: GAT(h) = ELU(sum_j alpha_j V h_j), alpha = softmax_j LeakyReLU(a . [V h_0 ; V h_j])

    `h` [m, 1 + N, dim] holds a vector for each of m ads, at index 0, and for its N neighbors. `mask` [m, N] marks the
    neighbors that count. Without `attention`, alpha is uniform: average pooling.
    """

    def __init__(self, dim: int, attention: bool) -> None:
        super().__init__()
        self.V = glorot(dim, dim)
        self.a = glorot(2 * dim, 1) if attention else None

    def alpha(self, h: Tensor, mask: Tensor) -> Tensor:
        """Return the attention weights [m, 1 + N]."""
        if self.a is None:
            return masked_softmax(h.new_zeros(h.shape[:2]), mask)
        vh = self.V(h)
        pairs = torch.cat([vh[:, :1].expand_as(vh), vh], 2)
        score = functional.leaky_relu(self.a(pairs)[..., 0], negative_slope=0.2)
        return masked_softmax(score, mask)

    def forward(self, h: Tensor, mask: Tensor) -> Tensor:
        pooled = (self.alpha(h, mask)[..., None] * h).sum(1)
        return functional.elu(self.V(pooled))  # V is linear, so it may follow the sum


def masked_softmax(score: Tensor, mask: Tensor) -> Tensor:
    """Return the softmax of `score` [m, 1 + N] over the ad itself and the neighbors in `mask` [m, N]."""
    is_included = functional.pad(mask, (1, 0), value=True)
    return score.masked_fill(~is_included, -torch.inf).softmax(1)
