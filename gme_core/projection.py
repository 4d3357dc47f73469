"""Moving a vector so that its ad's logit rises by a given amount, in any ranker's space."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from gme_core.model import Model
from gme_core.ranker import CPU_BATCH_ROWS, logits_and_slopes

STEPS, CLOSE_ENOUGH = 6, 0.005
FLATTEST = 1e-4  # where the ranker hardly heeds an ad's vector, the move stays short rather than run away


class ShiftDirections(NamedTuple):
    """For each ad, the line along which the warm-up's prior finds a change of its logit likeliest."""

    start: Tensor
    logit: Tensor  # at the start, in the mean over some typical contexts
    direction: Tensor  # raises it by about 1
    spread: Tensor  # its variance under that prior


@torch.no_grad()
def typical_logits(model: Model, vectors: Tensor, attributes: Tensor, contexts: Tensor) -> Tensor:
    logits = [model.ranker.logits(*rows).cpu() for rows in _crossed(model, vectors, attributes, contexts)]
    return torch.cat([torch.zeros(0), *logits]).view(len(vectors), len(contexts)).mean(1)


def shift_directions(model: Model, vectors: Tensor, attributes: Tensor, contexts: Tensor) -> ShiftDirections:
    parts = [torch.zeros(0, 1 + vectors.shape[1])]
    for rows in _crossed(model, vectors, attributes, contexts):
        both = torch.column_stack(logits_and_slopes(model.ranker, *rows))
        parts.append(both.unflatten(0, (-1, len(contexts))).mean(1).cpu())
    means = torch.cat(parts)
    likeliest = means[:, 1:] @ model.prior_covariance
    spread = (likeliest * means[:, 1:]).sum(1).clamp(min=FLATTEST)
    return ShiftDirections(vectors, means[:, 0], likeliest / spread[:, None], spread)


def adds_first_number(model: Model) -> bool:
    """Whether the ranker adds a vector's first number to the logit as it is, in every context."""
    return model.stores_ranker and model.recipe.reserves_first_number


def project_shift(model: Model, lines: ShiftDirections, attributes: Tensor, contexts: Tensor, shift: Tensor) -> Tensor:
    """By the secant method. A step that misses by more is shortened."""
    if adds_first_number(model):
        return torch.column_stack([lines.start[:, 0] + shift, lines.start[:, 1:]])
    along, miss, gain = torch.zeros_like(shift), shift.clone(), torch.ones_like(shift)
    for _ in range(STEPS):
        if not len(ads := (miss.abs() > CLOSE_ENOUGH).nonzero()[:, 0]):
            break
        step = gain[ads] * miss[ads]
        trial = lines.start[ads] + lines.direction[ads] * (along[ads] + step)[:, None]
        left = lines.logit[ads] + shift[ads] - typical_logits(model, trial, attributes[ads], contexts)
        better = left.abs() < miss[ads].abs()
        gain[ads] = torch.where(better, (step / (miss[ads] - left)).clamp(max=2), gain[ads] / 3)
        along[ads] += step * better
        miss[ads] = torch.where(better, left, miss[ads])
    return lines.start + lines.direction * along[:, None]


def _crossed(model: Model, vectors: Tensor, attributes: Tensor, contexts: Tensor) -> Iterator[list[Tensor]]:
    """Each ad in each context, in batches of whole ads."""
    size, device = CPU_BATCH_ROWS // len(contexts), model.ranker.ad_vectors.device
    for start in range(0, len(vectors), size):
        ads = [each[start : start + size].repeat_interleave(len(contexts), 0) for each in (vectors, attributes)]
        yield [each.to(device) for each in (*ads, contexts.repeat(len(ads[0]) // len(contexts), 1))]
