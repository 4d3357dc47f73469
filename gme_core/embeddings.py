"""One embedding table for the values of many fields."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from gme_core.data import PADDING, Field, column_fields, column_offsets

# The paper draws every embedding from a normal distribution of this standard deviation.
INITIAL_STD = 0.01


class FieldEmbeddings(nn.Module):
    """A table in which each value has `dim` embedding columns and then its linear weight. Padding stays zero."""

    table: Tensor
    offsets: Tensor
    fields: Tensor

    def __init__(self, fields: Sequence[Field], dim: int) -> None:
        super().__init__()
        self.field_count = len(fields)
        self.register_buffer("offsets", column_offsets(fields), persistent=False)
        self.register_buffer("fields", column_fields(fields), persistent=False)
        value_count = sum(field.size for field in fields)
        # The table is a buffer and not a parameter, because training updates only the rows of each batch.
        self.register_buffer("table", torch.randn(value_count, dim + 1).mul_(INITIAL_STD))
        self.table[:, -1] = 0
        self.table[self.offsets + PADDING] = 0

    def forward(self, codes: Tensor) -> Tensor:
        """Return the sum of each field's values [n, fields, dim + 1], given their codes [n, columns]."""
        count, columns = codes.shape
        if not codes.numel():
            return self.table.new_zeros(count, self.field_count, self.table.shape[1])
        first_columns = torch.searchsorted(self.fields, torch.arange(self.field_count, device=codes.device))
        bags = torch.arange(count, device=codes.device)[:, None] * columns + first_columns
        sums = functional.embedding_bag((codes + self.offsets).flatten(), self.table, bags.flatten(), mode="sum")
        return sums.unflatten(0, (count, self.field_count))
