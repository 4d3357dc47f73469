"""Makes predictions for new ads right on average, through their vectors alone.

`Tasks` holds T ads with their rows, and k is the length of a vector.
"""

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits

from gme_core.ranker import Ranker, logits_and_slopes
from gme_core.training.tasks import Tasks

SAMPLE_ROWS = 8192
NEWTON_STEPS = 3
# The offset is shrunk when a handful of ads or clicks leaves the click rate uncertain. These two standard deviations,
# in logits, say by how much: that of the miscalibration to expect, and that between ads.
EXPECTED_ERROR = 0.5
SPREAD_OF_ADS = 0.5
SCALING_ROWS = 50_000  # the most rows on which `trusted_scale` compares
SMALLER_SCALES = (0.5, 0.25, 0.1)


def calibrating_offset(ranker: Ranker, vectors: Tensor, tasks: Tasks, threshold: int) -> Tensor:
    """Return the shortest offset [k] to all `vectors` [T, k] that brings the mean prediction to the mean label.

    An ad counts for at most `threshold` rows, since with more impressions it is no longer new.
    """
    device = ranker.ad_vectors.device
    offset = torch.zeros(vectors.shape[1], device=device)
    if not tasks.rarer_label_count():  # there are no clicks, or nothing but clicks
        return offset
    # Labels are noisy and all are counted; predictions are not, so a sample of them will do.
    ad_weight = (threshold / tasks.rows.ad.bincount()).clamp(max=1)
    row_weight = ad_weight[tasks.rows.ad]
    click_rate = row_weight @ tasks.rows.label / row_weight.sum()
    target_logit = click_rate.logit().to(device)
    rows = tasks.subsample(SAMPLE_ROWS).rows
    row_share = (ad_weight[rows.ad] / ad_weight[rows.ad].sum()).to(device)
    inputs = (vectors + tasks.popularity_effect)[rows.ad], tasks.attributes[rows.ad], rows.context
    row_vectors, attributes, context = (tensor.to(device) for tensor in inputs)
    for _ in range(NEWTON_STEPS):
        logits, slopes = logits_and_slopes(ranker, row_vectors + offset, attributes, context)
        probability = logits.sigmoid()
        mean_prediction = (row_share @ probability).clamp(1e-6, 1 - 1e-6)
        # This is the gradient of the mean prediction's logit with respect to the offset.
        gradient = (row_share * probability * (1 - probability)) @ slopes / (mean_prediction * (1 - mean_prediction))
        offset += (target_logit - mean_prediction.logit()) * gradient / (gradient.square().sum() + 1e-4)
    target_variance = 1 / tasks.rarer_label_count() + SPREAD_OF_ADS**2 / len(tasks)  # the variance of `target_logit`
    return offset * EXPECTED_ERROR**2 / (EXPECTED_ERROR**2 + target_variance)


def trusted_scale(ranker: Ranker, vectors: Tensor, plain: Tensor, tasks: Tasks) -> float:
    """Return the factor by which to shrink the generated `vectors` [T, k] toward `plain` [k], one vector for all ads.

    The result is 1, which leaves them as they are, unless the plain vector predicts the tasks better.
    """
    if not tasks.rarer_label_count():
        return 1.0
    tasks = tasks.subsample(SCALING_ROWS)

    def loss(scale: float) -> float:
        logits = tasks.logits(ranker, plain + scale * (vectors - plain))
        return float(binary_cross_entropy_with_logits(logits, tasks.rows.label))

    return min(SMALLER_SCALES, key=loss) if loss(0) < loss(1) else 1.0
