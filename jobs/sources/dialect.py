"""Detection of a file's dialect (its format, columns, delimiter and so on) from its first bytes."""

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
from gme_pipeline.jobs.sources.compression import AVRO, ORC, PARQUET, decompress, open_raw
from gme_pipeline.jobs.sources.normal_form import normalize
from gme_pipeline.jobs.warehouse import duck
from gme_pipeline.schemas.sources import Source

HEAD_BYTES = 256 * 1024
LONGEST_LINE = 20_000_000  # in characters
MOST_TITLE_LINES = 50  # the header is looked for among this many lines, since a report may have a title above it
WIDEST_HEADER_LINES = 8  # if no line has a known name, the header is the widest of this many lines
JSON_START = re.compile(r'\s*(\[\s*)?\{\s*"')
JSON_NAME = re.compile(r"\.(json|jsonl|ndjson)(\.gz)?$", re.IGNORECASE)
# A point or comma that cannot be a thousands separator. The first group captures one that is not followed by exactly
# three digits, as in `1,5`. The second captures one after a lone zero or four digits, as in `0,125`, or after a group
# of thousands.
DECIMAL_MARK = re.compile(r"\d([.,])(?:\d{1,2}|\d{4,})$|(?:^-?0|\d{4}|[.,]\d{3}(?=[.,]\d{1,2}$))([.,])\d+$")


@dataclass(frozen=True)
class Dialect:
    """How to read a file. Files with equal dialects are read together."""

    format: Literal["parquet", "orc", "avro", "json", "csv"]
    columns: tuple[str, ...]
    folder_keys: tuple[str, ...]  # Hive-style `key=value` folders
    schema: pa.Schema | None = None
    stored_types: tuple[str, ...] = ()  # parquet's physical types, which Spark tells apart where Arrow does not
    delimiter: str = ","
    escape: str = '"'  # the character that escapes a quote inside a quoted field
    top_rows: tuple[tuple[str, ...], ...] = ()  # titles and the header, which are not data
    decimal: str | None = None  # the decimal mark, if it is known
    line_end: str = "\n"  # a CR before it is trailing white space, so one file may mix LF and CRLF
    encoding: str = "utf-8"  # of the file that Spark reads
    is_copy: bool = False  # whether Spark reads a link or a transcoded copy instead of the file itself


def fold_name(name: str) -> str:
    """Return a column's name in the form in which names are compared: normalized, trimmed and case-folded."""
    return normalize(name, whole_numbers=False).strip().casefold()


def dialect_of(
    path: str, source: Source, expected: Sequence[str] = (), numbers: Collection[str] = ()
) -> Dialect | None:
    """Detect the file's dialect, or return None if it has only blank lines.

    A CSV file's header is the first row that holds the most of the column names in `expected`. Its decimal mark is
    inferred from the columns in `numbers`.
    """
    folder_keys = tuple(folder.partition("=")[0] for folder in Path(path).parent.parts if "=" in folder)
    with decompress(path) as stream:
        head = stream.read(HEAD_BYTES)
        if head.startswith(PARQUET) or path.lower().endswith(".parquet"):
            parquet_schema = pq.read_metadata(open_raw(path)).schema
            schema = parquet_schema.to_arrow_schema().remove_metadata()
            types = tuple(column.physical_type for column in parquet_schema)
            return Dialect("parquet", tuple(schema.names), folder_keys, schema, types, decimal=source.decimal)
        # A text file may begin with the letters ORC too, but has no zero byte.
        if head.startswith(ORC) and (b"\0" in head or path.lower().endswith(".orc")):
            schema = orc.ORCFile(open_raw(path)).schema.remove_metadata()
            return Dialect("orc", tuple(schema.names), folder_keys, schema, decimal=source.decimal)
    if head.startswith(AVRO):
        schema = avro_schema(path)
        return Dialect("avro", tuple(schema.names), folder_keys, schema, decimal=source.decimal)
    text = head.decode(source.encoding, errors="replace").removeprefix("\ufeff")  # the byte-order mark
    if "\0" in text[:1000]:
        raise PipelineError(f"{path} is not {source.encoding} text. If it is text, set `encoding` (utf-16, say).")
    lines = io.StringIO(text, newline=None).readlines()
    if len(head) == HEAD_BYTES:
        lines = lines[:-1]  # the last line may be cut short
    if not text.strip():
        return None
    if JSON_START.match(text) or JSON_NAME.search(path):
        return Dialect("json", _first_json_keys(lines), folder_keys, decimal=source.decimal)
    dialect = _csv_dialect(lines, source, expected, numbers, folder_keys)
    return replace(dialect, line_end="\n" if "\n" in text else "\r")


def _first_json_keys(lines: list[str]) -> tuple[str, ...]:
    for line in lines:
        with suppress(ValueError, AttributeError, RecursionError):
            return tuple(sorted(json.loads(line).keys()))
    return ()


def _csv_dialect(
    lines: list[str], source: Source, expected: Sequence[str], numbers: Collection[str], folder_keys: tuple[str, ...]
) -> Dialect:
    if source.columns:  # the file has no header
        delimiter = source.delimiter or _sniff_delimiter("".join(lines))
        top_rows = []
        columns = tuple(source.columns)
        body = lines
    else:
        header_line = _header_line(lines, source, expected)
        delimiter = source.delimiter or _sniff_delimiter("".join(lines[header_line : header_line + 1]))
        top_rows = _parse_rows(lines[: header_line + 1], delimiter)
        columns = top_rows[-1] if top_rows else ()
        body = lines[header_line + 1 :] if top_rows else lines[header_line:]
    # Some tools end each row with the delimiter, but not the header, or the other way round.
    # A row's shape is its number of fields, and whether the last one is empty.
    shapes = {(len(row), not row[-1]) for row in _parse_rows(body[:MOST_TITLE_LINES], delimiter)}
    if shapes == {(len(columns) + 1, True)}:
        columns += ("",)
    elif columns[-1:] == ("",) and {width for width, _ in shapes} == {len(columns) - 1}:
        columns = columns[:-1]
    number_positions = [position for position, name in enumerate(columns) if fold_name(name) in map(fold_name, numbers)]
    rows = _parse_rows(body, delimiter) if number_positions else []
    number_texts = (row[position] for row in rows for position in number_positions if position < len(row))
    decimal = source.decimal or decimal_mark(number_texts)
    return Dialect("csv", columns, folder_keys, delimiter=delimiter, top_rows=tuple(top_rows), decimal=decimal)


def _header_line(lines: list[str], source: Source, expected: Sequence[str]) -> int:
    """Return the index of the first line with the most names of `expected`, or else of the widest of the top lines."""

    def fields_of(line: str) -> tuple[str, ...]:
        return next(iter(_parse_rows([line], source.delimiter or _sniff_delimiter(line))), ())

    wanted = {*map(fold_name, expected)}
    best_index = None
    most_matches = 0
    candidates = [(index, line) for index, line in enumerate(lines[:MOST_TITLE_LINES]) if line.strip()]
    for index, line in candidates:
        # Splitting a line is slow, so a substring search first rules out the lines that cannot win.
        if sum(name in line.casefold() for name in wanted) <= most_matches:
            continue
        matches = len(wanted & {*map(fold_name, fields_of(line))})
        if matches > most_matches:
            best_index = index
            most_matches = matches
    if best_index is not None:
        return best_index
    filled_fields = {index: sum(map(bool, fields_of(line))) for index, line in candidates[:WIDEST_HEADER_LINES]}
    return max(filled_fields, key=lambda index: filled_fields[index], default=0)


def _parse_rows(lines: list[str], delimiter: str) -> list[tuple[str, ...]]:
    if len(delimiter) > 1:  # the `csv` module takes only one character, so it gets the ASCII unit separator
        lines = [line.replace(delimiter, "\x1f") for line in lines]
        delimiter = "\x1f"
    csv.field_size_limit(LONGEST_LINE)
    rows = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    return [tuple(cell.strip() for cell in row) for row in rows if row]


@cache
def _sniff_delimiter(text: str) -> str:
    """Return the delimiter that DuckDB detects in the text."""
    with tempfile.NamedTemporaryFile("w", encoding="utf-8") as sample, duck.connect() as connection:
        sample.write(text)
        sample.flush()
        query = "SELECT Delimiter FROM sniff_csv(?, all_varchar = true, ignore_errors = true)"
        try:
            return connection.execute(query, [sample.name]).fetchall()[0][0]
        except duckdb.InvalidInputException:
            return ","  # not a table: the check of its columns will say so


def decimal_mark(values: Iterable[str]) -> str | None:
    """Return the decimal mark that these numbers use, or None if they show neither mark or both."""
    marks = {match[1] or match[2] for match in map(DECIMAL_MARK.search, values) if match}
    return marks.pop() if len(marks) == 1 else None
