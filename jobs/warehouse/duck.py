"""DuckDB, for joins and sorts outside Spark that may not fit in memory."""

import tempfile
import uuid

import duckdb


def connect(spill_folder: str | None = None) -> duckdb.DuckDBPyConnection:
    connection = duckdb.connect(
        config={
            "autoinstall_known_extensions": False,
            "memory_limit": "768MB",
            "threads": 2,  # each needs its own share of that memory
            "temp_directory": spill_folder or f"{tempfile.gettempdir()}/gme-{uuid.uuid4().hex}",
        }
    )
    connection.execute("SET enable_progress_bar = false")
    return connection


def quoted(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'
