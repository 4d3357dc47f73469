"""Links and copies that Spark reads in place of files that it cannot open, or would misread, as they are."""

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
from gme_pipeline.jobs.sources.compression import as_text, codec_of, name_file_in_errors, open_decompressed
from gme_pipeline.jobs.sources.dialect import LONGEST_LINE, Dialect, plain
from gme_pipeline.jobs.sources.lines import escape_of, is_json_lines
from gme_pipeline.jobs.sources.listing import table_file
from gme_pipeline.jobs.sources.mapping import Mapping
from gme_pipeline.jobs.warehouse import duck
from gme_pipeline.jobs.warehouse.bucket import storage_of, transfer
from gme_pipeline.jobs.warehouse.table_files import TableFile
from gme_pipeline.schemas.addresses import is_address
from gme_pipeline.schemas.sources import Source

PREFIX = "gme-stand-ins-"
ORIGINAL = rf".*?/{PREFIX}[^/]+(/.*)/data[^/]*$"  # within a stand-in's path
SPARKS_ENCODINGS = ("utf-8", "iso8859-1", "cp1252")  # Java has other names, or other tables, for many of the rest
SPARKS_SUFFIXES = {None: "", "gzip": ".gz", "bz2": ".bz2", "zstd": ".zst"}  # which is all that it goes by
_in_use = ExitStack()


def for_spark(path: str, mapping: Mapping, dialect: Dialect) -> tuple[str, Dialect]:
    """Return the file that Spark is to read, and how."""
    shared = mapping.shared_folder
    folder = None if is_address(shared) else shared
    with name_file_in_errors(path):
        if (live := table_file(path)) and _differs_in_table(live, mapping, dialect):
            readable, dialect = _transcoded(path, live.read(), dialect, folder)
        elif dialect.format == "avro":
            readable, dialect = _transcoded(path, read_avro(path), dialect, folder)
        elif dialect.format == "parquet" and _is_beyond_spark(path):
            readable, dialect = _transcoded(path, None, dialect, folder)
        else:
            readable, dialect = _on_disk(path, mapping.source, dialect, folder)
    if not (shared and is_address(shared) and dialect.stands_in):
        return readable, dialect
    transfer(readable, target := _in_bucket(shared) + readable.removeprefix(_folder(None)))
    Path(readable).unlink()
    return target, dialect


def _differs_in_table(live: TableFile, mapping: Mapping, dialect: Dialect) -> bool:
    """Say whether the table has other rows for this file, or other columns that matter, than the file alone shows."""
    if live.deletes or (dialect.schema and live.has_old_names(dialect.schema)):
        return True
    lacking = {*map(plain, live.columns)} - {*map(plain, dialect.columns + dialect.folder_keys)}
    return any(mapping.may_read(name) for name in lacking)


def _on_disk(path: str, source: Source, dialect: Dialect, shared: str | None) -> tuple[str, Dialect]:
    codec, is_text = codec_of(path), dialect.format in ("csv", "json")
    if dialect.format == "csv":
        dialect = replace(dialect, escape=escape_of(path, source, dialect))
    is_loose = dialect.format == "json" and not is_json_lines(path, source)
    if is_loose or (is_text and (source.encoding not in SPARKS_ENCODINGS or codec not in SPARKS_SUFFIXES)):
        with (
            as_text(path, source.encoding) as text,
            (target := _place(path, shared)).open("w", -1, "utf-8", newline="") as out,
        ):
            shutil.copyfileobj(text, out)
        return str(_as_json_lines(path, target) if is_loose else target), replace(dialect, stands_in=True)

    dialect, suffix = replace(dialect, encoding=source.encoding), Path(path).suffix
    named = suffix if suffix.lower() in (".gz", ".gzip", ".bz2", ".zst", ".zstd") else ""
    if ":" in storage_of(path).inner(path) or (is_text and named != SPARKS_SUFFIXES[codec]):
        _link(path, target := _place(path, shared).with_suffix(SPARKS_SUFFIXES[codec]))
        return str(target), replace(dialect, stands_in=True)
    return path, dialect


def discard_transcoded_copies() -> None:
    """Once no frame of them is needed. The end of the process does it too."""
    _folder.cache_clear()
    _in_bucket.cache_clear()
    _in_use.close()


atexit.register(discard_transcoded_copies)


@cache
def _folder(shared: str | None) -> str:
    if shared:
        Path(shared).mkdir(parents=True, exist_ok=True)
    return _in_use.enter_context(tempfile.TemporaryDirectory(prefix=PREFIX, dir=shared))


@cache
def _in_bucket(shared: str) -> str:
    _in_use.callback(storage_of(shared).delete, folder := f"{shared}/{PREFIX}{uuid.uuid4().hex}")
    return folder


def _place(path: str, shared: str | None) -> Path:
    """Below the file's own path, so that each row can say where it is from."""
    folder = Path(_folder(shared), path.lstrip("/").replace("%", "%25").replace(":", "%3A"))
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    return folder / "data"


def _link(path: str, target: Path) -> None:
    if is_address(path):
        transfer(path, str(target))
    else:
        target.symlink_to(path)


def _as_json_lines(path: str, loose: Path) -> Path:
    with loose.open("rb") as head:
        layout = "array" if head.read(1000).lstrip().startswith(b"[") else "unstructured"
    objects = "read_json_objects(?, format = ?, maximum_object_size = ?)"
    query = rf"SELECT regexp_replace(json, '[\r\n]', ' ', 'g') FROM {objects}"
    try:
        with duck.connect() as connection, (target := loose.with_suffix(".jsonl")).open("w", encoding="utf-8") as out:
            connection.execute(query, [glob.escape(str(loose)), layout, LONGEST_LINE])
            while rows := connection.fetchmany(10_000):
                out.writelines(f"{line}\n" for (line,) in rows)
    except duckdb.InvalidInputException as error:
        raise PipelineError(
            f"{path} is not valid JSON: {str(error).splitlines()[0].replace(str(loose), path)}"
        ) from None
    return target


def _is_beyond_spark(path: str) -> bool:
    stored = pq.read_metadata(open_decompressed(path))
    codecs = {stored.row_group(0).column(at).compression for at in range(stored.num_columns) if stored.num_row_groups}
    kinds = [(each.path, str(each.logical_type)) for each in stored.schema]
    return "BROTLI" in codecs or any(
        re.match(r"UUID|Float16|Time\(", kind) or ("." in name and "nanoseconds" in kind) for name, kind in kinds
    )


def _transcoded(
    path: str, rows: pa.RecordBatchReader | None, dialect: Dialect, shared: str | None
) -> tuple[str, Dialect]:
    """Make a copy as parquet that Spark reads: of `rows`, or else of the parquet file itself."""
    target = _place(path, shared)
    draft = target.with_name("draft")
    if rows is None:
        _link(path, draft)
    else:
        _write_parquet(rows, draft)
    if rows is None or _is_beyond_spark(str(draft)):
        _as_plain_parquet(draft, target)
        draft.unlink()
    else:
        draft.rename(target)
    schema = pq.read_schema(target).remove_metadata()
    copy = Dialect("parquet", tuple(schema.names), dialect.folder_keys, schema, decimal=dialect.decimal, stands_in=True)
    return str(target), copy


def _write_parquet(rows: pa.RecordBatchReader, target: Path) -> None:
    with pq.ParquetWriter(target, rows.schema, store_schema=False) as writer:
        for batch in rows:
            writer.write_batch(batch)


def _as_plain_parquet(original: Path, target: Path) -> None:
    def plain_type(kind: object) -> str:
        without_nanos = re.sub(r"\bTIMESTAMP_NS\b", "TIMESTAMP", str(kind))
        return re.sub(r"\b(UUID|TIME(_NS| WITH TIME ZONE)?)(?=[,)\[]|$)", "VARCHAR", without_nanos)

    with duck.connect() as connection:
        try:
            rows = connection.read_parquet(glob.escape(str(original)), hive_partitioning=False)
            names = map(duck.quoted, rows.columns)
            casts = (f"{name}::{plain_type(kind)} AS {name}" for name, kind in zip(names, rows.types, strict=True))
            batches = rows.select(", ".join(casts)).to_arrow_reader()
        except duckdb.Error as error:
            raise pa.ArrowInvalid(str(error)) from None
        _write_parquet(batches, target)
