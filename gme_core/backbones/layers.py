"""The base class and the layers that the backbones share."""

import warnings

import torch
from torch import Tensor, nn

HIDDEN = (256, 128)


class Backbone(nn.Module):
    """The network of a ranker, built as `Backbone(field_count, dim)`.

    It takes the field embeddings [n, field_count, dim], with the ad's ID vector first, and the sum [n] of the values'
    linear weights. It returns logits [n].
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
        self.hidden = nn.ModuleList(map(glorot, (inputs, *HIDDEN), HIDDEN))
        self.output = glorot(HIDDEN[-1], 1)

    def forward(self, *inputs: Tensor) -> Tensor:
        x = torch.cat([part.flatten(1) for part in inputs], 1)
        for layer in self.hidden:
            x = layer(x).relu_()
        return self.output(x)[:, 0]
