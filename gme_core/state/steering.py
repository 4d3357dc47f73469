"""Moving a vector so that its ad's logit rises by a given amount, in any ranker's space."""

import torch
from torch import Tensor

from gme_core.model import Model
from gme_core.ranker import batch_rows, logits_and_slopes


def level_and_direction(model: Model, vectors: Tensor, attributes: Tensor, contexts: Tensor) -> tuple[Tensor, Tensor]:
    """Each ad's mean logit [m] over some typical `contexts`, and the likeliest move [m, k] that adds 1 to it."""
    device = model.ranker.ad_vectors.device
    level, slope = torch.zeros(len(vectors)), torch.zeros_like(vectors)
    for part in batch_rows(len(vectors), device):
        for context in contexts:
            inputs = vectors[part], attributes[part], context.expand(len(vectors[part]), -1)
            logits, slopes = logits_and_slopes(model.ranker, *(each.to(device) for each in inputs))
            level[part] += logits.cpu() / len(contexts)
            slope[part] += slopes.cpu() / len(contexts)
    direction = slope @ model.prior_covariance
    # Where the ranker hardly heeds an ad's vector, the move stays short rather than run away.
    return level, direction / (direction * slope).sum(1, keepdim=True).clamp(min=1e-4)
