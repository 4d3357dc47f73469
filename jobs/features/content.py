"""Content vectors, such as a text's or an image's embedding, read from a table's column into a matrix."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from gme_pipeline.jobs.errors import PipelineError


def matrix_of(rows: pa.Table, name: str, width: int) -> NDArray[np.float32]:
    """Return a column of vectors as a matrix of shape [rows, width], with NaN for a row that has no vector."""
    matrix = np.full((len(rows), width), np.nan, np.float32)
    if name not in rows.column_names:
        return matrix
    lengths = pc.list_value_length(rows[name]).unique().drop_null().to_pylist()
    if not lengths:
        return matrix
    other_width = max({*lengths} - {width}, default=0)
    if other_width:
        raise PipelineError(
            f"The model reads '{name}' as {width} numbers, but it has {other_width} now. "
            "Rerun the night with --retrain."
        )
    matrix[rows[name].is_valid().to_numpy()] = pc.list_flatten(rows[name]).to_numpy().reshape(-1, width)
    return matrix
