"""The GME paper's warm-up, by gradient descent."""

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits

from gme_core.data import Rows
from gme_core.ranker import Ranker
from gme_core.warmup.blocks import by_block

LEARNING_RATE = 1e-3
BATCH_SIZE = 128


def gradient_warm_up(
    ranker: Ranker, prior: Tensor, attributes: Tensor, rows: Rows, round_size: int = 20, seed: int = 0
) -> Tensor:
    """Return the ads' vectors after Adam has moved them, and nothing else, from `prior` toward their `rows`.

    The first round holds every ad's first `round_size` rows, the second its next ones, and so on. Each round gets one
    shuffled pass. `rows.ad` indexes `prior` and `attributes`.
    """

    @torch.enable_grad()
    def warm(prior: Tensor, attributes: Tensor, rows: Rows) -> Tensor:
        vectors = prior.requires_grad_()
        optimizer = torch.optim.Adam([vectors], LEARNING_RATE, fused=True)
        random = torch.Generator().manual_seed(seed)
        round_of_row = rows.positions() // round_size
        rounds, order = round_of_row.cpu().sort(stable=True)
        for round_rows in order.split(rounds.bincount().tolist()):
            shuffled = round_rows[torch.randperm(len(round_rows), generator=random)]
            for row_numbers in shuffled.split(BATCH_SIZE):
                batch = rows[row_numbers]
                logits = ranker.logits(vectors[batch.ad], attributes[batch.ad], batch.context)
                loss = binary_cross_entropy_with_logits(logits, batch.label)
                (vectors.grad,) = torch.autograd.grad(loss, vectors)
                optimizer.step()
        return vectors.detach()

    return by_block(warm, prior, attributes, rows, ranker.ad_vectors.device)
