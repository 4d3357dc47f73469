"""The effect of content vectors, such as those of an ad's image or headline. A missing vector is NaN."""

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
    """Center the content, and scale each field to a mean squared length of 1.

    Return the center [d], the scale [d] and the standardized vectors of each field.
    """
    if not fields:
        return torch.zeros(0), torch.zeros(0), []
    widths = [field.width for field in fields]
    center = content.nanmean(0).nan_to_num()
    field_scales = []
    for squares, width in zip((content - center).square().split(widths, 1), widths, strict=True):
        length = squares.sum(1).nanmean().nan_to_num().sqrt()
        field_scales.append(torch.where(length > 0, 1 / length, 0).expand(width))
    scale = torch.cat(field_scales)
    standardized = (content - center).nan_to_num() * scale
    return center, scale, list(standardized.split(widths, 1))


def content_effect(ads: Ads, layout: Layout, vectors: Tensor, known: Tensor) -> tuple[Tensor, Tensor]:
    """Return the content's center [d], and its effect [d, k] on the `vectors` of the `known` old ads.

    The attribute values are regressed on too, so this is the effect beyond theirs.
    """
    sample = known.nonzero()[:MOST_ADS, 0]
    center, scale, parts = standardize(ads.content[sample], layout.content)
    if not parts:
        return center, vectors[:0]
    features = [
        indicators(ads.attributes[sample], layout.attributes),
        *(sparse.csr_array(WEIGHT * part.numpy()) for part in parts),
    ]
    _, effects = ridge(sparse.hstack(features, format="csr"), vectors[sample])
    return center, effects[-len(center) :] * WEIGHT * scale[:, None]


def click_effect(data: TrainingData, is_training: Tensor) -> Tensor:
    """Return the effect [d] of the content on an ad's logit, from the clicks of the ads marked in `is_training`.

    The attribute values are regressed on too, so that the variants of one campaign do not count as many ads.
    """
    recency = torch.ones(len(data.ads)) if data.recency is None else data.recency
    ads = (is_training & (data.impressions > 0) & (recency > 0)).nonzero()[:, 0]
    _, scale, parts = standardize(data.ads.content[ads], data.layout.content)
    if data.values is None:
        values = indicators(data.ads.attributes[ads], data.layout.attributes)
    else:
        values = data.values[ads.numpy()]
    observed = observe(data.impressions[ads].numpy(), data.clicks[ads].numpy(), recency[ads].numpy())
    _, *effects = fit_effects([values, *(part.numpy() for part in parts)], observed)
    return torch.from_numpy(np.concatenate(effects)).float() * scale
