"""Backbone training from parquet shards, against Torch-RecHub and the machine's matrix rate. Synthetic data.

pip install -e '.[dev]' && python benchmarks/core_backbone.py
"""

import contextlib
import io
from functools import partial
from itertools import pairwise
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from core_harness import ADS, measured, on_disk, seconds, synthetic_log, training_rate

from gme_core import Recipe
from gme_core.backbones.layers import HIDDEN

ROWS, RECHUB_ROWS, FIELDS = 1_000_000, 100_000, 8
RECIPE = Recipe()


def ours(backbone: str, mixed_precision: bool, threads: int) -> float:
    torch.set_num_threads(threads)
    with TemporaryDirectory() as folder:
        data = on_disk(synthetic_log(ROWS), Path(folder))
        return training_rate(data, Recipe(backbone=backbone, mixed_precision=mixed_precision))


def rechub() -> float:
    """Its DeepFM, loader and trainer as its own examples use them, with the rows already in memory."""
    from torch_rechub.basic.features import SequenceFeature, SparseFeature
    from torch_rechub.models.ranking import DeepFM
    from torch_rechub.trainers import CTRTrainer
    from torch_rechub.utils.data import TorchDataset

    data, dim = synthetic_log(RECHUB_ROWS), RECIPE.embedding_dim
    rows, fields = data.tasks, data.layout.attributes + data.layout.context
    codes = torch.cat([data.ads.attributes[rows.ad], rows.context], 1).long().split([f.width for f in fields], 1)
    inputs = {"ad": rows.ad.numpy()} | {f.name: part.squeeze(1).numpy() for f, part in zip(fields, codes, strict=True)}
    features = [SparseFeature("ad", ADS, dim)] + [
        SparseFeature(f.name, f.size, dim)
        if f.width == 1
        else SequenceFeature(f.name, f.size, dim, "sum", padding_idx=0)
        for f in fields
    ]
    trainer = CTRTrainer(DeepFM(features, features, {"dims": list(HIDDEN)}))
    loader = torch.utils.data.DataLoader(TorchDataset(inputs, rows.label.numpy()), RECIPE.batch_size, shuffle=True)
    with contextlib.redirect_stderr(io.StringIO()):
        return len(rows) / seconds(lambda: trainer.train_one_epoch(loader))


def matrix_limit() -> float:
    """The rows a second that the DNN's float32 products alone would allow: forward, and two for backward."""
    square = torch.randn(2048, 2048)
    flops = 2 * len(square) ** 3 / seconds(lambda: square @ square, repeats=8)
    return flops / (3 * 2 * sum(a * b for a, b in pairwise((FIELDS * RECIPE.embedding_dim, *HIDDEN, 1))))


if __name__ == "__main__":
    print(f"{torch.get_num_threads()} threads, batches of {RECIPE.batch_size:,}")
    limit = measured("float32 matrix rate", "rows/s", matrix_limit)
    theirs = measured("Torch-RecHub DeepFM", "rows/s", rechub)
    cores = torch.get_num_threads()
    for way, how in {"mixed precision": (True, cores), "one thread": (True, 1), "float32": (False, cores)}.items():
        deepfm = measured(f"deepfm, {way}", "rows/s", partial(ours, "deepfm", *how))
        dnn = measured(f"dnn, {way}", "rows/s", partial(ours, "dnn", *how))
        print(f"  deepfm is {deepfm / theirs:.1f}x Torch-RecHub; dnn is {dnn / limit:.0%} of the float32 matrix rate")
