"""Cuts a warm-up into blocks of ads, so that memory does not grow with their number."""

from collections.abc import Callable

import torch
from torch import Tensor

from gme_core.data import Rows

BLOCK_ADS = 4096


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
    block_rows = order.split([int(block.sum()) for block in counts.split(BLOCK_ADS)])
    for block, index in zip(ads.split(BLOCK_ADS), block_rows, strict=True):
        local = Rows(torch.searchsorted(block, rows.ad[index]), rows.context[index], rows.label[index])
        vectors[block] = warm(vectors[block].to(device), attributes[block].to(device), local.to(device)).cpu()
    return vectors
