"""Cuts a warm-up into blocks of ads, so that memory does not grow with their number."""

from collections.abc import Callable

import torch
from torch import Tensor

from gme_core.data import Rows

BLOCK_ADS = 4096
BLOCK_NUMBERS = 2**23  # the most entries in all the Hessians that are held at once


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
    """Return the ads' vectors after `warm(prior, attributes, rows)` has been applied to each block of them.

    `prior` holds the vectors to start from, and `rows.ad` indexes it and `attributes`. An ad without rows keeps its
    prior.
    """
    vectors = prior.detach().clone()
    if not len(rows):
        return vectors
    order = rows.ad.argsort(stable=True)
    ads, counts = rows.ad[order].unique_consecutive(return_counts=True)
    if ads[0] < 0 or ads[-1] >= len(prior):
        raise ValueError(f"rows.ad must index the {len(prior)} prior vectors")
    ads_per_block = min(BLOCK_ADS, most_matrices(prior.shape[1]))
    rows_per_block = [int(block_counts.sum()) for block_counts in counts.split(ads_per_block)]
    for block_ads, row_numbers in zip(ads.split(ads_per_block), order.split(rows_per_block), strict=True):
        ad_in_block = torch.searchsorted(block_ads, rows.ad[row_numbers])
        block_rows = Rows(ad_in_block, rows.context[row_numbers], rows.label[row_numbers])
        warmed = warm(vectors[block_ads].to(device), attributes[block_ads].to(device), block_rows.to(device))
        vectors[block_ads] = warmed.cpu()
    return vectors
