"""What the backbones share."""

import warnings

import torch
from torch import Tensor, nn

HIDDEN = (256, 128)


class Backbone(nn.Module):
    """Built as `Backbone(field_count, dim)`.

    Maps field embeddings [n, field_count, dim], the ad's ID vector first, and the sum [n] of the values'
    linear weights to logits [n].
    """


def glorot(inputs: int, outputs: int) -> nn.Linear:
    """A Glorot-uniform layer without a bias. Ads without attributes make it empty, which torch warns of."""
    with warnings.catch_warnings(action="ignore"):
        layer = nn.Linear(inputs, outputs, bias=False)
    if layer.weight.numel():
        nn.init.xavier_uniform_(layer.weight)
    return layer


class MLP(nn.Module):
    """ReLU layers without biases over the concatenation of its flattened inputs, ending in one logit."""

    def __init__(self, inputs: int) -> None:
        super().__init__()
        self.hidden = nn.ModuleList(map(glorot, (inputs, *HIDDEN), HIDDEN))
        self.output = glorot(HIDDEN[-1], 1)

    def forward(self, *inputs: Tensor) -> Tensor:
        x = torch.cat([part.flatten(1) for part in inputs], 1)
        for layer in self.hidden:
            x = layer(x).relu_()
        return self.output(x)[:, 0]
