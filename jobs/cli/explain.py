"""`gme explain`: print one ad's status, attributes, neighbors and published vectors."""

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

SHOWN_NIGHTS = 14


def explain_ad(night: Night, ad_id: str) -> None:
    def rows_of(table: Table) -> list[dict[str, Any]]:
        return night.dataset(table).to_table(filter=pc.field("ad_id") == ad_id).to_pylist()

    model = load_model(night, finished_manifest(night, "train").model_version)
    split = night.settings.split
    if model.version in Withdrawals.read(night.warehouse).models:
        print(f"This night's model {model.version} is withdrawn.")
    split_rows = rows_of(AD_SPLIT)
    if not split_rows:
        if explain_day(night, ad_id):
            return
        raise PipelineError(f"Night {night.ds} knows no ad {ad_id!r}, nor has a refresh taken it in. See `gme status`.")
    [ad] = split_rows
    span = f" in the last {split.window_days} days" if split.window_days else ""
    print(
        f"Ad {ad_id!r} is {ad['status']} on night {night.ds}: it has {ad['impressions']:,} impressions{span} "
        f"({ad['clicks']:,} clicked), and old takes more than {split.threshold:,}."
    )
    for catalog_row in rows_of(ADS.with_fields(night.settings.ads.embedded_attributes)):
        attributes = list(catalog_row.items())[1:]  # the first column is the ad's ID
        print_table(["attribute", "value"], attributes)

    edges = sorted(rows_of(NEIGHBORS), key=lambda edge: edge["rank"])
    neighbor_ids = [edge["neighbor_id"] for edge in edges]
    own_attention, *neighbor_attentions = _attention_weights(night, model, [ad_id, *neighbor_ids])
    if own_attention is None:
        attention = "does not use attention"
    else:
        attention = f"puts {own_attention:.3f} of its attention on the ad itself"
    print(f"It has {len(edges)} neighbors. The generator {model.core.generator_name} {attention}.")
    if edges:
        rows = [
            (edge["rank"], edge["weight"], edge["neighbor_id"], edge["score"], neighbor_attention, edge["shared"])
            for edge, neighbor_attention in zip(edges, neighbor_attentions, strict=True)
        ]
        print_table(["rank", "weight", "neighbor", "score", "attention", "shared"], rows)
    if 0 in neighbor_attentions:
        print("A neighbor gets no attention if the model has no trained vector for it. Its clicks still count.")

    embedding_row = int(positions(pa.array([ad_id]), model.ad_ids))  # -1 if the model was not trained on the ad
    if embedding_row >= 0:
        print(f"Model {model.version} has a trained vector for it, so the night publishes none:")
        print_table(["vector"], [[model.core.ad_vectors[embedding_row].tolist()]])
    elif ad["status"] == "old":
        print(f"It crossed the threshold after model {model.version} was trained, so it still gets a vector.")
    _print_history(night, ad_id)
    explain_day(night, ad_id)


def _attention_weights(night: Night, model: LoadedModel, ids: list[str]) -> list[float | None]:
    """Return the generator's attention on the ad and on each neighbor, or all None if it uses no attention."""
    ads = model.ads(night, pa.array(ids))
    own_row = torch.tensor([0])  # the ad is the first of `ids`, and its neighbors follow
    weights = model.core.attention(ads, own_row)
    return [None] * len(ids) if weights is None else weights[0, : len(ids)].tolist()


def _print_history(night: Night, ad_id: str) -> None:
    """Print the ad's latest published vectors up to the night, each with its distance from the one before."""
    wanted = (pc.field("ad_id") == ad_id) & (pc.field("ds") <= night.ds)
    published = FeatureStore(night.warehouse).dataset().to_table(filter=wanted).to_pylist()
    rows = []
    previous = None
    for row in sorted(published, key=lambda row: row["ds"]):
        moved: float | str | None = None
        if previous and previous["model_version"] == row["model_version"]:
            moved = float(np.linalg.norm(np.subtract(row["embedding"], previous["embedding"])))
        elif previous:
            moved = "new model"  # two models' embedding spaces cannot be compared
        rows.append([row["ds"], row["source"], row["impressions"], row["model_version"], moved, row["embedding"]])
        previous = row
    if rows:
        print("Its published vectors:")
        print_table(["night", "source", "impressions", "model", "moved by", "vector"], rows[-SHOWN_NIGHTS:])
