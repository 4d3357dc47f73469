"""The linear half of our own ranker."""

from torch import Tensor, nn

from gme_core.data import FIRST_CODE, Layout, column_offsets

PRIME = 2**31 - 1


class Wide(nn.Module):
    """An effect for each value, and for pairs of a user and a value, which are hashed.

    `share` is its part of the logit. `user` and `paired` are columns of the codes [attributes | context].
    """

    values: Tensor
    pairs: Tensor
    user: Tensor
    paired: Tensor
    share: Tensor
    bias: Tensor
    offsets: Tensor

    def __init__(
        self, layout: Layout, values: Tensor, pairs: Tensor, user: Tensor, paired: Tensor, share: Tensor, bias: Tensor
    ) -> None:
        super().__init__()
        self.register_buffer("offsets", column_offsets(layout.attributes + layout.context), persistent=False)
        stored = {"values": values, "pairs": pairs, "user": user, "paired": paired, "share": share, "bias": bias}
        for name, tensor in stored.items():
            self.register_buffer(name, tensor)

    def forward(self, codes: Tensor) -> Tensor:
        logits = self.bias + self.values[codes + self.offsets].sum(1)
        if not len(self.paired):
            return logits
        keys, is_known = pair_keys(codes, self.offsets, self.user, self.paired)
        return logits + (self.pairs[keys % len(self.pairs)] * is_known).sum(1)


def pair_keys(codes: Tensor, offsets: Tensor, user: Tensor, paired: Tensor) -> tuple[Tensor, Tensor]:
    """Also whether each pair is one of a known user and a known value."""
    users, values = codes[:, user].long(), codes[:, paired]
    keys = ((users * 1_103_515_245) % PRIME + values + offsets[paired]) * 48_271 % PRIME
    return keys, (users >= FIRST_CODE) & (values >= FIRST_CODE)
