"""The base class and the layers that the backbones share."""

import warnings
from itertools import pairwise

import torch
from torch import Tensor, nn

HIDDEN = (256, 128)  # the widths of the MLP's hidden layers


class Backbone(nn.Module):
    """The network of a ranker, built as `Backbone(field_count, dim)`.

    A field is one feature. For n rows, `forward(fields, linear)` takes the fields' embeddings [n, field_count, dim],
    with the ad's ID vector first, and the sum [n] of their values' linear weights. It returns logits [n].
    """


def glorot(inputs: int, outputs: int) -> nn.Linear:
    """Return a Glorot-uniform layer without a bias.

    For ads without attributes the layer is empty, so torch's warning about that is silenced.
    """
    with warnings.catch_warnings(action="ignore"):
        layer = nn.Linear(inputs, outputs, bias=False)
    if layer.weight.numel():
        nn.init.xavier_uniform_(layer.weight)
    return layer


class MLP(nn.Module):
    """ReLU layers without biases over the concatenation of its flattened inputs, ending in one logit."""

    def __init__(self, inputs: int) -> None:
        super().__init__()
        widths = (inputs, *HIDDEN)
        self.hidden = nn.ModuleList([glorot(fan_in, fan_out) for fan_in, fan_out in pairwise(widths)])
        self.output = glorot(HIDDEN[-1], 1)

    def forward(self, *inputs: Tensor) -> Tensor:
        x = torch.cat([part.flatten(1) for part in inputs], 1)
        for layer in self.hidden:
            x = layer(x).relu_()
        return self.output(x)[:, 0]
