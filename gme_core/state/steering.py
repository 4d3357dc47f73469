"""Moving a vector so that its ad's logit rises by a given amount, in any ranker's space."""

import torch
from torch import Tensor

from gme_core.model import Model
from gme_core.ranker import batch_rows, batched_logits, logits_and_slopes

STEPS, CLOSE_ENOUGH = 6, 0.005
FLATTEST = 1e-4  # where the ranker hardly heeds an ad's vector, the move stays short rather than run away


def typical_logits(model: Model, vectors: Tensor, attributes: Tensor, contexts: Tensor) -> Tensor:
    """Each ad's mean [m] over some typical `contexts`."""
    ads = torch.arange(len(vectors))
    logits = (batched_logits(model.ranker, vectors, attributes, ads, each.expand(len(ads), -1)) for each in contexts)
    return torch.stack([*logits]).mean(0)


def steered(model: Model, vectors: Tensor, attributes: Tensor, contexts: Tensor, shift: Tensor) -> Tensor:
    """By Newton steps, each the likeliest move under the warm-up's prior. A step that misses by more is shortened."""
    target, miss = typical_logits(model, vectors, attributes, contexts) + shift, shift.clone()
    vectors, length = vectors.clone(), torch.ones(len(vectors))
    for _ in range(STEPS):
        if not len(ads := (miss.abs() > CLOSE_ENOUGH).nonzero()[:, 0]):
            break
        slope = _slopes(model, vectors[ads], attributes[ads], contexts)
        direction = slope @ model.prior_covariance
        trial = (
            vectors[ads]
            + direction * (length[ads] * miss[ads] / (direction * slope).sum(1).clamp(min=FLATTEST))[:, None]
        )
        left = target[ads] - typical_logits(model, trial, attributes[ads], contexts)
        better = left.abs() < miss[ads].abs()
        vectors[ads[better]], miss[ads[better]] = trial[better], left[better]
        length[ads] = torch.where(better, 1, length[ads] / 3)
    return vectors


def _slopes(model: Model, vectors: Tensor, attributes: Tensor, contexts: Tensor) -> Tensor:
    device, slopes = model.ranker.ad_vectors.device, torch.zeros_like(vectors)
    for part in batch_rows(len(vectors), device):
        for context in contexts:
            inputs = vectors[part], attributes[part], context.expand(len(vectors[part]), -1)
            slopes[part] += logits_and_slopes(model.ranker, *(each.to(device) for each in inputs))[1].cpu()
    return slopes / len(contexts)
