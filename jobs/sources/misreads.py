"""Checks on parsed rows for signs that their files were misread, as with a wrong encoding or decimal mark."""

import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from urllib.parse import unquote

import pyarrow.parquet as pq
from pyspark.sql import Column, Row
from pyspark.sql import functions as F

from gme_pipeline.jobs.errors import PipelineError
from gme_pipeline.jobs.sources.compression import (
    AVRO,
    ORC,
    PARQUET,
    decompress,
    name_file_in_errors,
    open_raw,
    open_text,
)
from gme_pipeline.jobs.sources.formats import percent_decode
from gme_pipeline.jobs.sources.mapping import ColumnMapping
from gme_pipeline.jobs.warehouse.table_files import AZURE_URI, LOCAL_URI, from_hadoop_uri

# The reader's notes on a row. Each is a text column, with `_` before its name, that is null for most rows.
NOTES = (
    "ambiguity",  # why the file cannot be read without a setting
    "garbled",  # where the row has the character that replaces undecodable bytes
    "doubt",  # why a value may have been misread
)


def misread_aggregates() -> list[Column]:
    """Return the aggregates that pick one example of each of the `NOTES` from a file's rows, for `refuse_misread`."""
    return [F.min(f"_{name}").alias(name) for name in NOTES]


def refuse_misread(mapping: ColumnMapping, by_file: Iterable[Row | dict]) -> list[str]:
    """Raise an error if reading on would be a guess, and otherwise return at most one warning of a lesser doubt.

    Each row of `by_file` holds a file's `_uri` and the columns of `misread_aggregates`.
    """
    garbled = {}
    doubts = []
    for row in by_file:
        path = path_of(row["_uri"])
        if row["ambiguity"]:
            raise PipelineError(f"{path}: {row['ambiguity']} under `{mapping.name}`.")
        if row["garbled"]:
            garbled[path] = row["garbled"]
        if row["doubt"]:
            doubts.append(f"{path}: {row['doubt']} under `{mapping.name}`.")
    for path, place in garbled.items():
        if not _starts_with(path, PARQUET, ORC, AVRO) and not _is_decodable(path, mapping.source.encoding):
            raise PipelineError(
                f"{path}: {place} is not valid {mapping.source.encoding}. "
                f"Set {mapping.name}.encoding to the file's encoding, such as cp1252 or latin-1."
            )
    return sorted(doubts)[:1]


@contextmanager
def name_damaged_file() -> Iterator[None]:
    """Wrap the first pass over a source, so that a damaged parquet file gives an error that names it.

    Arrow reads the file that Spark failed on. If that fails too, the file is damaged. Otherwise Spark's own error is
    raised, since the fault may be transient.
    """
    try:
        yield
    except Exception as error:
        if found := re.search(r"FAILED_READ_FILE.*? file (\w+:/\S+?)\.?\s", str(error)):
            path = path_of(found[1])
            with name_file_in_errors(path):
                if _starts_with(path, PARQUET):
                    for _ in pq.ParquetFile(open_raw(path)).iter_batches():
                        pass
        raise


def path_of(uri: str) -> str:
    """Convert a URI, as Spark reports it, to the file's path or bucket address."""
    return unquote(from_hadoop_uri(uri))


def source_file() -> Column:
    """Return the column `source_file`, which is `path_of` applied to `_uri` in Spark."""
    path = F.regexp_replace(F.regexp_replace("_uri", LOCAL_URI, "/"), AZURE_URI, "az://$1")
    return percent_decode(path).alias("source_file")


def _starts_with(path: str, *magic_bytes: bytes) -> bool:
    with decompress(path) as stream:
        return stream.read(4).startswith(magic_bytes)


def _is_decodable(path: str, encoding: str) -> bool:
    """Return whether the whole file is valid in this encoding.

    Spark puts U+FFFD for bytes that it cannot decode, but a valid file may also hold that character.
    """
    with open_text(path, encoding) as text:
        try:
            while text.read(1 << 20):
                pass
        except UnicodeError:
            return False
    return True
