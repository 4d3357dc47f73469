"""What a file's first bytes say about how to read it."""

import csv
import io
import json
import os
import re
import tempfile
from collections.abc import Collection, Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Literal

import duckdb
import pyarrow as pa
import pyarrow.parquet as pq

from gme_pipeline.jobs.errors import PipelineError
from gme_pipeline.jobs.warehouse import duck
from gme_pipeline.schemas.sources import Source

HEAD_BYTES = 256 * 1024
MOST_TITLE_LINES = 50
# A mark that cannot be a thousands separator: not followed by three digits, or after a zero or long number.
DECIMAL_MARK = re.compile(r"\d([.,])(?:\d{1,2}|\d{4,})$|(?:^-?0|\d{4}|[.,]\d{3}(?=[.,]\d{1,2}$))([.,])\d+$")


@dataclass(frozen=True)
class Dialect:
    """Files with equal dialects are read together."""

    format: Literal["parquet", "json", "csv"]
    columns: tuple[str, ...]
    folder_keys: tuple[str, ...]  # Hive-style `key=value` folders
    schema: pa.Schema | None = None
    delimiter: str = ","
    escape: str = '"'
    top_rows: tuple[tuple[str, ...], ...] = ()  # titles and the header, which are not data
    decimal: str | None = None
    line_end: str = "\n"  # a CR before it is trailing white space, so one file may mix both kinds


def plain(name: str) -> str:
    return name.strip().casefold()


def dialect_of(path: str, source: Source, anchor: str | None, numbers: Collection[str] = ()) -> Dialect | None:
    """The header is the first row that has the column `anchor`. None for a file of blank lines."""
    keys = tuple(part.partition("=")[0] for part in Path(path).parent.parts if "=" in part)
    suffix = Path(path.lower().removesuffix(".gz")).suffix
    try:
        with pa.input_stream(path) as stream:
            head = stream.read(HEAD_BYTES)
        if head.startswith(b"PAR1") or suffix == ".parquet":
            schema = pq.read_schema(path).remove_metadata()
            return Dialect("parquet", tuple(schema.names), keys, schema, decimal=source.decimal)
    except (OSError, pa.ArrowException) as error:
        # Arrow reports bad content as an OSError too, but without a number. The system's own may pass, so are retried.
        if (number := getattr(error, "errno", None)) and not isinstance(error, PermissionError):
            raise OSError(number, os.strerror(number), path) from error
        raise PipelineError(f"{path} cannot be read: {error}") from None
    text = head.decode(source.encoding, errors="replace").removeprefix("\ufeff")
    if "\0" in text[:1000]:
        raise PipelineError(
            f"{path} is not {source.encoding} text. If it is text, set `encoding` (utf-16, say). "
            "A spreadsheet or zip file must be saved as CSV first."
        )
    lines = io.StringIO(text, newline=None).readlines()[: -1 if len(head) == HEAD_BYTES else None]
    if not text.strip():
        return None
    if suffix in (".json", ".jsonl", ".ndjson"):
        if text.lstrip().startswith("["):
            raise PipelineError(f"{path} is one JSON array. Save it as JSON Lines, with an object on each line.")
        return Dialect("json", _first_keys(lines), keys, decimal=source.decimal)
    return replace(_csv_dialect(lines, source, anchor, numbers, keys), line_end="\n" if "\n" in text else "\r")


def _first_keys(lines: list[str]) -> tuple[str, ...]:
    for line in lines:
        with suppress(ValueError, AttributeError):
            return tuple(sorted(json.loads(line).keys()))
    return ()


def _csv_dialect(
    lines: list[str], source: Source, anchor: str | None, numbers: Collection[str], keys: tuple[str, ...]
) -> Dialect:
    start = 0 if source.columns else _header_line(lines, source, anchor)
    body = "".join(lines[start:])
    delimiter = source.delimiter or _sniff(body if source.columns else "".join(lines[start : start + 1]))[0]
    escape = "\\" if '\\"' in body and _sniff(body)[1] == "\\" else '"'
    top = [] if source.columns else _rows(lines[: start + 1], delimiter)
    columns = tuple(source.columns or (top[-1] if top else ()))
    positions = [at for at, name in enumerate(columns) if plain(name) in map(plain, numbers)]
    rows = _rows(lines[start:], delimiter) if positions else []
    decimal = source.decimal or _decimal_mark(row[at] for row in rows for at in positions if at < len(row))
    return Dialect("csv", columns, keys, None, delimiter, escape, tuple(top), decimal)


def _header_line(lines: list[str], source: Source, anchor: str | None) -> int:
    def cells(line: str) -> tuple[str, ...]:
        return next(iter(_rows([line], source.delimiter or _sniff(line)[0])), ())

    candidates = [(at, line) for at, line in enumerate(lines[:MOST_TITLE_LINES]) if line.strip()]
    for at, line in candidates:
        if anchor and plain(anchor) in line.casefold() and plain(anchor) in map(plain, cells(line)):
            return at
    widths = [(sum(map(bool, cells(line))), at) for at, line in candidates[:8]]
    return max(widths, key=lambda pair: pair[0], default=(0, 0))[1]


def _rows(lines: list[str], delimiter: str) -> list[tuple[str, ...]]:
    if len(delimiter) > 1:
        lines, delimiter = [line.replace(delimiter, "\x1f") for line in lines], "\x1f"
    csv.field_size_limit(HEAD_BYTES)
    rows = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    return [tuple(cell.strip() for cell in row) for row in rows if row]


@cache
def _sniff(text: str) -> tuple[str, str]:
    """The delimiter and the escape character."""
    with tempfile.NamedTemporaryFile("w", encoding="utf-8") as sample, duck.connect() as connection:
        sample.write(text)
        sample.flush()
        query = "SELECT Delimiter, Escape FROM sniff_csv(?, all_varchar = true, ignore_errors = true)"
        try:
            return connection.execute(query, [sample.name]).fetchall()[0]
        except duckdb.InvalidInputException:
            return ",", '"'  # not a table: the check of its columns will say so


def _decimal_mark(values: Iterable[str]) -> str | None:
    marks = {found[1] or found[2] for value in values if (found := DECIMAL_MARK.search(value))}
    return marks.pop() if len(marks) == 1 else None
