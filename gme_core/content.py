"""Vectors that describe an ad, such as its image's or its headline's. An ad without one has NaN."""

from collections.abc import Sequence

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from gme_core.ad_effects import fit_effects, observe
from gme_core.data import Ads, Field, Layout, TrainingData
from gme_core.ridge import indicators, ridge

MOST_ADS = 20_000
WEIGHT = 2.0  # a vector is as long as four attribute values


def standardize(content: Tensor, fields: Sequence[Field]) -> tuple[Tensor, Tensor, list[Tensor]]:
    """The center [d] and the scale [d] that give each field a mean squared length of 1, and the fields so changed."""
    if not fields:
        return torch.zeros(0), torch.zeros(0), []
    widths, center = [field.width for field in fields], content.nanmean(0).nan_to_num()
    lengths = (each.sum(1).nanmean().nan_to_num().sqrt() for each in (content - center).square().split(widths, 1))
    scale = torch.cat(
        [torch.where(each > 0, 1 / each, 0).expand(width) for each, width in zip(lengths, widths, strict=True)]
    )
    return center, scale, [*((content - center).nan_to_num() * scale).split(widths, 1)]


def content_effect(ads: Ads, layout: Layout, vectors: Tensor, known: Tensor) -> tuple[Tensor, Tensor]:
    """The center [d] and the effect [d, k] on the `known` old ads' `vectors`, beside that of their attributes."""
    some = known.nonzero()[:MOST_ADS, 0]
    center, scale, parts = standardize(ads.content[some], layout.content)
    if not parts:
        return center, vectors[:0]
    x = [
        indicators(ads.attributes[some], layout.attributes),
        *(sparse.csr_array(WEIGHT * each.numpy()) for each in parts),
    ]
    return center, ridge(sparse.hstack(x, format="csr"), vectors[some])[1][-len(center) :] * WEIGHT * scale[:, None]


def click_effect(data: TrainingData, teaches: Tensor) -> Tensor:
    """Return the effect [d] of the content on an ad's logit, from the clicks of the ads that `teaches` marks.

    The attribute values are regressed on too, so that the variants of one campaign do not count as many ads.
    """
    ads = (teaches & (data.impressions > 0)).nonzero()[:, 0]
    _, scale, parts = standardize(data.ads.content[ads], data.layout.content)
    if data.values is None:
        values = indicators(data.ads.attributes[ads], data.layout.attributes)
    else:
        values = data.values[ads.numpy()]
    recency = np.ones(len(ads)) if data.recency is None else data.recency[ads].numpy()
    observed = observe(data.impressions[ads].numpy(), data.clicks[ads].numpy(), recency)
    _, *effects = fit_effects([values, *(part.numpy() for part in parts)], observed)
    return torch.from_numpy(np.concatenate(effects)).float() * scale
