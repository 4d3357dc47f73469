"""What parsed rows say of how their files were read."""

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
    as_text,
    decompress,
    name_file_in_errors,
    open_decompressed,
)
from gme_pipeline.jobs.sources.formats import decode_bytes
from gme_pipeline.jobs.sources.mapping import Mapping

NOTES = ("ambiguity", "garbled", "doubt")
LOCAL, AZURE = "^file:/+", "^abfss://([^@]+)@[^/]+"  # as Hadoop spells them


def findings() -> list[Column]:
    """Aggregates over a file's rows, for `refuse_misread`."""
    return [F.min(f"_{name}").alias(name) for name in NOTES]


def refuse_misread(mapping: Mapping, by_file: Iterable[Row | dict]) -> list[str]:
    """Takes rows of `_uri` and `findings`. Stops where reading on would be a guess, and returns a lesser doubt."""
    garbled, doubts = {}, []
    for row in by_file:
        path = path_of(row["_uri"])
        if row["ambiguity"]:
            raise PipelineError(f"{path}: {row['ambiguity']} under `{mapping.name}`.")
        if row["garbled"]:
            garbled[path] = row["garbled"]
        if row["doubt"]:
            doubts.append(f"{path}: {row['doubt']} under `{mapping.name}`.")
    for path, place in garbled.items():
        if not _starts_with(path, PARQUET, ORC, AVRO) and not _decodes(path, mapping.source.encoding):
            raise PipelineError(
                f"{path}: {place} is not valid {mapping.source.encoding}. "
                f"Set {mapping.name}.encoding to the file's encoding, such as cp1252 or latin-1."
            )
    return sorted(doubts)[:1]


@contextmanager
def damage_named() -> Iterator[None]:
    """Around the first pass over a source. A parquet file that Arrow cannot read either is not a passing fault."""
    try:
        yield
    except Exception as error:
        if found := re.search(r"FAILED_READ_FILE.*? file (\w+:/\S+?)\.?\s", str(error)):
            with name_file_in_errors(path := path_of(found[1])):
                for _ in pq.ParquetFile(open_decompressed(path)).iter_batches() if _starts_with(path, PARQUET) else ():
                    pass
        raise


def path_of(uri: str) -> str:
    return unquote(re.sub(AZURE, "az://\\1", re.sub(LOCAL, "/", uri)))


def source_file() -> Column:
    """`path_of`, in Spark."""
    return decode_bytes(F.regexp_replace(F.regexp_replace("_uri", LOCAL, "/"), AZURE, "az://$1")).alias("source_file")


def _starts_with(path: str, *marks: bytes) -> bool:
    with decompress(path) as stream:
        return stream.read(4).startswith(marks)


def _decodes(path: str, encoding: str) -> bool:
    """Spark puts U+FFFD for bytes that it cannot decode, but a file may also hold that character."""
    with as_text(path, encoding) as text:
        try:
            while text.read(1 << 20):
                pass
        except UnicodeError:
            return False
    return True
