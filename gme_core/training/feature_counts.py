"""Counts the training rows and their feature values, in one pass over the shards.

A shard is one part of the training rows, and a rank is one process of a distributed training.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from gme_core.data import TooLittleData, check_labels, column_offsets, total_size
from gme_core.training.ranks import all_reduce
from gme_core.training.shards import Shards, read_ahead


@dataclass(frozen=True)
class FeatureCounts:
    """The number of training rows and clicks on all ranks, and of rows with each ad, attribute and context value.

    `attributes` and `context` have an entry for each value, with one field's values after another's.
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
    ad_counts = torch.zeros(data.old_ads, dtype=torch.int64)
    clicks = torch.zeros(1, dtype=torch.int64)
    attribute_counts, context_counts = (
        torch.zeros(total_size(fields), dtype=torch.int64) for fields in (layout.attributes, layout.context)
    )
    shard_rows = []
    for rows in read_ahead(shards.loaders(), device):
        check_labels(rows.label)
        ad_counts += rows.ad.bincount(minlength=len(ad_counts))
        context_values = rows.context + column_offsets(layout.context)
        context_counts += context_values.flatten().bincount(minlength=len(context_counts))
        clicks += rows.label.count_nonzero()
        shard_rows.append(len(rows))
    ad_counts, clicks, context_counts = (all_reduce(count, device) for count in (ad_counts, clicks, context_counts))
    # Each of an ad's attribute values is in all of that ad's rows.
    attribute_values = data.ads.attributes[: len(ad_counts)] + column_offsets(layout.attributes)
    attribute_counts.index_add_(0, attribute_values.flatten(), ad_counts.repeat_interleave(attribute_values.shape[1]))
    if not 0 < clicks < ad_counts.sum():
        raise TooLittleData(
            f"the {int(ad_counts.sum()):,} training rows hold {int(clicks):,} clicks: both outcomes are needed"
        )
    return FeatureCounts(int(ad_counts.sum()), int(clicks), ad_counts, attribute_counts, context_counts, shard_rows)
