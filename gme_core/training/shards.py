"""Reads this rank's training rows one shard ahead, shuffles them, and cuts them into batches of one shape.

A shard is a random part of the training rows that is loaded at once. A rank is one process of a distributed training.
"""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from gme_core.data import Rows, TrainingData, check_codes, total_width
from gme_core.training.ranks import own_rank, rank_count

T = TypeVar("T")


class Batch(NamedTuple):
    """The rows of one training step.

    The columns are those of `Rows`, but `ad` is -1 in rows that only fill the batch up. `has_id` is False in rows whose
    ad ID is hidden.
    """

    ad: Tensor
    context: Tensor
    label: Tensor
    has_id: Tensor


@dataclass(frozen=True)
class Shards:
    """The rows of the old ads that are marked in `known`, which are those that the backbone may learn from.

    The shards are dealt out to the ranks. If there are fewer shards than ranks, each shard's rows are dealt out.
    """

    data: TrainingData
    known: Tensor

    def loaders(self) -> list[Callable[[], Rows]]:
        """Return a function for each of this rank's shards, which loads its rows."""
        own_share = slice(own_rank(), None, rank_count())
        shards = list(self.data.shards)
        if len(shards) < rank_count():
            return [partial(self._load, shard, own_share) for shard in shards]
        return [partial(self._load, shard, slice(None)) for shard in shards[own_share]]

    def batches(self, size: int, hidden_share: float, random: torch.Generator, device: torch.device) -> Iterator[Batch]:
        """Yield the batches of one pass, with the ad's ID hidden in the share `hidden_share` of the rows.

        A whole shard moves to the device at once, so that a step copies nothing from the host.
        """

        def prepare_shard(load: Callable[[], Rows]) -> list[Tensor]:
            rows = load()
            order = torch.randperm(len(rows), generator=random)
            has_id = torch.rand(len(rows), generator=random) >= hidden_share
            columns = [*(column.index_select(0, order) for column in (rows.ad, rows.context, rows.label)), has_id]
            filler = self.filler(-len(rows) % size)  # up to the next multiple of `size`
            columns = [torch.cat(pair) for pair in zip(columns, filler, strict=True)]
            if device.type != "cuda":
                return columns
            with torch.cuda.device(device):
                return [column.pin_memory() for column in columns]

        loaders = self.loaders()
        order = torch.randperm(len(loaders), generator=random).tolist()
        for columns in read_ahead([partial(prepare_shard, loaders[shard]) for shard in order], device):
            on_device = [column.to(device, non_blocking=True) for column in columns]
            for start in range(0, len(on_device[0]), size):
                yield Batch(*(column[start : start + size] for column in on_device))

    def filler(self, size: int) -> Batch:
        """Return `size` rows that only fill a batch up, and have no weight in the loss."""
        context = torch.zeros(size, total_width(self.data.layout.context), dtype=torch.int32)
        return Batch(
            ad=torch.full((size,), -1),
            context=context,
            label=torch.zeros(size),
            has_id=torch.zeros(size, dtype=torch.bool),
        )

    def _load(self, shard: Callable[[], Rows], row_slice: slice) -> Rows:
        rows = shard()[row_slice]
        check_codes(rows.context, self.data.layout.context)  # on every pass, since the compiled step checks none
        if len(rows) and not 0 <= rows.ad.min() <= rows.ad.max() < len(self.known):
            raise ValueError(f"a shard's rows must belong to the old ads, 0 to {len(self.known) - 1}")
        return rows if self.known.all() else rows[self.known[rows.ad].nonzero()[:, 0]]


def read_ahead(loaders: Sequence[Callable[[], T]], device: torch.device) -> Iterator[T]:
    """Yield each loader's result in turn. While a GPU works on one, a thread runs the next loader."""
    if device.type == "cpu":
        # A second thread would start its own OpenMP threads. With more threads than cores, OpenMP lets idle ones sleep
        # instead of spin, and waking them slows the training down.
        yield from (load() for load in loaders)
        return
    with ThreadPoolExecutor(1) as reader:
        pending = [reader.submit(load) for load in loaders[:1]]
        for load in loaders[1:]:
            pending.append(reader.submit(load))
            yield pending.pop(0).result()
        yield from (future.result() for future in pending)
