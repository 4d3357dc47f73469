"""Giving freed memory back to the operating system."""

import pyarrow as pa


def release_memory() -> None:
    """Return what Arrow, NumPy and PyTorch have freed, so that the next stage's memory is not added to it.

    The allocator keeps each thread's freed memory for that thread, and each stage works in other threads.
    """
    pa.default_memory_pool().release_unused()
    pa.system_memory_pool().release_unused()  # the C library's heap
