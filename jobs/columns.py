"""Matrices as Arrow columns."""

import numpy as np
import pyarrow as pa


def list_column(matrix: np.ndarray) -> pa.Array:
    return pa.ListArray.from_arrays(np.arange(len(matrix) + 1, dtype=np.int32) * matrix.shape[1], matrix.ravel())
