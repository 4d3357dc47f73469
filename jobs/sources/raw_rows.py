"""Access to a source's raw columns by name, and to their values as normalized text, whatever the file format.

A `cell` is the Spark expression for one field of a row, and its `kind` is its Spark type.
"""

import difflib
import re
from dataclasses import dataclass
from functools import reduce
from operator import or_
from typing import Literal, NamedTuple

from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F
from pyspark.sql import types as T

from gme_pipeline.jobs.errors import PipelineError
from gme_pipeline.jobs.frames import quoted_column
from gme_pipeline.jobs.sources import patterns
from gme_pipeline.jobs.sources.dialect import Dialect, fold_name
from gme_pipeline.schemas.sources import Source

MALFORMED = "_malformed"  # the column with the text of a row that could not be split into fields; null for the others
UNIT_SEPARATOR = "\x1f"  # joins values, since text does not hold this control character
DEEPEST_NESTING = 8
TIMES = T.TimestampType, T.TimestampNTZType, T.DateType
IfArray = Literal["refuse", "keep", "join"]  # raise an error for an array, keep it as one, or join it with spaces


class NoColumn(PipelineError):
    """The error for a column that the settings name and the files lack."""


class Text(NamedTuple):
    """A column's values as normalized text."""

    cell: Column  # null when blank
    is_array: bool
    kind: T.DataType  # the column's type in the file


@dataclass(frozen=True)
class RawRows:
    """The unparsed rows of a group of files that share a dialect."""

    # The source's columns, MALFORMED, the file's `_uri`, and `_block`: the byte at which Spark's split of it begins.
    frame: DataFrame
    source: Source
    dialect: Dialect
    path: str  # the first of the files, for messages
    ambiguous_names: set[str]  # those that several columns share

    @property
    def own_fields(self) -> list[T.StructField]:
        """Return the source's columns, without those that the reader adds."""
        return [field for field in self.frame.schema if field.name not in ("_uri", "_block", MALFORMED)]

    def original(self) -> dict[str, Column]:
        """Return columns that hold the row as the file has it, and a key that restores the order of a file's rows."""
        return {
            "_original": F.struct(*(quoted_column(field.name).alias(field.name) for field in self.own_fields)),
            "_position": F.struct("_block", F.monotonically_increasing_id()),
        }

    def is_another_header(self) -> Column:
        """Return whether a row is a header that differs from the first, so that the rows after it would be misread."""
        names = [name.lower() for name in self.dialect.columns]
        if self.dialect.format != "csv" or self.source.columns or len(names) < 2:
            return F.lit(False)
        cells = map(quoted_column, self.frame.columns[: len(names)])
        row = F.lower(F.concat_ws(UNIT_SEPARATOR, *cells))
        header = F.lit(names)
        # Only a row with a column's name in one of its first two fields gets the costly comparison.
        is_suspect = reduce(or_, (_is_among(quoted_column(name), names) for name in self.frame.columns[:2]))
        shared_names = F.size(F.array_intersect(F.split(row, UNIT_SEPARATOR), header))
        is_same = (row == UNIT_SEPARATOR.join(filter(None, names))) & F.col(MALFORMED).isNull()
        return F.when(is_suspect, (shared_names >= max(2, len(names) / 2)) & ~is_same)

    def column(self, name: str) -> Column:
        """Return the column of this name, ignoring case and stray spaces.

        A name with dots means a nested column, unless a top-level column has that very name.
        """
        fields = self.frame.schema
        top_level_name = self._find_field(fields, name)
        keys = [top_level_name] if top_level_name else name.split(".")
        if len(keys) > DEEPEST_NESTING:
            raise PipelineError(f"'{name}' is nested more than {DEEPEST_NESTING} deep.")
        match = self._find_field(fields, keys[0])
        if not match:
            raise self._no_column_error(name)
        cell = quoted_column(match)
        kind = fields[match].dataType
        for depth, key in enumerate(keys[1:], 1):
            if isinstance(kind, T.StringType) and self.dialect.format == "json":
                # Spark keeps a key's JSON as text where it is an object in only some of the rows.
                return F.get_json_object(cell, ".".join(["$", *keys[depth:]]))
            if isinstance(kind, T.MapType):
                cell = cell[key]
                kind = kind.valueType
                continue
            inner = kind.elementType if isinstance(kind, T.ArrayType) else kind
            if not isinstance(inner, T.StructType):
                raise self._no_column_error(name)
            match = self._find_field(inner, key)
            if not match:
                raise self._no_column_error(name)
            cell = cell[match]
            kind = inner[match].dataType
        return cell

    def text(self, cell: Column, name: str, if_array: IfArray = "refuse") -> Text:
        """Return the cell as text, or as an array of texts if it is one and `if_array` is "keep".

        `name` is the column's name for messages.
        """
        kind = self.frame.select(cell).schema[0].dataType
        element = kind.elementType if isinstance(kind, T.ArrayType) else kind
        if isinstance(element, T.StructType | T.MapType | T.ArrayType):
            raise PipelineError(
                f"{self.path}: column '{name}' is a {kind.simpleString()}. "
                f"Name a field of it with `column: {name}.field`, or use `sql`."
            )
        is_stored_as_text = isinstance(element, T.StringType | T.BinaryType)
        if isinstance(kind, T.ArrayType):
            if if_array == "refuse":
                raise PipelineError(
                    f"{self.path}: column '{name}' is an array, where one value is needed. Write a row for each of "
                    "its values, or choose one with `sql`. A feature with several values has the type `list`."
                )
            texts = F.transform(cell, lambda value: as_text(value, element))
            if if_array == "keep":
                return Text(_array_to_nfc(texts) if is_stored_as_text else texts, is_array=True, kind=kind)
            text = F.array_join(texts, " ")
        else:
            text = as_text(cell, kind)
        if not is_stored_as_text:
            return Text(self._null_if_missing(text), is_array=False, kind=kind)
        if if_array == "keep":
            text = _without_escapes(text)
        return Text(self._normalize(text), is_array=False, kind=kind)

    def _normalize(self, text: Column) -> Column:
        """Do in Spark what `normal_form.normalize` does, with a fast path for ASCII without padding, as most is."""
        composed = F.trim(_to_nfc(text))
        if self.source.whole_numbers:
            composed = F.regexp_replace(composed, patterns.WHOLE_NUMBER, "$1")
        is_unpadded_ascii = F.octet_length(text) == F.length(F.trim(text))
        is_plain = is_unpadded_ascii & ~text.endswith(".0")
        return (
            F.when(is_plain, self._null_if_missing(text))
            .when(_is_ascii(text), self._null_if_missing(without_padding(text, self.source.whole_numbers)))
            .when(text.isNotNull(), self._null_if_missing(composed))
        )

    def _null_if_missing(self, text: Column) -> Column:
        return F.when(~text.isin("", *self.source.nulls), text)

    def _find_field(self, fields: T.StructType, name: str) -> str | None:
        matches = [candidate for candidate in fields.names if fold_name(candidate) == fold_name(name)]
        if len(matches) > 1 or fold_name(name) in self.ambiguous_names:
            raise PipelineError(f"{self.path} has more than one column named '{name}'.")
        return matches[0] if matches else None

    def _no_column_error(self, name: str) -> NoColumn:
        names = [field.name for field in self.own_fields]
        nearest = difflib.get_close_matches(name, names, n=1)
        advice = f"Did you mean '{nearest[0]}'?" if nearest else f"It has: {', '.join(names[:30])[:500]}."
        if self.dialect.format == "csv" and not nearest:
            advice += " For another separator set `delimiter`; for a file without a header, `columns`."
        if "\ufffd" in "".join(names):  # the character that replaces undecodable bytes
            advice = "Its header is in another encoding: set `encoding`."
        return NoColumn(f"{self.path} has no column '{name}'. {advice}")


def _is_among(cell: Column, names: list[str]) -> Column:
    """Return whether the cell equals one of the names, ignoring case.

    This avoids `lower`, whose first use takes Spark seconds. The length and the first letter rule out most cells before
    the regular expression runs.
    """
    initials = {ord(spelled[0]) for name in names if name for spelled in (name, name.upper())}
    byte_lengths = {len(name.encode()) for name in names}
    may_match = F.octet_length(cell).isin(*byte_lengths) & F.ascii(cell).isin(*initials)
    return may_match & cell.rlike(rf"(?iu)\A({'|'.join(map(re.escape, names))})\z")


def without_padding(text: Column, whole_numbers: bool) -> Column:
    """Return the text without outer spaces, or a whole number's `.0`."""
    trimmed = F.trim(text)
    if not whole_numbers:
        return trimmed
    return F.when(trimmed.endswith(".0"), F.regexp_replace(trimmed, patterns.WHOLE_NUMBER, "$1")).otherwise(trimmed)


def as_seen(text: Column) -> Column:
    """Return the text as it looks on screen: trimmed, in Unicode NFC, and without invisible characters.

    A `.0` and an empty text stay as they are, since the user's SQL conditions may compare the text with '1.0' or ''.
    """
    return F.trim(F.when(~_is_ascii(text), _to_nfc(text)).otherwise(text))


def _is_ascii(text: Column) -> Column:
    return F.octet_length(text) == F.length(text)


def _to_nfc(text: Column) -> Column:
    """Return the text in Unicode NFC, without invisible characters. Spark cannot run this inside a lambda."""
    spaced = F.translate(text, patterns.NO_BREAK_SPACES, " " * len(patterns.NO_BREAK_SPACES))
    visible = F.regexp_replace(spaced, patterns.INVISIBLE, "")
    # Spark has no function for NFC, but it ships with ICU. The last argument, if true, would ask for NFKC.
    return F.reflect(F.lit("com.ibm.icu.text.Normalizer"), F.lit("compose"), visible, F.lit(False))


def _array_to_nfc(texts: Column) -> Column:
    joined = F.array_join(texts, UNIT_SEPARATOR)
    return F.when(~_is_ascii(joined), F.split(_to_nfc(joined), UNIT_SEPARATOR)).otherwise(texts)


def _without_escapes(text: Column) -> Column:
    """Decode the Unicode escapes in a list that is written as JSON, since they would hide characters from `_to_nfc`."""
    is_escaped = text.startswith("[") & text.contains("\\u")
    return F.coalesce(F.when(is_escaped, F.to_json(F.from_json(text, "array<string>"))), text)


def as_text(value: Column, kind: T.DataType) -> Column:
    """Return a value of the Spark type `kind` as text, spelled the same whichever format stored it."""
    if isinstance(kind, T.FloatType | T.DoubleType):
        # pandas turns integers into floats as soon as one is missing: 7.0 is still 7.
        spelled = value.cast("string")
        plain_digits = F.regexp_replace(spelled.cast("decimal(38,6)").cast("string"), r"\.?0+$", "")
        whole_or_large = (value == F.rint(value)) | (F.abs(value) >= 1e7)  # from 1e7 on, Java writes an exponent
        return F.when(~F.isnan(value), F.coalesce(F.when(whole_or_large, plain_digits), spelled))
    if isinstance(kind, T.DecimalType):  # data warehouses export whole numbers as decimals too
        return F.when(value == F.floor(value), F.floor(value).cast("string")).otherwise(value.cast("string"))
    if isinstance(kind, T.BinaryType):
        return F.coalesce(F.try_validate_utf8(value.cast("string")), F.lower(F.hex(value)))
    if isinstance(kind, T.TimestampType):
        return F.date_format(value, "yyyy-MM-dd HH:mm:ss.SSSSSSXXX")
    return value.cast("string")
