"""Backbone training on a GPU, against a plain PyTorch loop with its data on the same card. Synthetic data.

python benchmarks/core_gpu.py [DEVICE]
"""

import sys
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from core_harness import measured, on_disk, seconds, synthetic_log, training_rate
from torch.nn.functional import binary_cross_entropy_with_logits

from gme_core import Recipe
from gme_core.ranker import BackboneRanker

ROWS, EAGER_ROWS, RECIPE = 4_000_000, 1_000_000, Recipe()


def tuned(device: str) -> float:
    with TemporaryDirectory() as folder:
        return _noting_memory(training_rate(on_disk(synthetic_log(ROWS), Path(folder)), RECIPE, device), device)


def eager(device: str) -> float:
    """Train the same DNN at the same batch size, from rows that are on the device already."""
    data = synthetic_log(EAGER_ROWS)
    ranker, rows = BackboneRanker(data.layout, data.old_ads, RECIPE).to(device), data.tasks
    tables = [table.requires_grad_() for table in (ranker.ad_vectors, ranker.attributes.table, ranker.context.table)]
    optimizer = torch.optim.Adam([*tables, *ranker.parameters()], fused=True)
    columns = [column.to(device) for column in (rows.ad, data.ads.attributes[rows.ad], rows.context, rows.label)]

    def one_pass() -> None:
        for batch in torch.randperm(len(rows), device=device).split(RECIPE.batch_size):
            ad, attributes, context, label = (column[batch] for column in columns)
            optimizer.zero_grad()
            logits = ranker.logits(ranker.ad_vectors[ad], attributes, context)
            binary_cross_entropy_with_logits(logits, label).backward()
            optimizer.step()
        ranker.ad_vectors.cpu()  # waits for the device

    return _noting_memory(len(rows) / seconds(one_pass), device)


def _noting_memory(rate: float, device: str) -> float:
    if device.startswith("cuda"):
        print(f"{torch.cuda.get_device_name(device)}, {torch.cuda.max_memory_allocated(device) / 2**20:,.0f} MB on it:")
    return rate


if __name__ == "__main__":
    [device] = sys.argv[1:] or ["cuda"]
    if device.startswith("cuda") and not torch.cuda.is_available():
        print("Skipped: there is no CUDA device.")
    else:
        plain = measured("plain PyTorch loop", "rows/s", partial(eager, device))
        print(f"  {measured('ours, from parquet', 'rows/s', partial(tuned, device)) / plain:.1f}x the plain loop")
