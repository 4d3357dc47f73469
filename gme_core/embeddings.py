"""One embedding table for the values of many fields. A field is one feature, and a code is one of its values."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from gme_core.data import PADDING, Field, column_fields, column_offsets, total_size

# The GME paper draws every embedding from a normal distribution of this standard deviation.
INITIAL_STD = 0.01


class FieldEmbeddings(nn.Module):
    """A table in which each value has `dim` embedding columns and then its linear weight. Padding stays zero."""

    table: Tensor
    # A field takes one column of codes, or several if it is a list. These two have an entry for each such column.
    offsets: Tensor  # the row of the table at which the column's field starts
    fields: Tensor  # the index of the column's field

    def __init__(self, fields: Sequence[Field], dim: int) -> None:
        super().__init__()
        self.field_count = len(fields)
        self.register_buffer("offsets", column_offsets(fields), persistent=False)
        self.register_buffer("fields", column_fields(fields), persistent=False)
        value_count = total_size(fields)
        # The table is a buffer and not a parameter, because training updates only the rows of each batch.
        self.register_buffer("table", torch.randn(value_count, dim + 1).mul_(INITIAL_STD))
        self.table[:, -1] = 0  # the linear weights
        self.table[self.offsets + PADDING] = 0

    def forward(self, codes: Tensor) -> Tensor:
        """Return the sum of each field's values [n, fields, dim + 1], given their codes [n, columns]."""
        row_count, column_count = codes.shape
        if not codes.numel():
            return self.table.new_zeros(row_count, self.field_count, self.table.shape[1])
        first_columns = torch.searchsorted(self.fields, torch.arange(self.field_count, device=codes.device))
        # Each field of each row is one bag, which is given by where it starts in the flattened codes.
        bag_starts = torch.arange(row_count, device=codes.device)[:, None] * column_count + first_columns
        table_rows = (codes + self.offsets).flatten()
        sums = functional.embedding_bag(table_rows, self.table, bag_starts.flatten(), mode="sum")
        return sums.unflatten(0, (row_count, self.field_count))
