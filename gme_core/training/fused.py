"""`Trainer.step` without autograd, for long trainings on a CPU. Its result does not depend on the number of cores."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial

import numpy as np
from threadpoolctl import ThreadpoolController

from gme_core.backbones.layers import MLP
from gme_core.training import kernels
from gme_core.training.shards import Batch
from gme_core.training.trainer import Trainer

PART_ROWS = 256  # whose activations fit a core's cache
Job = Callable[[], None]


@contextmanager
def fused_steps(trainer: Trainer, size: int, has_linear: bool, has_pairs: bool) -> Iterator[Callable[[Batch], None]]:
    """For batches of `size` rows. The threads that BLAS would give each product take parts of the batch instead."""
    blas = ThreadpoolController().select(user_api="blas")
    threads = min([each["num_threads"] for each in blas.info()] or [1])
    with blas.limit(limits=1), ThreadPoolExecutor(threads) as pool:
        steps = FusedSteps(trainer, size, has_linear, has_pairs)
        threads = min(threads, len(steps.parts))

        def run(jobs: Sequence[Job]) -> None:
            waiting = iter(jobs)

            def work() -> None:
                for job in waiting:
                    job()

            helpers = [pool.submit(work) for _ in range(threads - 1)]
            work()
            for helper in helpers:
                helper.result()

        def step(batch: Batch) -> None:
            for jobs in steps.phases(batch):
                run(jobs)

        yield step


class FusedSteps:
    """Changes the trainer's tensors in place."""

    def __init__(self, trainer: Trainer, size: int, has_linear: bool, has_pairs: bool) -> None:
        ranker, embeddings, mlp = trainer.ranker, trainer.embeddings, trainer.ranker.backbone.mlp
        assert isinstance(mlp, MLP)
        self.net = net = kernels.Network(
            table=embeddings.table.numpy(),
            offsets=embeddings.offsets.numpy(),
            fields=embeddings.fields.numpy(),
            attributes=trainer.attributes.numpy(),
            popularity=trainer.popularity.numpy(),
            weight=trainer.weight.numpy(),
            bias=trainer.sampling_logit + float(ranker.base_logit),
            has_linear=has_linear,
            has_pairs=has_pairs,
            has_direct_path=ranker.cold_aware,
            hides_first=ranker.reserves_first_number,
        )
        self.trainer, self.steps = trainer, 0
        self.parts = [slice(start, start + PART_ROWS) for start in range(0, size, PART_ROWS)]

        self.dense = [each.detach().numpy() for each in (trainer.trend, *mlp.parameters())]
        self.gradients = [np.zeros((len(self.parts), *each.shape), np.float32) for each in self.dense]
        self.dense_moments = [np.zeros((2, each.size), np.float32) for each in self.dense]
        self.rows, self.slopes = np.empty((size, len(net.offsets)), np.int64), np.empty(size, np.float32)
        self.back = np.empty((size, self.dense[1].shape[1]), np.float32)

        sparse = trainer.sparse
        penalty = trainer.penalties.table.numpy() if trainer.penalties else np.zeros(len(net.table), np.float32)
        self.sparse = sparse.second_moment.numpy(), sparse.last_step.numpy(), sparse.place.fill_(-1).numpy(), penalty
        # No two fields share a row of the table.
        self.groups = [np.flatnonzero(net.fields % 2 == side) for side in range(2)]

    def phases(self, batch: Batch) -> tuple[Sequence[Job], Sequence[Job]]:
        """The jobs of a phase may run side by side."""
        self.steps += 1
        columns, pace = [column.numpy() for column in batch], (self.steps, float(self.trainer.learning_rate))
        gradients = [partial(self._gradients, at, *(x[part] for x in columns)) for at, part in enumerate(self.parts)]
        found = self.rows, self.back, self.slopes
        sparse = [partial(kernels.sparse_adam, self.net, each, *found, *self.sparse, *pace) for each in self.groups]
        return gradients, [*sparse, partial(self._move_dense, *pace)]

    def _gradients(self, at: int, ad: np.ndarray, context: np.ndarray, label: np.ndarray, shown: np.ndarray) -> None:
        net, part, (trend, first, second, output) = self.net, self.parts[at], self.dense
        of_trend, of_first, of_second, of_output = (each[at] for each in self.gradients)
        slopes, back = self.slopes[part], self.back[part]
        inputs, sums = np.empty_like(back), np.empty((len(ad), len(trend)), np.float32)
        kernels.embed(net, trend, ad, context, shown, self.rows[part], inputs, sums, slopes)
        hidden = inputs @ first.T
        kernels.rectify(hidden.ravel())
        last = hidden @ second.T
        kernels.loss_gradient(net, output[0], ad, label, last, slopes, of_output[0])
        np.matmul(last.T, hidden, of_second)
        between = last @ second
        kernels.relu_backward(between.ravel(), hidden.ravel())
        np.matmul(between.T, inputs, of_first)
        np.matmul(between, first, back)
        kernels.finish(net, ad, inputs, sums, slopes, back, of_trend)

    def _move_dense(self, step: int, rate: float) -> None:
        for values, parts, moments in zip(self.dense, self.gradients, self.dense_moments, strict=True):
            kernels.dense_adam(values.reshape(-1), parts.reshape(len(parts), -1), moments, step, rate)
