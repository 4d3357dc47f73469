"""Counts the training rows and their feature values, in one pass over the shards."""

from dataclasses import dataclass

import torch
from torch import Tensor

from gme_core.data import TooLittleData, check_labels, column_offsets
from gme_core.training.ranks import all_reduce
from gme_core.training.shards import Shards, read_ahead


@dataclass(frozen=True)
class FeatureCounts:
    """The number of training rows and clicks on all ranks, and of rows with each ad, attribute and context value.

    `shard_rows` counts the rows of each shard of this rank alone.
    """

    rows: int
    clicks: int
    ads: Tensor
    attributes: Tensor
    context: Tensor
    shard_rows: list[int]


def count_features(shards: Shards, device: torch.device) -> FeatureCounts:
    """Count the rows of all ranks' shards. Raise TooLittleData unless they hold both clicks and non-clicks."""
    data = shards.data
    layout = data.layout
    ads = torch.zeros(data.old_ads, dtype=torch.int64)
    clicks = torch.zeros(1, dtype=torch.int64)
    attributes, context = (
        torch.zeros(sum(field.size for field in fields), dtype=torch.int64)
        for fields in (layout.attributes, layout.context)
    )
    shard_rows = []
    for rows in read_ahead(shards.loaders(), device):
        check_labels(rows.label)
        ads += rows.ad.bincount(minlength=len(ads))
        context += (rows.context + column_offsets(layout.context)).flatten().bincount(minlength=len(context))
        clicks += rows.label.count_nonzero()
        shard_rows.append(len(rows))
    ads, clicks, context = (all_reduce(count, device) for count in (ads, clicks, context))
    values = data.ads.attributes[: len(ads)] + column_offsets(layout.attributes)
    attributes.index_add_(0, values.flatten(), ads.repeat_interleave(values.shape[1]))
    if not 0 < clicks < ads.sum():
        raise TooLittleData(
            f"the {int(ads.sum()):,} training rows hold {int(clicks):,} clicks: both outcomes are needed"
        )
    return FeatureCounts(int(ads.sum()), int(clicks), ads, attributes, context, shard_rows)
