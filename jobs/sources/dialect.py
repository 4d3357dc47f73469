"""What a file's first bytes say about how to read it."""

import csv
import io
import json
import re
import tempfile
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Literal

import duckdb
import pyarrow as pa
import pyarrow.parquet as pq
from pyarrow import orc

from gme_pipeline.jobs.errors import PipelineError
from gme_pipeline.jobs.sources.avro import avro_schema
from gme_pipeline.jobs.sources.compression import AVRO, ORC, PARQUET, decompress, open_decompressed
from gme_pipeline.jobs.sources.normal_form import normalize
from gme_pipeline.jobs.warehouse import duck
from gme_pipeline.schemas.sources import Source

HEAD_BYTES = 256 * 1024
LONGEST_LINE = 20_000_000  # in characters
MOST_TITLE_LINES = 50
JSON_START = re.compile(r'\s*(\[\s*)?\{\s*"')
JSON_NAME = re.compile(r"\.(json|jsonl|ndjson)(\.gz)?$", re.IGNORECASE)
# A mark that cannot be a thousands separator: not followed by three digits, or after a zero or long number.
DECIMAL_MARK = re.compile(r"\d([.,])(?:\d{1,2}|\d{4,})$|(?:^-?0|\d{4}|[.,]\d{3}(?=[.,]\d{1,2}$))([.,])\d+$")


@dataclass(frozen=True)
class Dialect:
    """Files with equal dialects are read together."""

    format: Literal["parquet", "orc", "avro", "json", "csv"]
    columns: tuple[str, ...]
    folder_keys: tuple[str, ...]  # Hive-style `key=value` folders
    schema: pa.Schema | None = None
    stored_types: tuple[str, ...] = ()  # which Spark tells apart where Arrow does not
    delimiter: str = ","
    escape: str = '"'
    top_rows: tuple[tuple[str, ...], ...] = ()  # titles and the header, which are not data
    decimal: str | None = None
    line_end: str = "\n"  # a CR before it is trailing white space, so one file may mix both kinds
    encoding: str = "utf-8"  # of what Spark reads
    stands_in: bool = False


def plain(name: str) -> str:
    return normalize(name, whole_numbers=False).strip().casefold()


def dialect_of(path: str, source: Source, anchor: Sequence[str] = (), numbers: Collection[str] = ()) -> Dialect | None:
    """The header is the first row with the most of the columns `anchor`. None for a file of blank lines."""
    keys = tuple(part.partition("=")[0] for part in Path(path).parent.parts if "=" in part)
    with decompress(path) as stream:
        head = stream.read(HEAD_BYTES)
        if head.startswith(PARQUET) or path.lower().endswith(".parquet"):
            stored = pq.read_metadata(open_decompressed(path)).schema
            schema, types = stored.to_arrow_schema().remove_metadata(), tuple(each.physical_type for each in stored)
            return Dialect("parquet", tuple(schema.names), keys, schema, types, decimal=source.decimal)
        if head.startswith(ORC) and (b"\0" in head or path.lower().endswith(".orc")):
            schema = orc.ORCFile(open_decompressed(path)).schema.remove_metadata()
            return Dialect("orc", tuple(schema.names), keys, schema, decimal=source.decimal)
    if head.startswith(AVRO):
        schema = avro_schema(path)
        return Dialect("avro", tuple(schema.names), keys, schema, decimal=source.decimal)
    text = head.decode(source.encoding, errors="replace").removeprefix("\ufeff")
    if "\0" in text[:1000]:
        raise PipelineError(f"{path} is not {source.encoding} text. If it is text, set `encoding` (utf-16, say).")
    lines = io.StringIO(text, newline=None).readlines()[: -1 if len(head) == HEAD_BYTES else None]
    if not text.strip():
        return None
    if JSON_START.match(text) or JSON_NAME.search(path):
        return Dialect("json", _first_keys(lines), keys, decimal=source.decimal)
    return replace(_csv_dialect(lines, source, anchor, numbers, keys), line_end="\n" if "\n" in text else "\r")


def _first_keys(lines: list[str]) -> tuple[str, ...]:
    for line in lines:
        with suppress(ValueError, AttributeError, RecursionError):
            return tuple(sorted(json.loads(line).keys()))
    return ()


def _csv_dialect(
    lines: list[str], source: Source, anchor: Sequence[str], numbers: Collection[str], keys: tuple[str, ...]
) -> Dialect:
    start = 0 if source.columns else _header_line(lines, source, anchor)
    delimiter = source.delimiter or _sniff("".join(lines if source.columns else lines[start : start + 1]))
    top = [] if source.columns else _rows(lines[: start + 1], delimiter)
    columns = tuple(source.columns or (top[-1] if top else ()))
    body = lines[start + bool(top) :]
    # Some tools end each row with the delimiter, but not the header, or the other way round.
    shapes = {(len(row), not row[-1]) for row in _rows(body[:MOST_TITLE_LINES], delimiter)}
    if shapes == {(len(columns) + 1, True)}:
        columns += ("",)
    elif columns[-1:] == ("",) and {width for width, _ in shapes} == {len(columns) - 1}:
        columns = columns[:-1]
    positions = [at for at, name in enumerate(columns) if plain(name) in map(plain, numbers)]
    rows = _rows(body, delimiter) if positions else []
    decimal = source.decimal or decimal_mark(row[at] for row in rows for at in positions if at < len(row))
    return Dialect("csv", columns, keys, delimiter=delimiter, top_rows=tuple(top), decimal=decimal)


def _header_line(lines: list[str], source: Source, anchor: Sequence[str]) -> int:
    def cells(line: str) -> tuple[str, ...]:
        return next(iter(_rows([line], source.delimiter or _sniff(line))), ())

    wanted, best, most = {*map(plain, anchor)}, None, 0
    candidates = [(at, line) for at, line in enumerate(lines[:MOST_TITLE_LINES]) if line.strip()]
    for at, line in candidates:
        could_win = sum(name in line.casefold() for name in wanted) > most
        if could_win and (held := len(wanted & {*map(plain, cells(line))})) > most:
            best, most = at, held
    if best is not None:
        return best
    widths = [(sum(map(bool, cells(line))), at) for at, line in candidates[:8]]
    return max(widths, key=lambda pair: pair[0], default=(0, 0))[1]


def _rows(lines: list[str], delimiter: str) -> list[tuple[str, ...]]:
    if len(delimiter) > 1:
        lines, delimiter = [line.replace(delimiter, "\x1f") for line in lines], "\x1f"
    csv.field_size_limit(LONGEST_LINE)
    rows = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    return [tuple(cell.strip() for cell in row) for row in rows if row]


@cache
def _sniff(text: str) -> str:
    """The delimiter."""
    with tempfile.NamedTemporaryFile("w", encoding="utf-8") as sample, duck.connect() as connection:
        sample.write(text)
        sample.flush()
        query = "SELECT Delimiter FROM sniff_csv(?, all_varchar = true, ignore_errors = true)"
        try:
            return connection.execute(query, [sample.name]).fetchall()[0][0]
        except duckdb.InvalidInputException:
            return ","  # not a table: the check of its columns will say so


def decimal_mark(values: Iterable[str]) -> str | None:
    marks = {found[1] or found[2] for value in values if (found := DECIMAL_MARK.search(value))}
    return marks.pop() if len(marks) == 1 else None
