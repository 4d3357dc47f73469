"""`Trainer.step` without autograd, for long trainings on a CPU. Its result does not depend on the number of cores.

A batch is cut into parts of a fixed size, whose gradients are computed in parallel. `kernels.py` has the arithmetic.
"""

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

PART_ROWS = 256  # the activations of this many rows fit a core's cache
Job = Callable[[], None]


@contextmanager
def fused_steps(trainer: Trainer, size: int, has_linear: bool, has_pairs: bool) -> Iterator[Callable[[Batch], None]]:
    """Yield a compiled step function for batches of `size` rows.

    `has_linear` and `has_pairs` say whether the logit has a linear term and a factorization machine's pairwise term.
    The threads that BLAS would give to each matrix product work on parts of the batch instead.
    """
    blas = ThreadpoolController().select(user_api="blas")
    threads = min((library["num_threads"] for library in blas.info()), default=1)
    with blas.limit(limits=1), ThreadPoolExecutor(threads) as pool:
        steps = FusedSteps(trainer, size, has_linear, has_pairs)
        threads = min(threads, len(steps.parts))

        def run(jobs: Sequence[Job]) -> None:
            waiting = iter(jobs)  # all threads take their jobs from this one iterator

            def work() -> None:
                for job in waiting:
                    job()

            workers = [pool.submit(work) for _ in range(threads - 1)]
            work()
            for worker in workers:
                worker.result()

        def step(batch: Batch) -> None:
            for jobs in steps.phases(batch):
                run(jobs)

        yield step


class FusedSteps:
    """The buffers and the jobs of the compiled step, which changes the trainer's tensors in place."""

    def __init__(self, trainer: Trainer, size: int, has_linear: bool, has_pairs: bool) -> None:
        ranker = trainer.ranker
        embeddings = trainer.embeddings
        mlp = trainer.ranker.backbone.mlp
        assert isinstance(mlp, MLP)
        net = kernels.Network(
            table=embeddings.table.numpy(),
            offsets=embeddings.offsets.numpy(),
            fields=embeddings.fields.numpy(),
            attributes=trainer.attributes.numpy(),
            popularity=trainer.popularity.numpy(),  # each ad's log impressions, centered
            weight=trainer.weight.numpy(),  # of each ad's rows in the loss
            bias=trainer.sampling_logit + float(ranker.base_logit),  # the first term undoes negative downsampling
            has_linear=has_linear,
            has_pairs=has_pairs,
            # A cold-aware ranker adds the first coordinate of an ad's vector straight to the logit.
            has_direct_path=ranker.cold_aware,
            hides_first_coordinate=ranker.reserves_first_coordinate,
        )
        self.net = net
        self.trainer = trainer
        self.steps = 0
        self.parts = [slice(start, start + PART_ROWS) for start in range(0, size, PART_ROWS)]

        # The dense parameters are the trend, which is the direction in which popularity moves an ad's vector, and the
        # MLP's three weight matrices. Each has a gradient for each part of the batch, and Adam's two moments.
        self.dense = [parameter.detach().numpy() for parameter in (trainer.trend, *mlp.parameters())]
        self.gradients = [np.zeros((len(self.parts), *values.shape), np.float32) for values in self.dense]
        self.dense_moments = [np.zeros((2, values.size), np.float32) for values in self.dense]
        # These three have an entry for each impression of a batch.
        mlp_inputs = self.dense[1].shape[1]
        self.rows = np.empty((size, len(net.offsets)), np.int64)  # the rows of the embedding table that it uses
        self.slopes = np.empty(size, np.float32)  # the loss's gradient with respect to its logit
        self.back = np.empty((size, mlp_inputs), np.float32)  # the same with respect to its field embeddings

        sparse = trainer.sparse
        penalty = trainer.penalties.table.numpy() if trainer.penalties else np.zeros(len(net.table), np.float32)
        scratch = sparse.place.fill_(-1).numpy()  # marks the table's rows that a batch uses; -1 for none
        self.sparse = sparse.second_moment.numpy(), sparse.last_step.numpy(), scratch, penalty
        # No two fields share a row of the table, so the columns of even and of odd fields can be updated in parallel.
        self.groups = [np.flatnonzero(net.fields % 2 == parity) for parity in range(2)]

    def phases(self, batch: Batch) -> tuple[Sequence[Job], Sequence[Job]]:
        """Return one step's gradient jobs, and then its update jobs. The jobs of a phase may run in parallel."""
        self.steps += 1
        columns = [column.numpy() for column in batch]
        rate = float(self.trainer.learning_rate)
        gradient_jobs = [
            partial(self._compute_gradients, part_number, *(column[part] for column in columns))
            for part_number, part in enumerate(self.parts)
        ]
        buffers = self.rows, self.back, self.slopes
        sparse_jobs = [
            partial(kernels.sparse_adam, self.net, group, *buffers, *self.sparse, self.steps, rate)
            for group in self.groups
        ]
        return gradient_jobs, [*sparse_jobs, partial(self._update_dense, self.steps, rate)]

    def _compute_gradients(
        self, part_number: int, ad: np.ndarray, context: np.ndarray, label: np.ndarray, has_id: np.ndarray
    ) -> None:
        """Run the forward and the backward pass on one part of the batch. `has_id` is False under ID dropout."""
        net = self.net
        part = self.parts[part_number]
        trend, first_weights, second_weights, output_weights = self.dense
        trend_gradient, first_gradient, second_gradient, output_gradient = (
            gradient[part_number] for gradient in self.gradients
        )
        slopes = self.slopes[part]
        back = self.back[part]
        inputs = np.empty_like(back)
        field_sums = np.empty((len(ad), len(trend)), np.float32)

        # Until `loss_gradient`, `slopes` holds the logits less the MLP's part.
        kernels.embed(net, trend, ad, context, has_id, self.rows[part], inputs, field_sums, slopes)
        hidden = inputs @ first_weights.T
        kernels.relu(hidden.ravel())
        last_hidden = hidden @ second_weights.T
        kernels.loss_gradient(net, output_weights[0], ad, label, last_hidden, slopes, output_gradient[0])
        last_gradient = last_hidden  # `loss_gradient` has overwritten it

        np.matmul(last_gradient.T, hidden, out=second_gradient)
        hidden_gradient = last_gradient @ second_weights
        kernels.relu_backward(hidden_gradient.ravel(), hidden.ravel())
        np.matmul(hidden_gradient.T, inputs, out=first_gradient)
        np.matmul(hidden_gradient, first_weights, out=back)
        kernels.embed_backward(net, ad, inputs, field_sums, slopes, back, trend_gradient)

    def _update_dense(self, step: int, rate: float) -> None:
        for values, part_gradients, moments in zip(self.dense, self.gradients, self.dense_moments, strict=True):
            kernels.dense_adam(values.reshape(-1), part_gradients.reshape(len(part_gradients), -1), moments, step, rate)
