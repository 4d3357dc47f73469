"""Arrow's columns as matrices and ragged arrays, and look-ups in them."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc


def list_column(matrix: np.ndarray) -> pa.Array:
    """Return a column with one list for each row of the matrix."""
    offsets = np.arange(len(matrix) + 1, dtype=np.int32) * matrix.shape[1]
    return pa.ListArray.from_arrays(offsets, matrix.ravel())


def ragged_column(lengths: np.ndarray, values: np.ndarray | pa.Array) -> pa.Array:
    """Return a column that cuts the values into lists of these lengths."""
    offsets = np.append(0, lengths.cumsum()).astype(np.int32)
    return pa.ListArray.from_arrays(offsets, values)


def positions_in_groups(groups: np.ndarray) -> np.ndarray:
    """Return each entry's position, from 0, among those of its group. `groups` must be sorted."""
    return np.arange(len(groups)) - np.searchsorted(groups, groups)


def array_of(column: pa.Array | pa.ChunkedArray) -> np.ndarray:
    """Return a writable copy of a column. A column of equally long lists becomes a matrix."""
    if not pa.types.is_list(column.type):
        return np.require(column.to_numpy(zero_copy_only=False), requirements="W")
    values = array_of(pc.list_flatten(column))
    return values.reshape(len(column), len(values) // max(len(column), 1))


def list_matrix(column: pa.Array | pa.ChunkedArray, width: int) -> np.ndarray:
    """Return a column of lists of `width` numbers as a matrix, which may be read-only. It may have no rows."""
    return pc.list_flatten(column).to_numpy(zero_copy_only=False).reshape(len(column), width)


def rows_and_values(column: pa.Array) -> tuple[np.ndarray, pa.Array]:
    """Return the row of each value in a column, and those values. A list gives its entries, and a null row nothing."""
    if pa.types.is_list(column.type):
        return pc.list_parent_indices(column).to_numpy(), column.flatten()
    return pc.indices_nonzero(column.is_valid()).to_numpy().astype(np.int64), column.drop_null()


def indices_in(values: pa.Array | pa.ChunkedArray, among: pa.Array | pa.ChunkedArray) -> np.ndarray:
    """Return the first index of each of the `values` in `among`, or -1 for one that is not there."""
    if len(among) <= 2 * len(values):
        return np.array(pc.index_in(values, among).fill_null(-1), np.int64)
    # Arrow builds a hash table of its second argument, which takes far longer than probing one. So a long `among` is
    # first cut down to the entries that occur in `values`.
    candidates = np.flatnonzero(pc.is_in(among, values))
    candidate_index = pc.index_in(values, among.take(candidates)).fill_null(-1).to_numpy()
    return np.append(candidates, -1)[candidate_index]  # an index of -1 picks the appended -1


def left_join(rows: pa.Table, key: str, table: pa.Table, its_key: str) -> pa.Table:
    """Left-join `table` to `rows`. Unlike Arrow's own join, this keeps the order and takes columns of lists."""
    index = indices_in(rows[key], table[its_key])
    matches = table.drop_columns(its_key).take(pa.array(index, mask=index < 0))
    return pa.table({name: side[name] for side in (rows, matches) for name in side.column_names})
