"""`gme export`: a night's ranker for use without this package."""

import json
import logging
import tempfile
import warnings
from importlib.resources import files
from importlib.util import find_spec
from pathlib import Path
from typing import Any, cast

import pyarrow.parquet as pq
import torch
from torch import Tensor, nn

from gme_core.embeddings import FieldEmbeddings
from gme_pipeline.jobs.errors import PipelineError
from gme_pipeline.jobs.models.loaded import LoadedModel, served_vectors
from gme_pipeline.jobs.models.tensors import attributes_of
from gme_pipeline.jobs.runtime.night import Night
from gme_pipeline.schemas.sources import Feature
from gme_pipeline.schemas.tables import USERS

INPUTS = ("ad_vector", "attributes", "context")


class Lookup(nn.Module):
    """`FieldEmbeddings` as a gather and a product. ONNX has no bag of embeddings, short of a loop over rows."""

    def __init__(self, embeddings: FieldEmbeddings) -> None:
        super().__init__()
        self.embeddings = embeddings
        self.columns_of_field = (torch.arange(embeddings.field_count)[:, None] == embeddings.fields).float()

    def forward(self, codes: Tensor) -> Tensor:
        return self.columns_of_field @ self.embeddings.table[codes + self.embeddings.offsets]


class Probability(nn.Module):
    def __init__(self, model: LoadedModel) -> None:
        super().__init__()
        self.ranker = cast(Any, model.core.ranker)
        for name, part in list(self.ranker.cpu().named_children()):
            if isinstance(part, FieldEmbeddings):
                setattr(self.ranker, name, Lookup(part))

    def forward(self, ad_vector: Tensor, attributes: Tensor, context: Tensor) -> Tensor:
        return self.ranker.logits(ad_vector, attributes, context).sigmoid()


def export_night(night: Night, out: Path) -> None:
    settings = night.settings
    if settings.model.ranker:
        raise PipelineError("The ranker is your own (model.ranker), so there is none to export.")
    if not find_spec("onnxscript"):
        raise PipelineError("Exporting needs the onnx extra: pip install onnx onnxscript.")
    if any(out.glob("*")):
        raise PipelineError(f"{out} is not empty. Give --out a new or empty folder.")
    model, ads = served_vectors(night)
    codes = attributes_of(night, model.vocabulary, ads["ad_id"].combine_chunks())
    out.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=out.absolute().parent, prefix=".gme-") as scratch:
        (folder := Path(scratch) / "export").mkdir()
        _write_onnx(model, folder / "ranker.onnx")
        pq.write_table(ads.append_column("attributes", [list(codes.numpy())]), folder / "ads.parquet")
        pq.write_table(model.vocabulary.to_table(), folder / "vocabulary.parquet")
        if settings.users:
            users = night.read(USERS.with_fields(settings.user_features))
            pq.write_table(users.rename_columns({"_id": settings.users.id}), folder / "users.parquet")
        (folder / "encoding.json").write_text(json.dumps(_encoding(night, model), indent=2))
        (folder / "README.md").write_text(files("gme_pipeline.jobs.cli").joinpath("export.md").read_text())
        folder.replace(out)
    print(f"Wrote model {model.version} and {len(ads):,} vectors of night {night.ds} to {out}. See its README.md.")


def _write_onnx(model: LoadedModel, path: Path) -> None:
    widths = [sum(each.width for each in model.vocabulary.fields(role)) for role in ("attribute", "context")]
    codes = [torch.ones(2, width, dtype=torch.int32) for width in widths]
    is_large = sum(each.nbytes for each in model.core.weights().values()) > 2**30  # one ONNX file stops at 2 GB
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", "`isinstance|.*axis name")  # the exporter's own affairs
    torch.onnx.export(
        Probability(model).eval(),
        (torch.zeros(2, model.core.ad_vectors.shape[1]), *codes),
        path,
        input_names=INPUTS,
        output_names=["probability"],
        dynamic_shapes=[{0: "rows"}] * len(INPUTS),
        external_data=is_large,
        verbose=False,
    )


def _encoding(night: Night, model: LoadedModel) -> dict[str, object]:
    described: dict[str, object] = {"ds": night.ds, "model_version": model.version}
    for name, role, features in (
        ("attributes", "attribute", night.settings.ads.attributes),
        ("context", "context", night.settings.context_features),
    ):
        described[name] = [
            {"field": each.name, "type": each.type, "width": each.width}
            | (_origin(features[each.name]) if each.name in features else {})
            for each in model.vocabulary.codings
            if each.role == role
        ]
    return described


def _origin(feature: Feature) -> dict[str, object]:
    wanted = {"column", "sql", "separator"} if feature.type == "list" else {"column", "sql"}
    return feature.model_dump(include=wanted, exclude_none=True)
