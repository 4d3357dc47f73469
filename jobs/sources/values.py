"""Spark expressions that parse a cell's text as an ID, a label or a feature.

A cell is one field of one row. Throughout, `column` is the source column's name for messages, and `kind` is its Spark
type in the file. `decimal` is the file's decimal mark, as in `numbers.py`.
"""

from dataclasses import replace

from pyspark.sql import Column
from pyspark.sql import functions as F
from pyspark.sql import types as T

from gme_pipeline.jobs.sources import patterns
from gme_pipeline.jobs.sources.numbers import parse_number
from gme_pipeline.jobs.sources.parsed import Parsed, describe_value
from gme_pipeline.jobs.sources.raw_rows import without_padding
from gme_pipeline.schemas.sources import LONGEST_VALUE, Feature, Label

LONGEST_ID = 1_000  # in characters
LONGEST_CELL = 100_000
CLICKED, NOT_CLICKED = r"1([.,]0+)?|t|true|y|yes", r"0([.,]0+)?|f|false|n|no"
# An array or an object as text, but neither a name such as `[EU] sale [new]` nor a GUID in braces.
NESTED = r"""(?s)^(\[(\d*|[\[{].*|[^\[\]]*[,'"][^\[\]]*)\]|\{.*[,:=].*\})$"""
NOT_A_WORD = r"[^\p{L}\p{M}\p{N}]+"


def parse_id(text: Column, column: str, kind: T.DataType) -> Parsed:
    """Check an ID. One that a spreadsheet or a float has rounded is unusable, since several IDs may round alike."""
    is_rounded = text.contains("+") & text.rlike(r"^\d([.,]\d+)?[eE]\+\d+$")
    if isinstance(kind, T.FloatType | T.DoubleType):
        significand_bits = 24 if isinstance(kind, T.FloatType) else 53
        is_rounded = F.abs(text.cast("double")) >= 2**significand_bits
    problem = (
        F.when(text.isNull(), f"column '{column}' has no ID")
        .when(_is_longer(text, LONGEST_ID), f"column '{column}' has an ID of over {LONGEST_ID:,} characters")
        .when(_is_nested(text), describe_value(column, text, "an array or an object, where one ID is needed"))
        .when(
            is_rounded,
            describe_value(column, text, "an ID rounded to a float or scientific notation; export it as text"),
        )
    )
    return Parsed(F.when(problem.isNull(), text), problem)


def parse_label(text: Column, label: Label, decimal: str | None) -> Parsed:
    column = label.column or "label.sql"
    if label.at_least is not None:
        parsed = parse_number(text, column, decimal)
        value = (parsed.value >= label.at_least).cast("int")
        advice = "which is not a number"
    else:
        parsed = Parsed(text)
        value = F.when(text == "0", 0).when(text == "1", 1)
        value = value.when(text.rlike(f"(?i)^({NOT_CLICKED})$"), 0).when(text.rlike(f"(?i)^({CLICKED})$"), 1)
        advice = "which is not 0/1, true/false or yes/no; for a count or rating set label.at_least"
    problem = F.when(text.isNull(), f"column '{column}' has no label")
    problem = problem.when(value.isNull(), describe_value(column, text, advice))
    return replace(parsed, value=value, problem=problem)


def parse_vector(cell: Column, is_array: bool, column: str) -> Parsed:
    """Parse a vector of floats from an array or from text.

    The text may be as JSON, NumPy or PostgreSQL write it, or numbers between bars or semicolons.
    """
    pieces = cell if is_array else F.filter(F.split(cell, r'[\s,;|"\[\]{}()]+'), lambda piece: piece != "")
    numbers = F.transform(pieces, lambda piece: piece.cast("float"))
    is_finite = F.forall(numbers, lambda number: F.coalesce(F.abs(number) < float("inf"), F.lit(False)))
    problem = F.when(~is_finite, describe_value(column, cell.cast("string"), "not a list of finite numbers"))
    return Parsed(F.when(is_finite & (F.size(numbers) > 0), numbers), problem)


def parse_feature(
    cell: Column, is_array: bool, feature: Feature, column: str, decimal: str | None, whole_numbers: bool
) -> Parsed:
    """Parse a feature by its type. `cell` is text, or for a `list` or `vector` possibly an array of texts.

    With `whole_numbers`, a list's item `101.0` becomes `101`.
    """
    if feature.type == "vector":
        return parse_vector(cell, is_array, column)
    if feature.type == "number":
        return parse_number(cell, column, decimal)
    if feature.type == "category":
        value = F.when(F.octet_length(cell) > LONGEST_VALUE, F.left(cell, F.lit(LONGEST_VALUE)))
        return Parsed(value.otherwise(cell), cut=_is_longer(cell, LONGEST_VALUE))
    if is_array:
        pieces = cell
        cut = F.lit(False)
    else:
        text = F.left(cell, F.lit(LONGEST_CELL))
        cut = F.length(cell) > LONGEST_CELL
        pieces = _words(F.lower(text)) if feature.type == "text" else _list_values(text, feature.separator)
    if feature.type == "list":
        pieces = F.transform(pieces, lambda piece: without_padding(piece, whole_numbers))
    trimmed = F.transform(pieces, lambda piece: F.left(piece, F.lit(LONGEST_VALUE)))
    values = F.array_distinct(F.filter(trimmed, lambda piece: piece != ""))
    kept = F.when(F.size(values) > 0, F.slice(values, 1, feature.max_values))
    return Parsed(kept, cut=cut | (F.size(values) > feature.max_values))


def refuse_nested(parsed: Parsed, text: Column, column: str) -> Parsed:
    """Make the load stop at a JSON key that is nested in only some rows, as it does if all rows nest it."""
    finding = "an array or an object, where one value is needed; set the type `list`, or choose a value with `sql`"
    return replace(parsed, ambiguity=F.when(_is_nested(text), describe_value(column, text, finding)))


def _is_nested(text: Column) -> Column:
    """Return whether the text is an array or an object written out.

    A CSV file has arrays only as text, and so has a JSON key that is an array in only some rows.
    """
    return (text.startswith("[") | text.startswith("{")) & text.rlike(NESTED)


def _is_longer(text: Column, characters: int) -> Column:
    # The length in bytes is known without a scan, so it is tested first.
    return (F.octet_length(text) > characters) & (F.length(text) > characters)


def _words(text: Column) -> Column:
    """Split a text into words. In a script without spaces, each pair of neighboring characters is a word."""
    spaced = F.split(F.regexp_replace(text, patterns.UNSPACED_RUN, " "), NOT_A_WORD)
    return F.concat(spaced, F.regexp_extract_all(text, F.lit(patterns.UNSPACED_PAIR), 1))


def _list_values(text: Column, separator: str) -> Column:
    """Split a list that is written as JSON, printed as `patterns.PRINTED_LIST` describes, or joined by `separator`."""
    inner = F.substring(text, 2, F.length(text) - 2)  # without its brackets
    found = F.regexp_extract_all(inner, F.lit(patterns.printed_value(separator)), 0)
    unquoted = F.transform(
        found, lambda item: F.when(~item.isin(*patterns.NO_VALUE), F.regexp_replace(item, patterns.QUOTED, "$2"))
    )
    printed = F.when(inner.rlike(patterns.SPACED_NUMBERS), F.split(inner, r"\s+")).otherwise(unquoted)
    return F.coalesce(
        F.when(text.startswith("["), F.from_json(text, "array<string>")),
        F.when(text.rlike(patterns.PRINTED_LIST), printed),
        F.split(text, rf"\Q{separator}\E"),
    )
