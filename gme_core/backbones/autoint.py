import torch
from torch import Tensor

from gme_core.backbones.layers import MLP, Backbone, glorot

HEADS = 2
HEAD_DIM = 8


class AutoInt(Backbone):
    """Multi-head self-attention over the fields, with a residual, plus an MLP (Song et al., 2019)."""

    def __init__(self, field_count: int, dim: int) -> None:
        super().__init__()
        self.query, self.key, self.value, self.residual = (glorot(dim, HEADS * HEAD_DIM) for _ in range(4))
        self.output = glorot(field_count * HEADS * HEAD_DIM, 1)
        self.mlp = MLP(field_count * dim)

    def forward(self, fields: Tensor, linear: Tensor) -> Tensor:
        # Each of the three is [rows, heads, fields, HEAD_DIM].
        q, k, v = (
            layer(fields).unflatten(2, (HEADS, HEAD_DIM)).transpose(1, 2)
            for layer in (self.query, self.key, self.value)
        )
        # Attention is written out, because the fused attention kernels have no second derivative.
        attention = torch.softmax(q @ k.mT, dim=-1)
        attended = (attention @ v).transpose(1, 2).flatten(2)  # the heads, side by side
        interacted = torch.relu(attended + self.residual(fields))
        return self.output(interacted.flatten(1))[:, 0] + self.mlp(fields)
