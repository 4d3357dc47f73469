"""The samples of a source that `gme init` and `gme check` read."""

import glob
import os
import re
from dataclasses import dataclass
from pathlib import Path

import pandas as pd
from pydantic import ValidationError
from pyspark.sql import DataFrame
from pyspark.sql import types as T

from gme_pipeline.jobs.cli.onboarding import guesses
from gme_pipeline.jobs.errors import PipelineError
from gme_pipeline.jobs.runtime.spark import spark_session
from gme_pipeline.jobs.sources.dialect import decimal_mark
from gme_pipeline.jobs.sources.formats import open_raw_rows
from gme_pipeline.jobs.sources.listing import SourceFile, list_files
from gme_pipeline.jobs.sources.mapping import ColumnMapping
from gme_pipeline.jobs.sources.matching import ANY_DAY, files_of_newest_day
from gme_pipeline.jobs.sources.misreads import name_damaged_file
from gme_pipeline.jobs.sources.reading import by_dialect
from gme_pipeline.schemas.addresses import address_in
from gme_pipeline.schemas.sections import Spark
from gme_pipeline.schemas.sources import Source

MOST_BYTES = 128 * 2**20
MOST_ROWS = 2_000_000  # the rows that are counted
EXAMINED_ROWS = 50_000  # the rows whose values are examined


@dataclass(frozen=True)
class SourceSample:
    found: dict[str, str]  # the detected settings: its path, and how to read it
    texts: DataFrame  # all the rows that were read
    rows: pd.DataFrame  # a sample of those, to guess from


def newest_files(files: list[SourceFile]) -> list[str]:
    """Return the newest file, and as many of the next newest as fit in `MOST_BYTES`."""
    chosen: list[str] = []
    size = 0
    for file in sorted(files, key=lambda file: (file.ds or "", file.path), reverse=True):
        size += file.bytes
        if chosen and size > MOST_BYTES:
            break
        chosen.append(file.path)
    return chosen


def sample_for_guesses(rows: DataFrame, count: int) -> DataFrame:
    """Return a random sample of about `EXAMINED_ROWS` rows, given that there are `count`."""
    return rows.sample(fraction=min(1.0, EXAMINED_ROWS / max(count, 1)), seed=0)


def source_at(path: str, encoding: str) -> Source:
    try:
        return Source(path=path, encoding=encoding)
    except ValidationError as error:
        raise PipelineError(f"{error.errors()[0]['msg'].removeprefix('Value error, ')}.") from None


def sample_source(
    path: str, encoding: str, folder: Path, addresses: list[str], anchor: str | None = None, is_snapshot: bool = False
) -> SourceSample:
    """Read a sample of a source that has no settings yet, with every field as text, and detect how to read its files.

    `folder` is the settings file's folder, and `addresses` are all the sources in buckets. The header is the row that
    has the column `anchor`, if that is given. A catalog or a users' file `is_snapshot`: only its newest day is read.
    """
    source = source_at(path, encoding)
    files = list_files(source)
    pattern = None if source.is_dated else _daily_pattern([file.path for file in files], is_snapshot)
    if pattern:
        path = pattern
        source = source_at(path, encoding)
        files = list_files(source)
    if is_snapshot:
        files = files_of_newest_day(files)
    # A dialect is a file's format, delimiter and header. Only the files that share the first one are sampled.
    mapping = ColumnMapping(name="", source=source, id=anchor or "", features={})
    files_by_dialect = by_dialect(mapping, newest_files(files))
    if not files_by_dialect:
        raise PipelineError(f"{path} matches no file with content.")
    dialect, sampled_files = next(iter(files_by_dialect.items()))
    raw_rows = open_raw_rows(spark_session(Spark(), addresses=addresses), source, dialect, sampled_files)
    # A column without a heading is called `_c0`, `_c1` and so on.
    named_fields = [field for field in raw_rows.own_fields if not re.fullmatch(r"_c\d+", field.name)]
    column_names = _flat_names(T.StructType(named_fields))
    columns = [raw_rows.text(raw_rows.column(name), name, if_array="keep").cell.alias(name) for name in column_names]
    texts = raw_rows.frame.select(columns)
    with name_damaged_file():
        texts = texts.limit(MOST_ROWS).persist()
        rows = sample_for_guesses(texts, texts.count()).toArrow().to_pandas()
    if rows.empty:
        raise PipelineError(f"{path} has no rows.")
    if "\ufffd" in "".join(rows.columns):  # the replacement character, which stands for bytes that cannot be decoded
        raise PipelineError(f"{path} is not valid {encoding}. Give its --encoding, such as cp1252.")

    if not address_in(path):  # a local path is written relative to the settings file, unless it is far from there
        relative = os.path.relpath(Path(path).expanduser(), folder)
        path = str(Path(path).expanduser().absolute()) if relative.startswith("../..") else relative
    found: dict[str, str] = {"path": path}
    if source.encoding != "utf-8":
        found["encoding"] = encoding
    if dialect.format == "csv":
        numbers = [rows[name].dropna() for name in rows if guesses.feature_type(name, rows[name]) == "number"]
        delimiters = {file_dialect.delimiter for file_dialect in files_by_dialect}
        if len(delimiters) == 1 and dialect.delimiter != ",":
            found["delimiter"] = dialect.delimiter
        if mark := decimal_mark(value for values in numbers for value in values):
            found["decimal"] = mark
    return SourceSample(found, texts, rows)


def _daily_pattern(paths: list[str], by_folder: bool) -> str | None:
    """Return a path with `{ds}` that matches just these files, if there is one.

    With `by_folder`, the files of a day's folder may have any names.
    """
    patterns = {re.sub(ANY_DAY, "{ds}", glob.escape(path)) for path in paths}
    if len(patterns) > 1 and by_folder:
        # Cut each pattern after the folder whose name has the day.
        patterns = {re.sub(r"(\{ds\}[^/]*)/.*", r"\1", pattern) for pattern in patterns}
    if len(paths) < 2 or len(patterns) != 1:
        return None
    [pattern] = patterns
    return pattern if "{ds}" in pattern else None


def _flat_names(fields: T.StructType) -> list[str]:
    """Return the dotted names of the fields that hold a value or a list of values."""
    names = []
    for field in fields:
        value_type = field.dataType.elementType if isinstance(field.dataType, T.ArrayType) else field.dataType
        if isinstance(value_type, T.StructType):
            names += [f"{field.name}.{inner}" for inner in _flat_names(value_type)]
        elif not isinstance(value_type, T.MapType | T.ArrayType):
            names.append(field.name)
    return names
