"""What our vectors add to rankers that Torch-RecHub trains, on MovieLens's new movies: `frozen_rankers.py [SEEDS]`.

Each ranker is trained on the old movies by the library's own trainer, and is then frozen.
Every figure goes through the library's own forward pass. `GME_DATA` names the folder of the logs.
"""

import contextlib
import os
import sys
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import asdict, replace
from pathlib import Path

import pandas as pd
import torch
from torch import Tensor, nn
from torch_rechub.basic.features import SequenceFeature, SparseFeature
from torch_rechub.models.ranking import DCNv2, DeepFM
from torch_rechub.trainers import CTRTrainer

from gme_core import RECIPES, Field, Model, Rows, scores, train
from gme_core.projection import project_shift, shift_directions
from gme_pipeline.jobs.backtest.movielens.fold import Fold, fold_of
from gme_pipeline.jobs.backtest.movielens.online import OnlineTrial, tune
from gme_pipeline.jobs.backtest.movielens.runs import experiment_of
from gme_pipeline.jobs.backtest.movielens.tables import Tables
from gme_pipeline.schemas.sections import Graph

# The sizes are those of the library's ranking examples, and the optimizer is its trainer's default.
DIM, BATCH_ROWS, MOST_EPOCHS = 16, 2048, 10
MLP = {"dims": [256, 128], "dropout": 0.2, "activation": "relu"}
NETWORKS: dict[str, Callable[[list], nn.Module]] = {
    "DeepFM": lambda features: DeepFM(features, features, MLP),
    "DCN-v2": lambda features: DCNv2(features, n_cross_layers=3, mlp_params=MLP),
}
VALIDATION_SHARE = 0.05
WARM_ROWS = 0, 20


class RecHubRanker:
    """A network of the library under the protocol `gme_core.Ranker`."""

    def __init__(self, name: str, fold: Fold) -> None:
        self.layout = fold.data.layout
        fields = [*self.layout.attributes, *self.layout.context]
        features = [
            SequenceFeature(field.name, field.size, DIM, pooling="mean", padding_idx=0)
            if field.width > 1
            else SparseFeature(field.name, field.size, DIM)
            for field in fields
        ]
        self.network = NETWORKS[name]([SparseFeature("ad_id", fold.data.old_ads, DIM), *features])

    @property
    def ad_vectors(self) -> Tensor:
        return self.network.embedding.embed_dict["ad_id"].weight

    def inputs(self, ad: Tensor, attributes: Tensor, context: Tensor) -> dict[str, Tensor]:
        return {"ad_id": ad, **by_field(attributes, self.layout.attributes), **by_field(context, self.layout.context)}

    def embed_attributes(self, attributes: Tensor) -> Tensor:
        names = [field.name for field in self.layout.attributes]
        features = getattr(self.network, "features", None) or self.network.deep_features
        chosen = [feature for feature in features if feature.name in names]
        return self.network.embedding(by_field(attributes, self.layout.attributes), chosen, squeeze_dim=True)

    def logits(self, vectors: Tensor, attributes: Tensor, context: Tensor) -> Tensor:
        table = {"embedding.embed_dict.ad_id.weight": vectors}
        inputs = self.inputs(torch.arange(len(vectors)), attributes, context)
        return torch.func.functional_call(self.network, table, (inputs,)).logit(1e-6)


def by_field(codes: Tensor, fields: tuple[Field, ...]) -> dict[str, Tensor]:
    parts = codes.split([field.width for field in fields], 1)
    return {field.name: part.squeeze(1) for field, part in zip(fields, parts, strict=True)}


def trained_ranker(name: str, fold: Fold, seed: int, folder: Path) -> RecHubRanker:
    """Train until the AUC on held-out ratings of the old movies stops rising."""
    torch.manual_seed(seed)
    ranker = RecHubRanker(name, fold)
    shards = [shard() for shard in fold.data.shards]
    rows = Rows(*(torch.cat([getattr(shard, part) for shard in shards]) for part in ("ad", "context", "label")))
    batches = []
    for places in torch.randperm(len(rows)).split(BATCH_ROWS):
        batch = rows[places]
        batches.append((ranker.inputs(batch.ad, fold.data.ads.attributes[batch.ad], batch.context), batch.label))
    held_out = int(VALIDATION_SHARE * len(batches))
    trainer = CTRTrainer(ranker.network, n_epoch=MOST_EPOCHS, earlystop_patience=1, model_path=str(folder))
    with contextlib.redirect_stdout(sys.stderr):
        trainer.fit(batches[held_out:], batches[:held_out])
    ranker.network.eval().requires_grad_(False)
    return ranker


def candidates(ranker: RecHubRanker, fold: Fold, papers: Fold, seed: int) -> Iterator[tuple[str, int, Tensor]]:
    """Yield each method's vectors for the new movies, after each number of warm-up rows."""
    recipe = replace(RECIPES["default"], seed=seed, all_rows=False)
    ours = train(fold.data, recipe, ranker=ranker)
    paper = train(papers.data, replace(RECIPES["paper"], seed=seed), ranker=ranker)
    online = OnlineTrial(fold, ours, *tune(fold, has_context=False))
    count = len(fold.new)
    codes = fold.data.ads.attributes[fold.new]
    starts: dict[str, tuple[Model, Tensor]] = {
        "random, the paper's warm-up": (paper, paper.baseline_vectors("random", count)),
        "mean, the paper's warm-up": (paper, paper.baseline_vectors("mean", count)),
        "mean, our warm-up": (ours, ours.baseline_vectors("mean", count)),
        "the paper's GME-A": (paper, paper.generate(papers.data.ads, papers.new)),
        "gme": (ours, ours.generate(fold.data.ads, fold.new)),
    }
    for warm_rows in WARM_ROWS:
        is_warm = fold.warm_up.positions() < warm_rows
        for method, (model, start) in starts.items():
            vectors = model.warm_up(start, codes, fold.warm_up[is_warm])
            if method == "gme":
                yield "gme, without the online model", warm_rows, vectors
                contexts = online.online.contexts
                lines = shift_directions(model, vectors, codes, contexts)
                shift = online.new_logits(online.after(is_warm)).float() - lines.logit
                vectors = project_shift(model, lines, codes, contexts, shift)
            yield method, warm_rows, vectors


def measure(tables: Tables, seed: int, folder: Path) -> Iterator[dict[str, object]]:
    # The ranker has an embedding for every value, as its library's examples do.
    paper = replace(RECIPES["paper"], seed=seed)
    papers = fold_of(tables, paper, Graph().neighbors, False, False)
    fold = fold_of(tables, replace(paper, unseen_ads=True), Graph().neighbors, False, False)
    codes = fold.data.ads.attributes[fold.new]
    for name in NETWORKS:
        ranker = trained_ranker(name, fold, seed, folder)
        for method, warm_rows, vectors in candidates(ranker, fold, papers, seed):
            batches = (fold.test[places] for places in torch.arange(len(fold.test)).split(BATCH_ROWS))
            logits = torch.cat([ranker.logits(vectors[rows.ad], codes[rows.ad], rows.context) for rows in batches])
            figures = scores(fold.test.label.numpy(), logits.sigmoid().numpy())
            yield {"ranker": name, "vectors": method, "rows": warm_rows, **asdict(figures)}


def main(seeds: int, folder: Path) -> None:
    tables = experiment_of(Path(os.environ["GME_DATA"], "ml-1m"), "gme", seeds, False, folder).tables
    found = []
    for seed in range(seeds):
        for figures in measure(tables, seed, folder):
            print("==", seed, *figures.values(), flush=True)
            found.append(figures)
    means = pd.DataFrame(found).groupby(["ranker", "vectors", "rows"], sort=False).mean()
    print(means.unstack(sort=False).round(4).to_string())


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(int(sys.argv[1]) if sys.argv[1:] else 3, Path(scratch))
