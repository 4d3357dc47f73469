"""Links and transcoded copies, which Spark reads in place of files that it cannot open or would misread."""

import atexit
import glob
import re
import shutil
import tempfile
import uuid
from contextlib import ExitStack
from dataclasses import replace
from functools import cache
from pathlib import Path

import duckdb
import pyarrow as pa
import pyarrow.parquet as pq

from gme_pipeline.jobs.errors import PipelineError
from gme_pipeline.jobs.sources.avro import read_avro
from gme_pipeline.jobs.sources.compression import codec_of, name_file_in_errors, open_raw, open_text
from gme_pipeline.jobs.sources.dialect import LONGEST_LINE, Dialect, fold_name
from gme_pipeline.jobs.sources.lines import escape_of, is_json_lines
from gme_pipeline.jobs.sources.listing import table_file
from gme_pipeline.jobs.sources.mapping import ColumnMapping
from gme_pipeline.jobs.warehouse import duck
from gme_pipeline.jobs.warehouse.bucket import storage_of, transfer
from gme_pipeline.jobs.warehouse.table_files import TableFile
from gme_pipeline.schemas.addresses import is_address
from gme_pipeline.schemas.sources import Source

PREFIX = "gme-stand-ins-"  # of the temporary folders that hold the links and copies
ORIGINAL = rf".*?/{PREFIX}[^/]+(/.*)/data[^/]*$"  # captures the original's path within a copy's
SPARK_ENCODINGS = ("utf-8", "iso8859-1", "cp1252")  # Java has other names, or other tables, for many of the rest
SPARK_SUFFIXES = {None: "", "gzip": ".gz", "bz2": ".bz2", "zstd": ".zst"}  # Spark detects codecs by suffix alone
_cleanup = ExitStack()


def for_spark(path: str, mapping: ColumnMapping, dialect: Dialect) -> tuple[str, Dialect]:
    """Return the path that Spark should read for this file, and its dialect. Make a link or a copy if needed."""
    shared = mapping.shared_folder
    # If the executors' shared folder is in a bucket, the copy is made in the system's temporary folder and uploaded.
    folder = None if is_address(shared) else shared
    with name_file_in_errors(path):
        in_table = table_file(path)
        if in_table and _differs_in_table(in_table, mapping, dialect):
            readable, dialect = _transcode(path, in_table.read(), dialect, folder)
        elif dialect.format == "avro":
            readable, dialect = _transcode(path, read_avro(path), dialect, folder)
        elif dialect.format == "parquet" and _is_unreadable_by_spark(path):
            readable, dialect = _transcode(path, rows=None, dialect=dialect, shared=folder)
        else:
            readable, dialect = _link_or_copy_if_needed(path, mapping.source, dialect, folder)
    if not (shared and is_address(shared) and dialect.is_copy):
        return readable, dialect
    target = _temporary_bucket_folder(shared) + readable.removeprefix(_temporary_folder(None))
    transfer(readable, target)
    Path(readable).unlink()
    return target, dialect


def _differs_in_table(file: TableFile, mapping: ColumnMapping, dialect: Dialect) -> bool:
    """Say whether a file of a Delta or Iceberg table would be misread without the table's metadata.

    It would if some of its rows are deleted, its columns have been renamed, or it lacks a column that the settings use.
    """
    if file.deletes or (dialect.schema and file.has_old_names(dialect.schema)):
        return True
    lacking = {*map(fold_name, file.columns)} - {*map(fold_name, dialect.columns + dialect.folder_keys)}
    return any(mapping.may_read(name) for name in lacking)


def _link_or_copy_if_needed(path: str, source: Source, dialect: Dialect, shared: str | None) -> tuple[str, Dialect]:
    """Return the file itself if Spark can read it, or else a UTF-8 copy or a link with a name that Spark accepts."""
    codec = codec_of(path)
    is_text = dialect.format in ("csv", "json")
    if dialect.format == "csv":
        dialect = replace(dialect, escape=escape_of(path, source, dialect))
    needs_json_lines = dialect.format == "json" and not is_json_lines(path, source)
    needs_decoding = is_text and (source.encoding not in SPARK_ENCODINGS or codec not in SPARK_SUFFIXES)
    if needs_json_lines or needs_decoding:
        with open_text(path, source.encoding) as text:
            target = _prepare_copy_path(path, shared)
            with target.open("w", encoding="utf-8", newline="") as out:
                shutil.copyfileobj(text, out)
        if needs_json_lines:
            target = _as_json_lines(path, target)
        return str(target), replace(dialect, is_copy=True)

    dialect = replace(dialect, encoding=source.encoding)
    suffix = Path(path).suffix
    codec_suffix = suffix if suffix.lower() in (".gz", ".gzip", ".bz2", ".zst", ".zstd") else ""
    has_colon = ":" in storage_of(path).arrow_path(path)  # Hadoop cannot open such a path
    if has_colon or (is_text and codec_suffix != SPARK_SUFFIXES[codec]):
        target = _prepare_copy_path(path, shared).with_suffix(SPARK_SUFFIXES[codec])
        _link(path, target)
        return str(target), replace(dialect, is_copy=True)
    return path, dialect


def discard_transcoded_copies() -> None:
    """Delete all links and copies. Call this once no DataFrame reads them; it also runs when the process exits."""
    _temporary_folder.cache_clear()
    _temporary_bucket_folder.cache_clear()
    _cleanup.close()


atexit.register(discard_transcoded_copies)


@cache
def _temporary_folder(shared: str | None) -> str:
    """Return this process's folder for copies, which is in `shared`, or else in the system's temporary folder."""
    if shared:
        Path(shared).mkdir(parents=True, exist_ok=True)
    return _cleanup.enter_context(tempfile.TemporaryDirectory(prefix=PREFIX, dir=shared))


@cache
def _temporary_bucket_folder(shared: str) -> str:
    folder = f"{shared}/{PREFIX}{uuid.uuid4().hex}"
    _cleanup.callback(storage_of(shared).delete, folder)
    return folder


def _prepare_copy_path(path: str, shared: str | None) -> Path:
    """Create an empty folder for the file's copy, and return the copy's path.

    That path contains the original's, so that each row can say which file it is from.
    """
    folder = Path(_temporary_folder(shared), path.lstrip("/").replace("%", "%25").replace(":", "%3A"))
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    return folder / "data"


def _link(path: str, target: Path) -> None:
    """Make `target` a symbolic link to a local file, or a download of a file in a bucket."""
    if is_address(path):
        transfer(path, str(target))
    else:
        target.symlink_to(path)


def _as_json_lines(path: str, utf8_copy: Path) -> Path:
    """Rewrite `utf8_copy`, a UTF-8 copy of the JSON file `path`, with one object per line, and return the new file."""
    with utf8_copy.open("rb") as head:
        layout = "array" if head.read(1000).lstrip().startswith(b"[") else "unstructured"
    objects = "read_json_objects(?, format = ?, maximum_object_size = ?)"
    query = rf"SELECT regexp_replace(json, '[\r\n]', ' ', 'g') FROM {objects}"
    target = utf8_copy.with_suffix(".jsonl")
    try:
        with duck.connect() as connection, target.open("w", encoding="utf-8") as out:
            connection.execute(query, [glob.escape(str(utf8_copy)), layout, LONGEST_LINE])
            while rows := connection.fetchmany(10_000):
                out.writelines(f"{line}\n" for (line,) in rows)
    except duckdb.InvalidInputException as error:
        reason = str(error).splitlines()[0].replace(str(utf8_copy), path)
        raise PipelineError(f"{path} is not valid JSON: {reason}") from None
    return target


def _is_unreadable_by_spark(path: str) -> bool:
    """Return whether a parquet file uses a codec or a type that Spark cannot read.

    Timestamps in nanoseconds count only in a nested column, whose name has a dot. `formats.py` converts the others.
    """
    metadata = pq.read_metadata(open_raw(path))
    codecs = set()
    if metadata.num_row_groups:
        codecs = {metadata.row_group(0).column(index).compression for index in range(metadata.num_columns)}
    kinds = [(column.path, str(column.logical_type)) for column in metadata.schema]
    return "BROTLI" in codecs or any(
        re.match(r"UUID|Float16|Time\(", kind) or ("." in name and "nanoseconds" in kind) for name, kind in kinds
    )


def _transcode(
    path: str, rows: pa.RecordBatchReader | None, dialect: Dialect, shared: str | None
) -> tuple[str, Dialect]:
    """Write a parquet copy that Spark can read, and return its path and dialect.

    The copy holds `rows`. If that is None, `path` is a parquet file, and the copy holds that file's rows.
    """
    target = _prepare_copy_path(path, shared)
    intermediate = target.with_name("draft")
    if rows is None:
        _link(path, intermediate)
    else:
        _write_parquet(rows, intermediate)
    if rows is None or _is_unreadable_by_spark(str(intermediate)):
        _write_plain_parquet(intermediate, target)
        intermediate.unlink()
    else:
        intermediate.rename(target)
    schema = pq.read_schema(target).remove_metadata()
    copy = Dialect("parquet", tuple(schema.names), dialect.folder_keys, schema, decimal=dialect.decimal, is_copy=True)
    return str(target), copy


def _write_parquet(rows: pa.RecordBatchReader, target: Path) -> None:
    with pq.ParquetWriter(target, rows.schema, store_schema=False) as writer:
        for batch in rows:
            writer.write_batch(batch)


def _write_plain_parquet(original: Path, target: Path) -> None:
    """Rewrite a parquet file through DuckDB, casting the types that Spark cannot read."""

    def plain_type(kind: object) -> str:
        """Return the DuckDB type with microseconds for nanoseconds, and text for UUIDs and times of day."""
        without_nanos = re.sub(r"\bTIMESTAMP_NS\b", "TIMESTAMP", str(kind))
        return re.sub(r"\b(UUID|TIME(_NS| WITH TIME ZONE)?)(?=[,)\[]|$)", "VARCHAR", without_nanos)

    with duck.connect() as connection:
        try:
            rows = duck.read_parquet(connection, original)
            names = map(duck.quoted, rows.columns)
            casts = (f"{name}::{plain_type(kind)} AS {name}" for name, kind in zip(names, rows.types, strict=True))
            batches = rows.select(", ".join(casts)).to_arrow_reader()
        except duckdb.Error as error:
            raise pa.ArrowInvalid(str(error)) from None
        _write_parquet(batches, target)
