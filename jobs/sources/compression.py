"""A file's bytes, however it is compressed and whatever its name says."""

import io
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import pyarrow as pa

from gme_pipeline.jobs.errors import PipelineError
from gme_pipeline.jobs.warehouse.bucket import storage_of
from gme_pipeline.schemas.addresses import is_address

# By their first bytes.
CODECS = {b"\x1f\x8b": "gzip", b"\x28\xb5\x2f\xfd": "zstd", b"BZh91AY": "bz2", b"\x04\x22\x4d\x18": "lz4"}
CODECS |= {b"BZh%d1AY" % level: "bz2" for level in range(1, 9)}
UNREAD = {b"\xfd7zXZ": "xz", b"PK\x03\x04": "a spreadsheet or zip file", b"ARROW1": "Arrow"}
PARQUET, ORC, AVRO = b"PAR1", b"ORC", b"Obj\x01"
HADOOPS_OWN = (".snappy", ".lz4", ".deflate", ".lzo")  # which have no mark
READ_AHEAD = 8 * 2**20  # in a bucket, each read is a request
STORE_FAULT = re.compile("AWS Error (?!ACCESS_DENIED)|google::cloud::Status|Azure Error")


def open_decompressed(path: str) -> pa.NativeFile:
    return storage_of(path).open(path)


def codec_of(path: str) -> str | None:
    with open_decompressed(path) as file:
        head = file.read(8)
    for mark, kind in UNREAD.items():
        if head.startswith(mark):
            raise PipelineError(f"{path} is {kind}, which is not read. Save it as parquet or CSV first.")
    codec = next((codec for mark, codec in CODECS.items() if head.startswith(mark)), None)
    if not codec and path.endswith(HADOOPS_OWN) and not head.startswith((PARQUET, ORC, AVRO)):
        raise PipelineError(f"{path} is compressed with Hadoop's {Path(path).suffix[1:]}. Use gzip or zstd instead.")
    return codec


@contextmanager
def name_file_in_errors(path: str) -> Iterator[None]:
    """Turns what libraries raise for bad content into an error that names the file."""
    try:
        yield
    except UnicodeError as error:
        raise PipelineError(f"{path} is not in the `encoding` that is set for it: {error}.") from None
    except (OSError, pa.ArrowException) as error:
        # Arrow reports bad content as an OSError too, but without a number. The system's own may pass, so are retried.
        if (number := getattr(error, "errno", None)) and not isinstance(error, PermissionError):
            raise OSError(number, os.strerror(number), path) from error
        if STORE_FAULT.search(str(error)):
            raise ConnectionError(f"{path}: {error}") from None
        raise PipelineError(f"{path} cannot be read: {error}") from None


@contextmanager
def decompress(path: str) -> Iterator[pa.NativeFile]:
    with (
        name_file_in_errors(path),
        pa.input_stream(open_decompressed(path), codec_of(path), READ_AHEAD * is_address(path)) as stream,
    ):
        yield stream


@contextmanager
def as_text(path: str, encoding: str, errors: str = "strict", line_end: str = "") -> Iterator[io.TextIOWrapper]:
    with decompress(path) as stream:
        yield io.TextIOWrapper(stream, "utf-8-sig" if encoding == "utf-8" else encoding, errors, line_end)
