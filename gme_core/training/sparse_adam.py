"""Adam for embedding tables, at a cost that follows the batch and not the vocabulary."""

import math

import torch
from torch import Tensor

DECAY = 0.999  # Adam's beta 2
EPSILON = 1e-8


class SparseAdam:
    """An optimizer that moves only the rows in a batch, each as far as dense Adam would over the following steps.

    A row catches up on the decay of its second moment when it next appears, and takes at once the whole
    step that momentum would spread out. `torch.optim.SparseAdam` does neither, and barely moves rare values.

    With `fixed_shapes` a repeated row is computed once per appearance. That is more arithmetic for the same
    result, but a GPU then never has to tell the host how many distinct rows there were.
    """

    def __init__(self, table: Tensor, fixed_shapes: bool) -> None:
        self.table = table
        self.fixed_shapes = fixed_shapes
        self.second_moment = torch.zeros_like(table)
        # For each row of the table: the step that last updated it, and scratch space for its position in a batch.
        self.last_step, self.place = torch.zeros(2, len(table), dtype=torch.int64, device=table.device)
        self.steps = torch.zeros((), dtype=torch.int64, device=table.device)

    def step(self, index: Tensor, gradient: Tensor, learning_rate: Tensor, penalty: Tensor | None) -> None:
        """Update the table's rows `index` [n], which may repeat, by their `gradient` [n, dim].

        `penalty` holds each table row's L2 penalty per appearance in `index`. It is applied as a proximal step.
        """
        self.steps += 1
        # The gradients of a repeated row are summed without a sort. All its appearances write their position to the
        # same entry, and the one whose write survives is its representative, at which the sum is collected.
        positions = torch.arange(len(index), device=index.device)
        representative = self.place.scatter_(0, index, positions).index_select(0, index)
        kept = representative if self.fixed_shapes else (representative == positions).nonzero()[:, 0]
        rows = index.index_select(0, kept)
        row_gradient = torch.zeros_like(gradient).index_add_(0, representative, gradient).index_select(0, kept)

        steps_since_update = self.steps - self.last_step.index_select(0, rows)
        decay = (steps_since_update * math.log(DECAY)).exp_()[:, None]  # DECAY ** steps_since_update
        moment = self.second_moment.index_select(0, rows).mul_(decay)
        moment.addcmul_(row_gradient, row_gradient, value=1 - DECAY)
        bias_correction = -(self.steps * math.log(DECAY)).expm1()  # 1 - DECAY ** steps
        rate = learning_rate / (moment / bias_correction).sqrt_().add_(EPSILON)
        values = self.table.index_select(0, rows).addcmul_(rate, row_gradient, value=-1)
        if penalty is not None:
            appearances = torch.zeros_like(positions).index_add_(0, representative, torch.ones_like(positions))
            row_penalty = penalty.index_select(0, rows) * appearances.index_select(0, kept)
            values /= rate.mul_(row_penalty[:, None]).add_(1)
        self.table.index_copy_(0, rows, values)
        self.second_moment.index_copy_(0, rows, moment)
        self.last_step.index_copy_(0, rows, self.steps.expand(len(rows)))
