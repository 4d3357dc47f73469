"""A worked example of `model.ranker`: a DeepFM that Torch-RecHub trains, and that knows nothing of this pipeline.

Copy this file beside a gme.yml. docs/serve.md has the steps.

    python rechub_ranker.py train D      trains it on the old ads of night D
    python rechub_ranker.py compare D    scores day D's new ads with its own untrained vector, then with ours
"""

import json
import sys
from datetime import date, timedelta
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from safetensors.torch import load_file, save_file
from sklearn.metrics import log_loss, roc_auc_score
from torch import Tensor, nn
from torch_rechub.basic.features import SequenceFeature, SparseFeature
from torch_rechub.models.ranking import DeepFM
from torch_rechub.trainers import CTRTrainer

from gme_pipeline.jobs.api import read_vectors
from gme_pipeline.schemas import load_settings

HERE = Path(__file__).parent
SETTINGS = load_settings(HERE / "gme.yml")
ATTRIBUTES, CONTEXT = sorted(SETTINGS.ads.attributes), sorted(SETTINGS.context_features)
FEATURES = SETTINGS.ads.attributes | SETTINGS.context_features
DIM, BATCH_ROWS = 10, 1024


class Ranker(nn.Module):
    """The adapter, which is all that the pipeline needs. Here the model's indexes are the protocol's codes."""

    def __init__(self, ad_ids: list[str], vocabulary: dict[str, list]) -> None:
        super().__init__()
        self.ad_ids, self.vocabulary = ad_ids, vocabulary
        self.fields = {
            name: SequenceFeature(name, 3 + len(values), DIM, pooling="sum", padding_idx=0)
            if FEATURES[name].is_multivalued
            else SparseFeature(name, 3 + len(values), DIM)
            for name, values in vocabulary.items()
        }
        # The table's last row is never trained: it is the vector that the library gives a new ad.
        fields = [SparseFeature("ad_id", len(ad_ids) + 1, DIM), *(self.fields[name] for name in ATTRIBUTES + CONTEXT)]
        self.model = DeepFM(fields, fields, {"dims": [256, 128]})

    @property
    def ad_vectors(self) -> Tensor:
        return self.model.embedding.embed_dict["ad_id"].weight[:-1]

    def embed_attributes(self, attributes: Tensor) -> Tensor:
        return self._embed(ATTRIBUTES, attributes).flatten(1)

    def logits(self, vectors: Tensor, attributes: Tensor, context: Tensor) -> Tensor:
        fields = torch.cat([vectors[:, None], self._embed(ATTRIBUTES, attributes), self._embed(CONTEXT, context)], 1)
        return (self.model.linear(fields.flatten(1)) + self.model.fm(fields) + self.model.mlp(fields.flatten(1)))[:, 0]

    def _embed(self, names: list[str], codes: Tensor) -> Tensor:
        widths = [FEATURES[name].max_values if FEATURES[name].is_multivalued else 1 for name in names]
        tables = [self.model.embedding.embed_dict[name] for name in names]
        return torch.stack([table(part).sum(1) for table, part in zip(tables, codes.split(widths, 1), strict=True)], 1)


def load() -> Ranker:
    """The factory: `model: {ranker: "rechub_ranker:load"}`."""
    ranker = Ranker(**json.loads((HERE / "rechub.json").read_text()))
    ranker.load_state_dict(load_file(HERE / "rechub.safetensors"))
    return ranker.eval()


# The rest stands in for a team's own training and serving code.


def impressions(ds: str) -> pd.DataFrame:
    def table(name: str) -> pd.DataFrame:
        return pd.read_parquet(SETTINGS.warehouse / name / f"ds={ds}")

    rows = pd.read_parquet(SETTINGS.warehouse / "impressions", filters=[("arrived_ds", "<=", ds)])
    rows = rows.drop(columns=ATTRIBUTES, errors="ignore").merge(table("ads"), how="left", on="ad_id")
    if SETTINGS.users:
        rows = rows.merge(table("users"), how="left", left_on=SETTINGS.users.id, right_on="_id")
    return rows.merge(table("ad_split"), on="ad_id").sort_values("draw", ignore_index=True)


def inputs(ranker: Ranker, rows: pd.DataFrame) -> dict[str, Tensor]:
    found = {"ad_id": pd.Index(ranker.ad_ids).get_indexer(rows.ad_id) % (len(ranker.ad_ids) + 1)}
    for name, values in ranker.vocabulary.items():
        cells = rows[name].explode()
        is_number = FEATURES[name].type == "number"
        index = np.searchsorted(values, cells, "right") - 1 if is_number else pd.Index(values).get_indexer(cells)
        column = cells.groupby(level=0).cumcount()
        codes = np.zeros((len(rows), column.max() + 1), np.int64)
        codes[cells.index, column] = np.where(cells.isna(), 1, index + 3)
        found[name] = codes if FEATURES[name].is_multivalued else codes[:, 0]
    return {name: torch.from_numpy(codes) for name, codes in found.items()}


def train(ds: str) -> None:
    rows = impressions(ds).query("status == 'old'").reset_index(drop=True)
    vocabulary = {
        name: sorted(
            {*rows[name].quantile(np.arange(10) / 10)} if how.type == "number" else {*rows[name].explode().dropna()}
        )
        for name, how in FEATURES.items()
    }
    torch.manual_seed(0)
    ranker = Ranker(sorted({*rows.ad_id}), vocabulary)
    x, y = inputs(ranker, rows), torch.tensor(rows.label.to_numpy())
    chunks = torch.arange(len(rows)).tensor_split(max(len(rows) // BATCH_ROWS, 200))
    batches = [({name: codes[chunk] for name, codes in x.items()}, y[chunk]) for chunk in chunks]
    CTRTrainer(ranker.model, optimizer_params={"lr": 3e-3, "weight_decay": 1e-5}).train_one_epoch(batches)
    save_file(ranker.state_dict(), HERE / "rechub.safetensors")
    (HERE / "rechub.json").write_text(json.dumps({"ad_ids": ranker.ad_ids, "vocabulary": vocabulary}))


@torch.no_grad()
def compare(ds: str) -> None:
    """Both go through the library's own forward pass; ours are rows added to its embedding table."""
    ranker, last_night = load(), str(date.fromisoformat(ds) - timedelta(days=1))
    ours, rows = read_vectors(SETTINGS.warehouse, last_night).to_pandas(), impressions(ds)
    rows = rows[(rows.ds == ds) & rows.ad_id.isin(ours.ad_id)].reset_index(drop=True)
    x, tables = inputs(ranker, rows), ranker.model.embedding.embed_dict
    scored = {"untrained": ranker.model(x)}
    x["ad_id"] = torch.from_numpy(len(tables["ad_id"].weight) + pd.Index(ours.ad_id).get_indexer(rows.ad_id))
    added = torch.from_numpy(np.stack(ours.embedding))
    tables["ad_id"] = nn.Embedding.from_pretrained(torch.cat([tables["ad_id"].weight, added]))
    scored["published"] = ranker.model(x)
    figures = {
        name: {"auc": roc_auc_score(rows.label, p), "logloss": log_loss(rows.label, p)} for name, p in scored.items()
    }
    print(json.dumps({"impressions": len(rows), **figures}, indent=2))


if __name__ == "__main__":
    {"train": train, "compare": compare}[sys.argv[1]](sys.argv[2])
