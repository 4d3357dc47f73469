"""The ranker of model format 2, which blended the network with a wide (linear) component."""

import torch
from torch import Tensor, nn

from gme_core.data import FIRST_KNOWN_CODE, Layout, column_offsets
from gme_core.ranker import BackboneRanker
from gme_core.recipe import Recipe

PREFIX = "ranker.wide."  # of the names of the wide component's stored tensors
PRIME = 2**31 - 1  # the modulus of the crosses' hash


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
        """Return the network's logits, moved part of the way toward the wide component's.

        Among the stored tensors, `values` has a weight for each feature value, and `pairs` one for each hashed cross.
        `user` is the column of the user's codes, and `paired` lists the columns that are crossed with it. `share` is
        the wide component's share of the blend.
        """
        stored = dict(self.wide.named_buffers())
        codes = torch.cat([attributes, context], 1)
        wide_logits = vectors[:, 0] + stored["bias"] + stored["values"][codes + stored["offsets"]].sum(1)
        crossed_columns = stored["paired"]
        if len(crossed_columns):
            # The crosses of a user and a value were hashed into one table. The hash must stay as it was then.
            users = codes[:, stored["user"]].long()
            values = codes[:, crossed_columns]
            hashes = ((users * 1_103_515_245) % PRIME + values + stored["offsets"][crossed_columns]) * 48_271 % PRIME
            is_known = (users >= FIRST_KNOWN_CODE) & (values >= FIRST_KNOWN_CODE)
            wide_logits = wide_logits + (stored["pairs"][hashes % len(stored["pairs"])] * is_known).sum(1)
        network_logits = super().logits(vectors, attributes, context)
        return network_logits + stored["share"] * (wide_logits - network_logits)
