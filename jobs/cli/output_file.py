"""Writing a table in the format that a file's name says."""

import glob
from pathlib import Path

from gme_pipeline.jobs.errors import PipelineError
from gme_pipeline.jobs.warehouse import duck

FORMATS = {".csv": "csv", ".tsv": "csv, DELIMITER '\t'", ".json": "json", ".jsonl": "json", ".ndjson": "json"}
COMPRESSIONS = {".gz": "gzip", ".zst": "zstd"}
NOT_WRITTEN = (".arrow", ".avro", ".bz2", ".feather", ".lz4", ".orc", ".txt", ".xls", ".xlsx", ".xz", ".zip")


def text_format(output: Path) -> str | None:
    """As options of DuckDB's COPY. None for parquet, which is also what a name that says nothing gets."""
    name = Path(output.name.lower())
    compression = COMPRESSIONS.get(name.suffix)
    suffix = Path(name.stem).suffix if compression else name.suffix
    if suffix in NOT_WRITTEN:
        raise PipelineError(f"A {suffix} file cannot be written. End --output in .parquet, {', '.join(FORMATS)}.")
    return f"FORMAT {FORMATS[suffix]}, COMPRESSION {compression or 'uncompressed'}" if suffix in FORMATS else None


def converted(parquet: Path, options: str) -> Path:
    """A file beside it, with the same rows in the same order."""
    text = parquet.with_suffix(".text")
    with duck.connect() as connection:
        connection.read_parquet(glob.escape(str(parquet)), hive_partitioning=False).create_view("rows")
        connection.execute(f"COPY rows TO ? ({options})", [str(text)])
    return text
