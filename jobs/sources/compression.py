"""Access to a file's decompressed bytes. The codec is detected from the content, not from the file's name."""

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

# Codecs and formats are recognized by their magic bytes.
CODECS = {b"\x1f\x8b": "gzip", b"\x28\xb5\x2f\xfd": "zstd", b"\x04\x22\x4d\x18": "lz4"}
CODECS |= {b"BZh%d1AY" % level: "bz2" for level in range(1, 10)}
UNSUPPORTED_FORMATS = {b"\xfd7zXZ": "xz", b"PK\x03\x04": "a spreadsheet or zip file", b"ARROW1": "Arrow"}
PARQUET, ORC, AVRO = b"PAR1", b"ORC", b"Obj\x01"
HADOOP_SUFFIXES = (".snappy", ".lz4", ".deflate", ".lzo")  # these codecs have no magic bytes
READ_AHEAD = 8 * 2**20  # in a bucket, each read is a request
# Arrow's messages for a failure of an object store, which may be transient.
STORE_FAULT = re.compile("AWS Error (?!ACCESS_DENIED)|google::cloud::Status|Azure Error")


def open_raw(path: str) -> pa.NativeFile:
    """Open the file's bytes as they are stored, on disk or in a bucket. `decompress` also undoes any compression."""
    return storage_of(path).open(path)


def codec_of(path: str) -> str | None:
    """Return the file's compression codec, or None if it has none. Raise an error for an unsupported format."""
    with open_raw(path) as file:
        head = file.read(8)
    for magic, kind in UNSUPPORTED_FORMATS.items():
        if head.startswith(magic):
            raise PipelineError(f"{path} is {kind}, which is not read. Save it as parquet or CSV first.")
    codec = next((codec for magic, codec in CODECS.items() if head.startswith(magic)), None)
    if not codec and path.endswith(HADOOP_SUFFIXES) and not head.startswith((PARQUET, ORC, AVRO)):
        raise PipelineError(f"{path} is compressed with Hadoop's {Path(path).suffix[1:]}. Use gzip or zstd instead.")
    return codec


@contextmanager
def name_file_in_errors(path: str) -> Iterator[None]:
    """Turn what libraries raise for bad content into an error that names the file."""
    try:
        yield
    except UnicodeError as error:
        raise PipelineError(f"{path} is not in the `encoding` that is set for it: {error}.") from None
    except (OSError, pa.ArrowException) as error:
        # Arrow reports bad content as an OSError too, but without an errno. The operating system's own errors may be
        # transient, so they stay OSErrors, which are retried.
        errno = getattr(error, "errno", None)
        if errno and not isinstance(error, PermissionError):
            raise OSError(errno, os.strerror(errno), path) from error
        if STORE_FAULT.search(str(error)):
            raise ConnectionError(f"{path}: {error}") from None
        raise PipelineError(f"{path} cannot be read: {error}") from None


@contextmanager
def decompress(path: str) -> Iterator[pa.NativeFile]:
    """Open the file as a stream of decompressed bytes."""
    buffer_size = READ_AHEAD if is_address(path) else 0
    with name_file_in_errors(path), pa.input_stream(open_raw(path), codec_of(path), buffer_size) as stream:
        yield stream


@contextmanager
def open_text(path: str, encoding: str, errors: str = "strict", line_end: str = "") -> Iterator[io.TextIOWrapper]:
    """Open the file as decompressed text, skipping any UTF-8 byte-order mark.

    `errors` and `line_end` are the `errors` and `newline` of Python's `open`.
    """
    with decompress(path) as stream:
        yield io.TextIOWrapper(stream, "utf-8-sig" if encoding == "utf-8" else encoding, errors, line_end)
