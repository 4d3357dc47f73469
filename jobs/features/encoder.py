"""Encoding texts as vectors with a pretrained model."""

from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from gme_pipeline.jobs.columns import list_column
from gme_pipeline.jobs.errors import PipelineError, one_line
from gme_pipeline.schemas import Settings
from gme_pipeline.schemas.sources import text_column_of, vector_column_of


def encode_texts(encoder: str, folder: Path, texts: list[str]) -> pa.Array:
    """Return a vector for each text. `encoder` is a model's name on Hugging Face, or a path relative to `folder`."""
    local_path = folder / encoder
    model = _load_encoder(str(local_path) if local_path.is_dir() else encoder)
    return list_column(model.encode(texts, show_progress_bar=False))


def with_vectors(settings: Settings, ads: pa.Table) -> pa.Table:
    """Return these rows of the catalog with a vector for each encoded attribute of which they have only the text."""
    for name, attribute in settings.ads.attributes.items():
        text_column = text_column_of(name)
        vector_column = vector_column_of(name)
        is_lacking = text_column in ads.column_names and vector_column not in ads.column_names
        if not attribute.encoder or not is_lacking:
            continue
        texts = ads[text_column].unique().drop_null()
        if len(texts):
            vectors = encode_texts(attribute.encoder, settings.folder, texts.to_pylist())
            ads = ads.append_column(vector_column, vectors.take(pc.index_in(ads[text_column], texts)))
    return ads


@cache
def _load_encoder(encoder: str) -> Any:
    if not find_spec("sentence_transformers"):
        raise PipelineError("An `encoder` needs the encoder extra: pip install sentence-transformers.")
    from sentence_transformers import SentenceTransformer

    try:
        return SentenceTransformer(encoder)
    except (OSError, ValueError) as error:
        raise PipelineError(f"The encoder '{encoder}' cannot be loaded: {one_line(error)}") from None
