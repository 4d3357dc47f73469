"""One counting pass over the shards."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from gme_core.data import Rows, TooLittleData, TrainingData, check_codes, column_offsets


@dataclass(frozen=True)
class Census:
    """The training rows, their clicks, and how many hold each ad, attribute value and context value."""

    rows: int
    clicks: int
    ads: Tensor
    attributes: Tensor
    context: Tensor


def shards_of(data: TrainingData, known: Tensor, order: list[int]) -> Iterator[Rows]:
    """The rows of the `known` ads, a shard at a time."""
    for shard in order:
        rows = data.shards[shard]()
        yield rows if known.all() else rows[known[rows.ad]]


def take_census(data: TrainingData, known: Tensor) -> Census:
    layout = data.layout
    ads = torch.zeros(data.old_ads, dtype=torch.int64)
    attributes, context = (
        torch.zeros(sum(field.size for field in fields), dtype=torch.int64)
        for fields in (layout.attributes, layout.context)
    )
    clicks = 0
    for rows in shards_of(data, known, list(range(len(data.shards)))):
        check_codes(rows.context, layout.context)
        ads += rows.ad.bincount(minlength=len(ads))
        context += (rows.context + column_offsets(layout.context)).flatten().bincount(minlength=len(context))
        clicks += int(rows.label.count_nonzero())
    values = data.ads.attributes[: len(ads)] + column_offsets(layout.attributes)
    attributes.index_add_(0, values.flatten(), ads.repeat_interleave(values.shape[1]))
    if not 0 < clicks < ads.sum():
        raise TooLittleData(
            f"the {int(ads.sum()):,} training rows hold {clicks:,} clicks: both outcomes are needed"
        )
    return Census(int(ads.sum()), clicks, ads, attributes, context)
