"""Cuts a warm-up into blocks of ads, so that memory does not grow with their number."""

from collections.abc import Callable

import torch
from torch import Tensor

from gme_core.data import Rows

BLOCK_ADS = 4096
BLOCK_NUMBERS = 2**23


def most_matrices(dim: int) -> int:
    """Return how many `dim` x `dim` matrices, one per ad or per row, may be held at once."""
    return max(1, BLOCK_NUMBERS // dim**2)


def by_block(
    warm: Callable[[Tensor, Tensor, Rows], Tensor],
    prior: Tensor,
    attributes: Tensor,
    rows: Rows,
    device: torch.device,
) -> Tensor:
    """Apply `warm(prior, attributes, rows)` to the ads that have rows. The others keep their prior."""
    vectors = prior.detach().clone()
    if not len(rows):
        return vectors
    order = rows.ad.argsort(stable=True)
    ads, counts = rows.ad[order].unique_consecutive(return_counts=True)
    if ads[0] < 0 or ads[-1] >= len(prior):
        raise ValueError(f"rows.ad must index the {len(prior)} prior vectors")
    size = min(BLOCK_ADS, most_matrices(prior.shape[1]))
    block_rows = order.split([int(block.sum()) for block in counts.split(size)])
    for block, index in zip(ads.split(size), block_rows, strict=True):
        local = Rows(torch.searchsorted(block, rows.ad[index]), rows.context[index], rows.label[index])
        vectors[block] = warm(vectors[block].to(device), attributes[block].to(device), local.to(device)).cpu()
    return vectors
