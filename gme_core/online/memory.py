"""Hides memory latency, which on a large log costs the online model more time than its arithmetic does."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, register_jitable

CACHE_LINE_BYTES = 64


def aligned_zeros(rows: int, columns: int) -> np.ndarray:
    """Return a float64 matrix that starts on a cache line, so that a row of eight numbers lies on one line, not two."""
    matrix_bytes = rows * columns * np.dtype(np.float64).itemsize
    buffer = np.zeros(matrix_bytes + CACHE_LINE_BYTES, np.uint8)
    start = -buffer.ctypes.data % CACHE_LINE_BYTES  # the bytes from the buffer's address to the next cache line
    return buffer[start : start + matrix_bytes].view(np.float64).reshape(rows, columns)


@intrinsic
def _prefetch_address(_: Any, address: types.Integer) -> tuple:
    """Emit LLVM's prefetch instruction, which Numba has no function for."""

    def generate(_: Any, builder: ir.IRBuilder, __: Any, arguments: list[ir.Value]) -> None:
        pointer = builder.inttoptr(arguments[0], cgutils.voidptr_t)
        # The options say that the memory will be read (0), should stay in the nearest cache (3), and holds data (1).
        options = [cgutils.int32_t(option) for option in (0, 3, 1)]
        signature = ir.FunctionType(ir.VoidType(), [pointer.type, *(option.type for option in options)])
        builder.call(builder.module.declare_intrinsic("llvm.prefetch", [pointer.type], signature), [pointer, *options])

    return types.void(address), generate


@register_jitable(forceinline=True, _nrt=False)  # `_nrt=False` turns off Numba's reference counting
def prefetch(array: np.ndarray, row: int) -> None:
    """Ask the processor to start loading a row of the array."""
    address = array.ctypes.data + np.uint64(row) * np.uint64(array.strides[0])
    _prefetch_address(address)  # type: ignore[call-arg]  # Numba itself passes the first argument
