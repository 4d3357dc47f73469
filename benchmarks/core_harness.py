"""What the `core_*` scripts share: a synthetic log of MovieLens's sizes, and a clock. Needs only `gme_core`."""

import resource
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch

from gme_core import Ads, Field, Layout, Recipe, Rows, TrainingData
from gme_core.training.backbone import train_backbone
from gme_core.training.tasks import hold_out

ADS, USERS, SHARD_ROWS = 1000, 6000, 250_000
ATTRIBUTES = Field("year", 80), Field("title", 2000, 5), Field("genres", 21, 5)


@dataclass(frozen=True)
class Measure:
    rate: float
    peak_megabytes: float


def synthetic_log(rows: int, users: int = USERS, ads: int = ADS) -> TrainingData:
    """Random codes and labels, with all rows as `tasks` and no shard. Lists are half padding."""
    random = torch.Generator().manual_seed(0)
    context = Field("user", users), Field("gender", 5), Field("age", 10), Field("occupation", 24)

    def codes(fields: tuple[Field, ...], count: int) -> torch.Tensor:
        draws = [torch.randint(3, field.size, (count, field.width), generator=random) for field in fields]
        return torch.cat([part * (torch.arange(part.shape[1]) < 3) for part in draws], 1).int()

    log = Rows(torch.arange(rows) % ads, codes(context, rows), (torch.rand(rows, generator=random) < 0.5).float())
    graph = Ads(codes(ATTRIBUTES, ads), torch.randint(ads, (ads, 10), generator=random).int(), torch.arange(ads))
    clicks = log.ad[log.label > 0].bincount(minlength=ads)
    return TrainingData(Layout(ATTRIBUTES, context), graph, log.ad.bincount(), clicks, [], log)


def on_disk(data: TrainingData, folder: Path) -> TrainingData:
    """The same log as parquet shards."""
    files = []
    for start in range(0, len(data.tasks), SHARD_ROWS):
        rows = data.tasks[start : start + SHARD_ROWS]
        context = pa.FixedSizeListArray.from_arrays(rows.context.flatten().numpy(), rows.context.shape[1])
        files.append(folder / f"{start}.parquet")
        pq.write_table(pa.table({"ad": rows.ad.numpy(), "context": context, "label": rows.label.numpy()}), files[-1])
    return replace(data, shards=[partial(_read, file) for file in files], tasks=data.tasks[torch.arange(0)])


def training_rate(data: TrainingData, recipe: Recipe, device: str = "cpu") -> float:
    """Rows a second of one whole pass, with the counting pass before it and the copy of the result after it."""
    holdout = hold_out(data, recipe, recipe.embedding_dim)

    def one_pass() -> None:
        train_backbone(data, replace(recipe, passes=1), holdout, torch.device(device), lambda _: None).cpu()

    return int(data.impressions.sum()) / seconds(one_pass)


def seconds(work: Callable[[], object], repeats: int = 2) -> float:
    """The best of a few runs, so that neither first-call set-up nor a busy moment counts."""
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return min(times)


def measured(name: str, unit: str, rate: Callable[[], float]) -> float:
    """Runs `rate` in a process of its own, so that the peak memory is its own, and prints both."""
    with ProcessPoolExecutor(1, get_context("spawn")) as process:
        measure = process.submit(_with_peak, rate).result()
    print(f"{name:<44}{measure.rate:>12,.0f} {unit:<8}{measure.peak_megabytes:>7,.0f} MB peak", flush=True)
    return measure.rate


def _with_peak(rate: Callable[[], float]) -> Measure:
    value, peak = rate(), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return Measure(value, peak / (2**20 if sys.platform == "darwin" else 2**10))


def _read(file: Path) -> Rows:
    table = pq.read_table(file)
    ad, label = (torch.from_numpy(np.array(table[name])) for name in ("ad", "label"))
    context = np.array(table["context"].combine_chunks().flatten()).reshape(len(table), -1)
    return Rows(ad, torch.from_numpy(context), label)
