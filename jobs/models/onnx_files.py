"""The ranker and the generator as ONNX files, each of which names its model."""

import logging
import warnings
from pathlib import Path
from typing import Any, cast

import torch
from torch import Tensor, nn

from gme_core import Neighborhood
from gme_core.embeddings import FieldEmbeddings
from gme_pipeline.jobs.models.loaded import LoadedModel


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


class Generated(nn.Module):
    """For an ad without neighbors."""

    def __init__(self, model: LoadedModel) -> None:
        super().__init__()
        self.ranker, self.generator = Probability(model).ranker, model.core.generator

    def forward(self, attributes: Tensor, content: Tensor | None = None) -> Tensor:
        z, absent = self.ranker.embed_attributes(attributes), attributes.new_full((attributes.shape[0], 1), -1).long()
        codes, z = (each[:, None].expand(-1, 2, -1) for each in (attributes, z))
        p = self.ranker.ad_vectors[0].expand(attributes.shape[0], 1, -1)
        return self.generator(Neighborhood(absent[:, 0] + 1, codes, z, absent >= 0, absent, p, content))


def write_onnx(model: LoadedModel, folder: Path) -> None:
    """It rebuilds the model's embedding layers, so the model is not for further use."""
    layout = model.core.layout
    attributes, context, content = (
        sum(x.width for x in fields) for fields in (layout.attributes, layout.context, layout.content)
    )
    codes = {
        name: torch.ones(2, width, dtype=torch.int32)
        for name, width in (("attributes", attributes), ("context", context))
    }
    vector = torch.zeros(2, model.core.ad_vectors.shape[1])
    _write(model, Probability(model), {"ad_vector": vector, **codes}, "probability", folder / "ranker.onnx")
    if (attributes or content) and model.core.generator_name != "rnd-emb":  # whose draws ONNX cannot repeat
        inputs = {"attributes": codes["attributes"]} | ({"content": torch.zeros(2, content)} if content else {})
        _write(model, Generated(model), inputs, "ad_vector", folder / "generator.onnx")


def _write(model: LoadedModel, module: nn.Module, inputs: dict[str, Tensor], output: str, path: Path) -> None:
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", "`isinstance|.*axis name")  # the exporter's own affairs
    shapes = [{0: "rows"}] * len(inputs)
    program = torch.onnx.export(
        module.eval(),
        (*inputs.values(),),
        input_names=[*inputs],
        output_names=[output],
        dynamic_shapes=shapes,
        verbose=False,
    )
    assert program
    program.model.metadata_props["model_version"] = model.version
    is_large = sum(each.nbytes for each in model.core.weights().values()) > 2**30  # one ONNX file stops at 2 GB
    program.save(path, external_data=is_large)
