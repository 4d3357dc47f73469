"""Projects a logit offset into an ad's embedding, for any ranker: the vector moves until the logit has changed.

An ad's typical logit is the ranker's mean logit for it over a few given contexts. A slope is the gradient of a logit
with respect to the ad's vector.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from gme_core.model import Model
from gme_core.ranker import CPU_BATCH_ROWS, logits_and_slopes

MOST_STEPS = 6
TOLERANCE = 0.005  # in logits
SMALLEST_VARIANCE = 1e-4  # of a logit; it keeps the move short where the logit hardly depends on the ad's vector


class ShiftDirections(NamedTuple):
    """For each ad, the line along which a change of its logit is likeliest under the warm-up's prior."""

    start: Tensor  # the vector before the move
    logit: Tensor  # the typical logit at `start`
    direction: Tensor  # the move that raises that logit by about 1
    spread: Tensor  # the variance of that logit under the prior


@torch.no_grad()
def typical_logits(model: Model, vectors: Tensor, attributes: Tensor, contexts: Tensor) -> Tensor:
    """Return each ad's logit, averaged over the `contexts`."""
    logits = [
        model.ranker.logits(*inputs).cpu() for inputs in _ad_context_batches(model, vectors, attributes, contexts)
    ]
    all_logits = torch.cat([torch.zeros(0), *logits])  # the empty tensor allows for no ads
    return all_logits.view(len(vectors), len(contexts)).mean(1)


def shift_directions(model: Model, vectors: Tensor, attributes: Tensor, contexts: Tensor) -> ShiftDirections:
    """Return the line along which to move each ad's vector in order to change its logit."""
    batch_means = [torch.zeros(0, 1 + vectors.shape[1])]  # the empty tensor allows for no ads
    for inputs in _ad_context_batches(model, vectors, attributes, contexts):
        logit_and_slopes = torch.column_stack(logits_and_slopes(model.ranker, *inputs))
        batch_means.append(logit_and_slopes.unflatten(0, (-1, len(contexts))).mean(1).cpu())
    means = torch.cat(batch_means)
    logits = means[:, 0]
    slopes = means[:, 1:]
    # Of all moves that change the logit by the same amount, a Gaussian prior favors the one along covariance @ slope.
    likeliest_move = slopes @ model.prior_covariance
    logit_variance = (likeliest_move * slopes).sum(1).clamp(min=SMALLEST_VARIANCE)
    return ShiftDirections(vectors, logits, likeliest_move / logit_variance[:, None], logit_variance)


def adds_first_number(model: Model) -> bool:
    """Return whether the ranker adds a vector's first number to the logit unchanged, in every context."""
    return model.stores_ranker and model.recipe.reserves_first_coordinate


def project_shift(model: Model, lines: ShiftDirections, attributes: Tensor, contexts: Tensor, shift: Tensor) -> Tensor:
    """Return the vectors, moved along their `lines` so that each ad's typical logit rises by its `shift`.

    The distance is found by the secant method. A step that increases the error is tried again shorter.
    """
    if adds_first_number(model):
        return torch.column_stack([lines.start[:, 0] + shift, lines.start[:, 1:]])
    distance = torch.zeros_like(shift)
    error = shift.clone()
    distance_per_logit = torch.ones_like(shift)  # the estimated distance that changes the logit by 1
    for _ in range(MOST_STEPS):
        ads = (error.abs() > TOLERANCE).nonzero()[:, 0]
        if not len(ads):
            break
        step = distance_per_logit[ads] * error[ads]
        trial = lines.start[ads] + lines.direction[ads] * (distance[ads] + step)[:, None]
        trial_error = lines.logit[ads] + shift[ads] - typical_logits(model, trial, attributes[ads], contexts)
        is_better = trial_error.abs() < error[ads].abs()
        secant_estimate = (step / (error[ads] - trial_error)).clamp(max=2)
        distance_per_logit[ads] = torch.where(is_better, secant_estimate, distance_per_logit[ads] / 3)
        distance[ads] += step * is_better
        error[ads] = torch.where(is_better, trial_error, error[ads])
    return lines.start + lines.direction * distance[:, None]


def _ad_context_batches(model: Model, vectors: Tensor, attributes: Tensor, contexts: Tensor) -> Iterator[list[Tensor]]:
    """Yield the ranker's inputs for each ad in each context, in batches of whole ads."""
    ads_per_batch = CPU_BATCH_ROWS // len(contexts)
    device = model.ranker.ad_vectors.device
    for start in range(0, len(vectors), ads_per_batch):
        batch_vectors = vectors[start : start + ads_per_batch].repeat_interleave(len(contexts), 0)
        batch_attributes = attributes[start : start + ads_per_batch].repeat_interleave(len(contexts), 0)
        batch_contexts = contexts.repeat(len(batch_vectors) // len(contexts), 1)
        yield [tensor.to(device) for tensor in (batch_vectors, batch_attributes, batch_contexts)]
