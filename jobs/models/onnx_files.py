"""The ranker and the generator as ONNX files, each of which has its model's version in its metadata."""

import logging
import warnings
from pathlib import Path
from typing import Any, cast

import torch
from torch import Tensor, nn

from gme_core import Neighborhood
from gme_core.data import total_width
from gme_core.embeddings import FieldEmbeddings
from gme_pipeline.jobs.models.loaded import LoadedModel


class Lookup(nn.Module):
    """`FieldEmbeddings` as a gather and a product. ONNX has no bag of embeddings, short of a loop over rows."""

    def __init__(self, embeddings: FieldEmbeddings) -> None:
        super().__init__()
        self.embeddings = embeddings
        # This matrix of 0 and 1, [fields, columns of codes], sums the embeddings of each field's columns.
        self.columns_of_field = (torch.arange(embeddings.field_count)[:, None] == embeddings.fields).float()

    def forward(self, codes: Tensor) -> Tensor:
        return self.columns_of_field @ self.embeddings.table[codes + self.embeddings.offsets]


class Probability(nn.Module):
    """The ranker as a module that returns click probabilities. It replaces the model's embedding layers."""

    def __init__(self, model: LoadedModel) -> None:
        super().__init__()
        self.ranker = cast(Any, model.core.ranker)
        for name, layer in list(self.ranker.cpu().named_children()):
            if isinstance(layer, FieldEmbeddings):
                setattr(self.ranker, name, Lookup(layer))

    def forward(self, ad_vector: Tensor, attributes: Tensor, context: Tensor) -> Tensor:
        return self.ranker.logits(ad_vector, attributes, context).sigmoid()


class Generated(nn.Module):
    """The generator as a module that returns the vector of an ad without neighbors."""

    def __init__(self, model: LoadedModel) -> None:
        super().__init__()
        self.ranker = Probability(model).ranker
        self.generator = model.core.generator

    def forward(self, attributes: Tensor, content: Tensor | None = None) -> Tensor:
        # The generator needs a neighborhood, so the ad gets a single neighbor, which is masked as absent.
        # That neighbor repeats the ad's attributes, and borrows the first trained vector.
        embeddings = self.ranker.embed_attributes(attributes)
        absent = attributes.new_full((attributes.shape[0], 1), -1).long()
        codes = attributes[:, None].expand(-1, 2, -1)
        embeddings = embeddings[:, None].expand(-1, 2, -1)
        neighbor_vectors = self.ranker.ad_vectors[0].expand(attributes.shape[0], 1, -1)
        neighborhood = Neighborhood(
            ad=absent[:, 0] + 1,  # all 0
            codes=codes,
            z=embeddings,
            present=absent >= 0,  # all false
            slot=absent,
            p=neighbor_vectors,
            content=content,
        )
        return self.generator(neighborhood)


def write_onnx(model: LoadedModel, folder: Path) -> None:
    """Write `ranker.onnx` and, where possible, `generator.onnx`.

    This rebuilds the model's embedding layers, so the model is not for further use.
    """
    layout = model.core.layout
    attribute_width = total_width(layout.attributes)
    context_width = total_width(layout.context)
    content_width = total_width(layout.content)
    # The example inputs have two rows, since the exporter would take a size of 1 for a constant.
    codes = {
        "attributes": torch.ones(2, attribute_width, dtype=torch.int32),
        "context": torch.ones(2, context_width, dtype=torch.int32),
    }
    vector = torch.zeros(2, model.core.ad_vectors.shape[1])
    _export_module(model, Probability(model), {"ad_vector": vector, **codes}, "probability", folder / "ranker.onnx")
    # The generator `rnd-emb` makes random vectors, which ONNX cannot reproduce.
    if (attribute_width or content_width) and model.core.generator_name != "rnd-emb":
        inputs = {"attributes": codes["attributes"]}
        if content_width:
            inputs["content"] = torch.zeros(2, content_width)
        _export_module(model, Generated(model), inputs, "ad_vector", folder / "generator.onnx")


def _export_module(model: LoadedModel, module: nn.Module, inputs: dict[str, Tensor], output: str, path: Path) -> None:
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", "`isinstance|.*axis name")  # these concern only the exporter's internals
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
    is_large = sum(tensor.nbytes for tensor in model.core.weights().values()) > 2**30  # one ONNX file stops at 2 GB
    program.save(path, external_data=is_large)
