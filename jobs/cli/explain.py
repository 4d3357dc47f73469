"""`gme explain`."""

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch

from gme_pipeline.jobs.cli.explain_day import explain_day
from gme_pipeline.jobs.cli.printing import print_table
from gme_pipeline.jobs.errors import PipelineError
from gme_pipeline.jobs.models.loaded import LoadedModel, load_model
from gme_pipeline.jobs.models.tensors import positions
from gme_pipeline.jobs.runtime.chain import finished_manifest
from gme_pipeline.jobs.runtime.night import Night
from gme_pipeline.jobs.warehouse.feature_store import FeatureStore
from gme_pipeline.jobs.warehouse.withdrawals import Withdrawals
from gme_pipeline.schemas.declaration import Table
from gme_pipeline.schemas.tables import AD_SPLIT, ADS, NEIGHBORS

NIGHTS = 14


def explain_ad(night: Night, ad_id: str) -> None:
    def rows_of(table: Table) -> list[dict[str, Any]]:
        return night.dataset(table).to_table(filter=pc.field("ad_id") == ad_id).to_pylist()

    model, split = load_model(night, finished_manifest(night, "train").model_version), night.settings.split
    if model.version in Withdrawals.read(night.warehouse).models:
        print(f"This night's model {model.version} is withdrawn.")
    if not (found := rows_of(AD_SPLIT)):
        if explain_day(night, ad_id):
            return
        raise PipelineError(f"Night {night.ds} knows no ad {ad_id!r}, nor has a refresh taken it in. See `gme status`.")
    [ad], span = found, f" in the last {split.window_days} days" if split.window_days else ""
    print(
        f"Ad {ad_id!r} is {ad['status']} on night {night.ds}: it has {ad['impressions']:,} impressions{span} "
        f"({ad['clicks']:,} clicked), and old takes more than {split.threshold:,}."
    )
    for described in rows_of(ADS.with_fields(night.settings.ads.coded)):
        print_table(["attribute", "value"], list(described.items())[1:])

    edges = sorted(rows_of(NEIGHBORS), key=lambda edge: edge["rank"])
    own, *weights = _attention(night, model, [ad_id, *(edge["neighbor_id"] for edge in edges)])
    attention = "does not use attention" if own is None else f"puts {own:.3f} of its attention on the ad itself"
    print(f"It has {len(edges)} neighbors. The generator {model.core.generator_name} {attention}.")
    if edges:
        rows = [
            (edge["rank"], edge["weight"], edge["neighbor_id"], edge["score"], attended, edge["shared"])
            for edge, attended in zip(edges, weights, strict=True)
        ]
        print_table(["rank", "weight", "neighbor", "score", "attention", "shared"], rows)
    if 0 in weights:
        print("A neighbor gets no attention if the model has no trained vector for it. Its clicks still count.")

    if (slot := int(positions(pa.array([ad_id]), model.ad_ids))) >= 0:
        print(f"Model {model.version} has a trained vector for it, so the night publishes none:")
        print_table(["vector"], [[model.core.ad_vectors[slot].tolist()]])
    elif ad["status"] == "old":
        print(f"It crossed the threshold after model {model.version} was trained, so it still gets a vector.")
    _print_history(night, ad_id)
    explain_day(night, ad_id)


def _attention(night: Night, model: LoadedModel, ids: list[str]) -> list[float | None]:
    ads = model.ads(night, pa.array(ids))
    weights = model.core.attention(ads, torch.tensor([0]))
    return [None] * len(ids) if weights is None else weights[0, : len(ids)].tolist()


def _print_history(night: Night, ad_id: str) -> None:
    wanted = (pc.field("ad_id") == ad_id) & (pc.field("ds") <= night.ds)
    published = FeatureStore(night.warehouse).dataset().to_table(filter=wanted).to_pylist()
    rows, before = [], None
    for row in sorted(published, key=lambda row: row["ds"]):
        moved: float | str | None = None
        if before and before["model_version"] == row["model_version"]:
            moved = float(np.linalg.norm(np.subtract(row["embedding"], before["embedding"])))
        elif before:
            moved = "new model"  # whose space is another
        rows.append([row["ds"], row["source"], row["impressions"], row["model_version"], moved, row["embedding"]])
        before = row
    if rows:
        print("Its published vectors:")
        print_table(["night", "source", "impressions", "model", "moved by", "vector"], rows[-NIGHTS:])
