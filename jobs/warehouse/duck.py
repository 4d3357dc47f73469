"""DuckDB, for joins and sorts outside Spark that may not fit in memory."""

import os
import tempfile
import uuid

import duckdb

# DuckDB shares a worker with Spark or torch, and spills what does not fit. A sort needs this much for each thread.
MEGABYTES_PER_THREAD = 384


def connect(spill_folder: str | None = None) -> duckdb.DuckDBPyConnection:
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") // 2**20
    threads = max(1, min(os.cpu_count() or 1, memory // 8 // MEGABYTES_PER_THREAD))
    connection = duckdb.connect(
        config={
            "autoinstall_known_extensions": False,
            "memory_limit": f"{max(threads, 2) * MEGABYTES_PER_THREAD}MB",
            "threads": threads,
            "temp_directory": spill_folder or f"{tempfile.gettempdir()}/gme-{uuid.uuid4().hex}",
        }
    )
    connection.execute("SET enable_progress_bar = false")
    return connection


def quoted(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'
