"""Adam for embedding tables, at a cost that follows the batch and not the vocabulary."""

import torch
from torch import Tensor

DECAY = 0.999
EPSILON = 1e-8


class SparseAdam:
    """Moves only the rows in a batch, each as far as dense Adam would over the following steps.

    A row catches up on the decay of its second moment when it next appears, and takes at once the whole
    step that momentum would spread out. `torch.optim.SparseAdam` does neither, and barely moves rare values.
    """

    def __init__(self, table: Tensor) -> None:
        self.table = table
        self.second_moment = torch.zeros_like(table)
        self.last_step = torch.zeros(len(table), dtype=torch.int64, device=table.device)
        self.steps = 0

    def step(
        self, index: Tensor, gradient: Tensor, learning_rate: float, penalty: Tensor | None = None
    ) -> None:
        """`gradient` [n, dim] belongs to the rows `index` [n], which may repeat.

        `penalty` [table rows] weighs an L2 penalty per appearance, applied as a proximal step.
        """
        self.steps += 1
        rows, inverse, appearances = index.unique(return_inverse=True, return_counts=True)
        summed = gradient.new_zeros(len(rows), gradient.shape[1]).index_add_(0, inverse, gradient)
        decay = DECAY ** (self.steps - self.last_step[rows, None])
        moment = (self.second_moment.index_select(0, rows) * decay).addcmul_(summed, summed, value=1 - DECAY)
        rate = learning_rate / ((moment / (1 - DECAY**self.steps)).sqrt_() + EPSILON)
        values = self.table.index_select(0, rows).addcmul_(rate, summed, value=-1)
        if penalty is not None:
            values /= 1 + rate * (penalty[rows] * appearances)[:, None]
        self.table.index_copy_(0, rows, values)
        self.second_moment.index_copy_(0, rows, moment)
        self.last_step[rows] = self.steps
