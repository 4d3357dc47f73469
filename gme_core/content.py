"""The effect of content vectors, such as those of an ad's image or headline. A missing vector is NaN.

In the shapes, d is the total length of an ad's content vectors, and k the length of an ID vector.
"""

from collections.abc import Sequence

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from gme_core.ad_effects import fit_effects, observe
from gme_core.data import Ads, Field, Layout, TrainingData
from gme_core.ridge import indicators, ridge

MOST_ADS = 20_000  # in the regression of ID vectors on content
# That regression scales a content vector to this length, which is the length of four one-hot attribute values.
CONTENT_LENGTH = 2.0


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
        rms_length = squares.sum(1).nanmean().nan_to_num().sqrt()
        field_scales.append(torch.where(rms_length > 0, 1 / rms_length, 0).expand(width))
    scale = torch.cat(field_scales)
    standardized = (content - center).nan_to_num() * scale
    return center, scale, list(standardized.split(widths, 1))


def content_effect(ads: Ads, layout: Layout, vectors: Tensor, known: Tensor) -> tuple[Tensor, Tensor]:
    """Return the content's mean [d], and its linear effect [d, k] on the old ads' trained ID `vectors`.

    Only the ads marked in `known` are used. Their attribute values are regressed on too, so this is the effect beyond
    theirs.
    """
    sample = known.nonzero()[:MOST_ADS, 0]
    center, scale, content_by_field = standardize(ads.content[sample], layout.content)
    if not content_by_field:
        return center, vectors[:0]  # d is 0
    features = [
        indicators(ads.attributes[sample], layout.attributes),
        *(sparse.csr_array(CONTENT_LENGTH * field_content.numpy()) for field_content in content_by_field),
    ]
    _, effects = ridge(sparse.hstack(features, format="csr"), vectors[sample])
    content_effects = effects[-len(center) :]
    return center, content_effects * CONTENT_LENGTH * scale[:, None]  # per unit of the unscaled content


def click_effect(data: TrainingData, is_training: Tensor) -> Tensor:
    """Return the effect [d] of the content on an ad's logit, from the clicks of the ads marked in `is_training`.

    The attribute values are regressed on too, so that the variants of one campaign do not count as many ads.
    """
    recency = torch.ones(len(data.ads)) if data.recency is None else data.recency
    ads = (is_training & (data.impressions > 0) & (recency > 0)).nonzero()[:, 0]
    _, scale, content_by_field = standardize(data.ads.content[ads], data.layout.content)
    if data.values is None:
        values = indicators(data.ads.attributes[ads], data.layout.attributes)
    else:
        values = data.values[ads.numpy()]
    observed = observe(data.impressions[ads].numpy(), data.clicks[ads].numpy(), recency[ads].numpy())
    _value_effects, *content_effects = fit_effects(
        [values, *(field_content.numpy() for field_content in content_by_field)], observed
    )
    return torch.from_numpy(np.concatenate(content_effects)).float() * scale
