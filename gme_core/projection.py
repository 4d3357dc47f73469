"""Projects a logit offset into an ad's embedding, for any ranker: the vector moves until the logit has risen."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from gme_core.model import Model
from gme_core.ranker import CPU_BATCH_ROWS, logits_and_slopes

STEPS = 6
CLOSE_ENOUGH = 0.005  # in logits
FLATTEST = 1e-4  # keeps the move short where the logit hardly depends on the ad's vector


class ShiftDirections(NamedTuple):
    """For each ad, the line along which a change of its logit is likeliest under the warm-up's prior."""

    start: Tensor
    logit: Tensor  # the logit at `start`, averaged over some typical contexts
    direction: Tensor  # the move that raises that logit by about 1
    spread: Tensor  # the variance of that logit under the prior


@torch.no_grad()
def typical_logits(model: Model, vectors: Tensor, attributes: Tensor, contexts: Tensor) -> Tensor:
    """Return each ad's logit, averaged over the `contexts`."""
    logits = [model.ranker.logits(*rows).cpu() for rows in _ad_context_batches(model, vectors, attributes, contexts)]
    return torch.cat([torch.zeros(0), *logits]).view(len(vectors), len(contexts)).mean(1)


def shift_directions(model: Model, vectors: Tensor, attributes: Tensor, contexts: Tensor) -> ShiftDirections:
    """Return the line along which to move each ad's vector in order to change its logit."""
    parts = [torch.zeros(0, 1 + vectors.shape[1])]
    for rows in _ad_context_batches(model, vectors, attributes, contexts):
        logit_and_slopes = torch.column_stack(logits_and_slopes(model.ranker, *rows))
        parts.append(logit_and_slopes.unflatten(0, (-1, len(contexts))).mean(1).cpu())
    means = torch.cat(parts)
    logits = means[:, 0]
    slopes = means[:, 1:]
    likeliest = slopes @ model.prior_covariance
    spread = (likeliest * slopes).sum(1).clamp(min=FLATTEST)
    return ShiftDirections(vectors, logits, likeliest / spread[:, None], spread)


def adds_first_number(model: Model) -> bool:
    """Return whether the ranker adds a vector's first number to the logit unchanged, in every context."""
    return model.stores_ranker and model.recipe.reserves_first_number


def project_shift(model: Model, lines: ShiftDirections, attributes: Tensor, contexts: Tensor, shift: Tensor) -> Tensor:
    """Return the vectors, moved along their `lines` so that each ad's typical logit rises by its `shift`.

    The distance is found by the secant method. A step that increases the error is tried again shorter.
    """
    if adds_first_number(model):
        return torch.column_stack([lines.start[:, 0] + shift, lines.start[:, 1:]])
    distance = torch.zeros_like(shift)
    error = shift.clone()
    gain = torch.ones_like(shift)
    for _ in range(STEPS):
        ads = (error.abs() > CLOSE_ENOUGH).nonzero()[:, 0]
        if not len(ads):
            break
        step = gain[ads] * error[ads]
        trial = lines.start[ads] + lines.direction[ads] * (distance[ads] + step)[:, None]
        trial_error = lines.logit[ads] + shift[ads] - typical_logits(model, trial, attributes[ads], contexts)
        better = trial_error.abs() < error[ads].abs()
        gain[ads] = torch.where(better, (step / (error[ads] - trial_error)).clamp(max=2), gain[ads] / 3)
        distance[ads] += step * better
        error[ads] = torch.where(better, trial_error, error[ads])
    return lines.start + lines.direction * distance[:, None]


def _ad_context_batches(model: Model, vectors: Tensor, attributes: Tensor, contexts: Tensor) -> Iterator[list[Tensor]]:
    """Yield the ranker's inputs for each ad in each context, in batches of whole ads."""
    size = CPU_BATCH_ROWS // len(contexts)
    device = model.ranker.ad_vectors.device
    for start in range(0, len(vectors), size):
        batch_vectors = vectors[start : start + size].repeat_interleave(len(contexts), 0)
        batch_attributes = attributes[start : start + size].repeat_interleave(len(contexts), 0)
        batch_contexts = contexts.repeat(len(batch_vectors) // len(contexts), 1)
        yield [part.to(device) for part in (batch_vectors, batch_attributes, batch_contexts)]
