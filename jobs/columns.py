"""Matrices and ragged arrays as Arrow columns."""

import numpy as np
import pyarrow as pa


def list_column(matrix: np.ndarray) -> pa.Array:
    """Return a column with one list for each row of the matrix."""
    return pa.ListArray.from_arrays(np.arange(len(matrix) + 1, dtype=np.int32) * matrix.shape[1], matrix.ravel())


def ragged_column(lengths: np.ndarray, values: np.ndarray | pa.Array) -> pa.Array:
    """Return a column that cuts the values into lists of these lengths."""
    return pa.ListArray.from_arrays(np.append(0, lengths.cumsum()).astype(np.int32), values)
