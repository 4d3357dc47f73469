"""Writing a command's output: in a scratch folder first, and in the format that the file's name says."""

import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import duckdb

from gme_pipeline.jobs.errors import PipelineError
from gme_pipeline.jobs.warehouse import duck

# By suffix, the format as DuckDB's COPY takes it.
FORMATS = {".csv": "csv", ".tsv": "csv, DELIMITER '\t'", ".json": "json", ".jsonl": "json", ".ndjson": "json"}
COMPRESSIONS = {".gz": "gzip", ".zst": "zstd"}
# Any other unknown suffix gets parquet, but these promise another format.
REFUSED_SUFFIXES = (".arrow", ".avro", ".bz2", ".feather", ".lz4", ".orc", ".txt", ".xls", ".xlsx", ".xz", ".zip")
# A spreadsheet would run a cell that starts like a formula, unless it is a signed number or a sign alone.
FORMULA = r"\s*[=+@-]"
SIGNED_NUMBER = r"\s*[+-][0-9., ]*([eE][+-]?[0-9]+)?%?"


@contextmanager
def scratch_folder_in(folder: Path) -> Iterator[Path]:
    """Yield a temporary folder inside `folder`, from which a finished file moves into place atomically."""
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.absolute(), prefix=".gme-") as name:
        yield Path(name)


def text_format(output: Path) -> str | None:
    """Return the options of DuckDB's COPY for the file's suffix, or None for parquet, which is the default."""
    name = Path(output.name.lower())
    compression = COMPRESSIONS.get(name.suffix)
    suffix = Path(name.stem).suffix if compression else name.suffix
    if suffix in REFUSED_SUFFIXES:
        raise PipelineError(f"A {suffix} file cannot be written. End --output in .parquet, {', '.join(FORMATS)}.")
    return f"FORMAT {FORMATS[suffix]}, COMPRESSION {compression or 'uncompressed'}" if suffix in FORMATS else None


def convert_output(parquet: Path, options: str) -> Path:
    """Write the parquet file's rows, in the same order, to a text file beside it, and return that file."""
    text_file = parquet.with_suffix(".text")
    with duck.connect() as connection:
        rows = duck.read_parquet(connection, parquet)
        if options.startswith("FORMAT csv"):
            rows = _without_formulas(rows)
        rows.create_view("rows")
        connection.execute(f"COPY rows TO ? ({options})", [str(text_file)])
    return text_file


def _without_formulas(rows: duckdb.DuckDBPyRelation) -> duckdb.DuckDBPyRelation:
    """Put an apostrophe before each cell and heading that a spreadsheet would otherwise run as a formula."""
    columns = []
    for position, (name, column_type) in enumerate(zip(rows.columns, rows.types, strict=True), start=1):
        cell = f"#{position}"  # DuckDB's reference to a column by position, so that its name needs no quoting
        if column_type.id in ("varchar", "blob"):
            cell = f"{cell}::VARCHAR"
            is_formula = f"regexp_matches({cell}, '^{FORMULA}') AND NOT regexp_full_match({cell}, '{SIGNED_NUMBER}')"
            cell = f"CASE WHEN {is_formula} THEN chr(39) || {cell} ELSE {cell} END"  # chr(39) is an apostrophe
        is_heading_formula = re.match(FORMULA, name) and not re.fullmatch(SIGNED_NUMBER, name)
        columns.append(duckdb.SQLExpression(cell).alias(f"'{name}" if is_heading_formula else name))
    return rows.select(*columns)
