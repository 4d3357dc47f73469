"""Each ad's most probable vector, given a Gaussian prior around its generated one and its clicks.

In the shapes, m counts ads and k is the length of a vector.
"""

from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits

from gme_core.data import Rows
from gme_core.ranker import Ranker, batch_rows, logits_and_slopes
from gme_core.warmup.blocks import by_block, most_matrices

STEPS = 5
# Steps are capped at this many prior standard deviations, since a rare click makes the plain Newton step enormous.
LONGEST_STEP = 4.0
# A step that promises to lower the loss by fewer nats is taken unchecked, and the ad's rows are not read again.
UNCHECKED_GAIN = 0.05
SMALLEST_GAIN = 1e-4  # a step that promises less is not taken at all


class Posterior(NamedTuple):
    """Each ad's negative log posterior [m], and the Gauss-Newton step [m, k] that should lower it by `gain`."""

    loss: Tensor
    step: Tensor
    gain: Tensor


def bayesian_warm_up(
    ranker: Ranker, prior: Tensor, attributes: Tensor, rows: Rows, covariance: Tensor, steps: int = STEPS
) -> Tensor:
    """Return for each ad the vector r that minimizes its summed log loss + (r - prior)' covariance^-1 (r - prior) / 2.

    `prior` [m, k] holds the generated vectors, and `rows.ad` indexes it and `attributes`.
    Steps are damped Gauss-Newton, batched over ads. An ad takes a long one only if it lowers that ad's objective.
    """
    device = ranker.ad_vectors.device
    variances, axes = torch.linalg.eigh(covariance.double())
    root = (axes * variances.clamp(min=0).sqrt()).T.float().to(device)  # root' root = covariance
    return by_block(partial(_most_probable_vectors, ranker, root, steps), prior, attributes, rows, device)


def _most_probable_vectors(
    ranker: Ranker, root: Tensor, steps: int, prior: Tensor, attributes: Tensor, rows: Rows
) -> Tensor:
    """Run the warm-up on one block of ads, in the whitened coordinates u, where the vector is prior + u @ root.

    The prior on u is standard normal, so the Hessian is at least the identity.
    """

    def posterior(u: Tensor, rows: Rows) -> Posterior:
        vectors = prior + u @ root
        # These three start with the prior's terms, and each batch of rows adds its own.
        loss = u.double().square().sum(1) / 2
        gradient = u.to(torch.float64, copy=True)
        hessian = torch.eye(u.shape[1]).to(gradient).repeat(len(u), 1, 1)
        for batch_slice in batch_rows(len(rows), u.device, most=most_matrices(u.shape[1])):
            batch = rows[batch_slice]
            logits, slopes = logits_and_slopes(ranker, vectors[batch.ad], attributes[batch.ad], batch.context)
            losses = binary_cross_entropy_with_logits(logits, batch.label, reduction="none")
            probability = logits.double().sigmoid()[:, None]
            slopes = (slopes @ root.T).double()  # each logit's gradient with respect to u
            loss.index_add_(0, batch.ad, losses.double())
            gradient.index_add_(0, batch.ad, (probability - batch.label[:, None]) * slopes)
            weighted_slopes = probability * (1 - probability) * slopes
            hessian.index_add_(0, batch.ad, weighted_slopes[:, :, None] * slopes[:, None, :])
        step = -torch.linalg.solve(hessian, gradient)
        step *= (LONGEST_STEP / step.norm(dim=1, keepdim=True)).clamp(max=1)
        return Posterior(loss=loss, step=step.float(), gain=-(gradient * step).sum(1) / 2)

    u = torch.zeros_like(prior)
    best = posterior(u, rows)
    for _ in range(steps):
        unconverged = best.gain > UNCHECKED_GAIN
        if not unconverged.any():
            break
        trial = posterior(u + best.step, rows[unconverged[rows.ad]])
        better = unconverged & (trial.loss < best.loss)
        u = torch.where(better[:, None], u + best.step, u)
        shortening = torch.where(unconverged, 3, 1)  # a step that failed is tried again at a third of its length
        best = Posterior(
            loss=torch.where(better, trial.loss, best.loss),
            step=torch.where(better[:, None], trial.step, best.step / shortening[:, None]),
            gain=torch.where(better, trial.gain, best.gain / shortening),
        )
    has_short_step = (best.gain > SMALLEST_GAIN) & (best.gain <= UNCHECKED_GAIN)
    u += best.step * has_short_step[:, None]
    return prior + u @ root
