"""DuckDB, for joins and sorts outside Spark that may not fit in memory."""

import glob
import tempfile
import uuid
from functools import cache
from pathlib import Path

import duckdb

# DuckDB shares a worker with Spark or torch, and spills what does not fit. A sort needs this much for each thread.
MEGABYTES_PER_THREAD = 384


def connect(spill_folder: str | None = None) -> duckdb.DuckDBPyConnection:
    """Open an in-memory database of its own, whose threads and memory leave room for Spark and torch."""
    threads = _thread_count()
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


def shared_cursor() -> duckdb.DuckDBPyConnection:
    """Return a connection to a database that the whole process shares, which opens far sooner than a new one.

    It is only for queries that create no table or view.
    """
    return _shared_database().cursor()


_shared_database = cache(connect)


@cache
def _thread_count() -> int:
    """Return how many threads fit in a sixth of DuckDB's default memory limit, up to its default thread count.

    DuckDB's defaults respect a container's limits.
    """
    query = "SELECT current_setting('threads'), parse_formatted_bytes(current_setting('memory_limit'))"
    with duckdb.connect() as connection:
        [(cores, memory)] = connection.sql(query).fetchall()
    return max(1, min(cores, memory // 2**20 // 6 // MEGABYTES_PER_THREAD))


def read_parquet(connection: duckdb.DuckDBPyConnection, *paths: str | Path) -> duckdb.DuckDBPyRelation:
    """Open exactly these files: no character of a path is a wildcard, and no folder's name becomes a column."""
    return connection.read_parquet([glob.escape(str(path)) for path in paths], hive_partitioning=False)


def quoted(name: str) -> str:
    """Return the name as a quoted SQL identifier."""
    return '"' + name.replace('"', '""') + '"'
