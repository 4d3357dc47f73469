"""Makes predictions for new ads right on average, through their vectors alone."""

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits

from gme_core.ranker import Ranker, logits_and_slopes
from gme_core.training.tasks import Tasks

SAMPLE_ROWS = 8192
STEPS = 3
# The expected miscalibration, in logits. A handful of ads or clicks moves the offset only part of the way.
EXPECTED_ERROR = 0.5
SPREAD_OF_ADS = 0.5
SCALING_ROWS = 50_000
SMALLER_SCALES = (0.5, 0.25, 0.1)


def calibrating_offset(ranker: Ranker, vectors: Tensor, tasks: Tasks, threshold: int) -> Tensor:
    """Return the shortest offset [k] to all `vectors` [T, k] that brings the mean prediction to the mean label.

    An ad counts for at most `threshold` rows, since it is new for no more than that.
    """
    device = ranker.ad_vectors.device
    offset = torch.zeros(vectors.shape[1], device=device)
    if not tasks.rarer_outcome():
        return offset
    # Labels are noisy and all are counted; predictions are not, so a sample of them will do.
    weight = (threshold / tasks.rows.ad.bincount()).clamp(max=1)
    row_weight = weight[tasks.rows.ad]
    click_rate = row_weight @ tasks.rows.label / row_weight.sum()
    target = click_rate.logit().to(device)
    rows = tasks.subsample(SAMPLE_ROWS).rows
    share = (weight[rows.ad] / weight[rows.ad].sum()).to(device)
    inputs = (vectors + tasks.popularity_effect)[rows.ad], tasks.attributes[rows.ad], rows.context
    start, attributes, context = (part.to(device) for part in inputs)
    for _ in range(STEPS):
        logits, slopes = logits_and_slopes(ranker, start + offset, attributes, context)
        probability = logits.sigmoid()
        mean = (share @ probability).clamp(1e-6, 1 - 1e-6)
        gradient = (share * probability * (1 - probability)) @ slopes / (mean * (1 - mean))
        offset += (target - mean.logit()) * gradient / (gradient.square().sum() + 1e-4)
    noise = 1 / tasks.rarer_outcome() + SPREAD_OF_ADS**2 / len(tasks)
    return offset * EXPECTED_ERROR**2 / (EXPECTED_ERROR**2 + noise)


def trusted_scale(ranker: Ranker, vectors: Tensor, plain: Tensor, tasks: Tasks) -> float:
    """Return how far to go from the `plain` vector [k] toward `vectors` [T, k].

    The result is 1, or all the way, unless the plain vector predicts the tasks better.
    """
    if not tasks.rarer_outcome():
        return 1.0
    tasks = tasks.subsample(SCALING_ROWS)

    def loss(scale: float) -> float:
        logits = tasks.logits(ranker, plain + scale * (vectors - plain))
        return float(binary_cross_entropy_with_logits(logits, tasks.rows.label))

    return min(SMALLER_SCALES, key=loss) if loss(0) < loss(1) else 1.0
