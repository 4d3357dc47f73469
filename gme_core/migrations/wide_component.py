"""The ranker of model format 2, which blended the network with a wide (linear) component."""

import torch
from torch import Tensor, nn

from gme_core.data import FIRST_CODE, Layout, column_offsets
from gme_core.ranker import BackboneRanker
from gme_core.recipe import Recipe

PREFIX = "ranker.wide."
PRIME = 2**31 - 1


class BlendedRanker(BackboneRanker):
    """A ranker with a wide component. It predicts as it did when it was stored, until a new model replaces it."""

    def __init__(self, layout: Layout, old_ads: int, recipe: Recipe, weights: dict[str, Tensor]) -> None:
        super().__init__(layout, old_ads, recipe)
        self.wide = nn.Module()
        for name, tensor in weights.items():
            if name.startswith(PREFIX):
                self.wide.register_buffer(name.removeprefix(PREFIX), tensor)
        self.wide.register_buffer("offsets", column_offsets(layout.attributes + layout.context), persistent=False)

    def logits(self, vectors: Tensor, attributes: Tensor, context: Tensor) -> Tensor:
        stored = dict(self.wide.named_buffers())
        codes = torch.cat([attributes, context], 1)
        linear = vectors[:, 0] + stored["bias"] + stored["values"][codes + stored["offsets"]].sum(1)
        paired = stored["paired"]
        if len(paired):
            # The crosses of a user and a value were hashed into one table.
            users = codes[:, stored["user"]].long()
            values = codes[:, paired]
            keys = ((users * 1_103_515_245) % PRIME + values + stored["offsets"][paired]) * 48_271 % PRIME
            is_known = (users >= FIRST_CODE) & (values >= FIRST_CODE)
            linear = linear + (stored["pairs"][keys % len(stored["pairs"])] * is_known).sum(1)
        network = super().logits(vectors, attributes, context)
        return network + stored["share"] * (linear - network)
