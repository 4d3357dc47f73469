"""Backbone training from parquet shards, taking turns with Torch-RecHub. Synthetic data.

pip install -e '.[dev]' && python benchmarks/core_backbone.py
"""

import contextlib
import io
import os
from functools import partial
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from unittest.mock import patch

import torch
from core_harness import ADS, measured, on_disk, seconds, synthetic_log, training_rate

from gme_core import Recipe
from gme_core.backbones.layers import HIDDEN
from gme_core.training import backbone
from gme_pipeline.jobs.runtime.threads import share_cores

ROWS, RECHUB_ROWS, RUNS = 1_000_000, 100_000, 3
RECIPE = Recipe()


def ours(is_compiled: bool) -> float:
    """Unless `is_compiled`, through autograd, as a short training is."""
    fused = backbone.FUSED if is_compiled else {}
    with TemporaryDirectory() as folder, patch.object(backbone, "FUSED", fused):
        return training_rate(on_disk(synthetic_log(ROWS), Path(folder)), Recipe(backbone="deepfm"))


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


def as_shipped(is_compiled: bool) -> float:
    """With the threads that `gme train` has. The rival keeps torch's own."""
    with patch.dict(os.environ):
        share_cores()
        return measured(f"deepfm, {is_compiled=}", "rows/s", partial(ours, is_compiled))


if __name__ == "__main__":
    sides = partial(measured, "Torch-RecHub DeepFM", "rows/s", rechub), *(partial(as_shipped, x) for x in (True, False))
    runs = [[side() for side in sides] for _ in range(RUNS)]
    for at, name in ((1, "as shipped"), (2, "through autograd")):
        ratios = [rates[at] / rates[0] for rates in runs]
        print(f"{name}: {median(ratios):.1f}x Torch-RecHub ({min(ratios):.1f} to {max(ratios):.1f})")
