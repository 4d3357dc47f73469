"""Feature values as hashed keys, by which the baselines count and index them."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc


def flatten_lists(column: pa.ChunkedArray) -> tuple[np.ndarray, pa.Array]:
    """Return the row of each value, and the values. A column that holds no lists has one value in each row."""
    values = column.combine_chunks()
    if pa.types.is_list(values.type):
        return pc.list_parent_indices(values).to_numpy(), values.flatten()
    return np.arange(len(values)), values


def hash_column(column: pa.ChunkedArray | pa.Array) -> np.ndarray:
    """Hash each value to a key. A whole list is one key, and numbers that are close share one."""
    if pa.types.is_list(column.type):
        column = pc.binary_join(column, " ")
    if pa.types.is_floating(column.type):
        # arcsinh is like a logarithm that also takes zero and negatives. Away from 0, a bucket spans a factor of 1.65.
        buckets = np.round(2 * np.arcsinh(100 * column.to_numpy(zero_copy_only=False)))
        return pd.util.hash_array(buckets)
    encoded = pa.chunked_array(column).fill_null("").combine_chunks().dictionary_encode()
    return pd.util.hash_array(encoded.dictionary.to_numpy(zero_copy_only=False))[encoded.indices.to_numpy()]


def cross_keys(columns: list[np.ndarray], rows: int) -> np.ndarray:
    """Combine each row's keys from several columns into one key. Without columns, all rows get the same key."""
    # Each column has an odd multiplier of its own, so that (a, b) and (b, a) differ and no bits are lost.
    return sum((keys * np.uint64(2 * index + 1) for index, keys in enumerate(columns)), np.zeros(rows, np.uint64))


class KeyIndex:
    """A numbering of keys from 0. A key gets its number in the call that first sees it, and keeps it."""

    def __init__(self) -> None:
        self.known: dict[int, int] = {}

    def __call__(self, keys: np.ndarray) -> np.ndarray:
        distinct, inverse = np.unique(keys, return_inverse=True)
        return np.array([self.known.setdefault(key, len(self.known)) for key in distinct.tolist()], np.int64)[inverse]
