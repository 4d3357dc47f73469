"""Detection of erased users' rows in a source, by the source's own columns, whether or not they are features.

`gme forget` erases a user, and keeps salted hashes of the user's IDs in `Forgotten`, so that no later read stores them.
"""

import re
from dataclasses import replace

from pyspark.sql import Column
from pyspark.sql import functions as F

from gme_pipeline.jobs.errors import PipelineError
from gme_pipeline.jobs.sources.conditions import ID_PARTS, with_computed
from gme_pipeline.jobs.sources.raw_rows import MALFORMED, NoColumn, RawRows, as_text
from gme_pipeline.jobs.warehouse.forgotten import DIGITS, JAVA_TOKEN, Forgotten
from gme_pipeline.schemas.sources import Sql

IS_ERASED = "_is_erased"


def mark_erased(raw: RawRows, forgotten: Forgotten | None) -> RawRows:
    """Add the column `IS_ERASED`, which is true for the rows that hold an erased ID."""
    raw = _with_column(raw, IS_ERASED, F.lit(False))
    if not forgotten or not any(forgotten.digests.values()):
        return raw
    for field, digests in forgotten.digests.items():
        for origin in forgotten.origins[field]:  # each column or SQL expression that the field has been read from
            # The SQL of a feature sees the columns as they are, and that of `users.id` sees them as normalized text.
            # The ID may have come from either, so both are tried.
            variants = [(), ID_PARTS] if isinstance(origin, Sql) else [()]
            for text_types in variants:
                if with_ids := _with_ids(raw, origin, text_types):
                    has_erased_id = F.expr(f"exists(_ids, id -> {_is_listed('id', forgotten.salt, digests)})")
                    raw = _mark_rows(with_ids, F.col(MALFORMED).isNull() & has_erased_id)
    return _mark_rows(raw, _malformed_row_has_id(forgotten))


def _with_ids(raw: RawRows, origin: str | Sql, text_types: tuple[type, ...]) -> RawRows | None:
    """Add the array `_ids`, with the normalized ID and the ID as the file spells it. Return None if the files lack it.

    An `origin` that is SQL sees the columns of the Spark types `text_types` as normalized text.
    """
    if isinstance(origin, Sql):
        try:
            raw = with_computed(raw, "_computed_id", origin.sql, str(origin), text_types)
        except PipelineError:
            return None
        cell = F.col("_computed_id")
    else:
        try:
            cell = raw.column(origin)
        except NoColumn:
            return None
    text = raw.text(cell, str(origin))
    # The file's spelling still matches if the ID was erased before a setting or a release changed the normalization.
    written = F.trim(as_text(cell, text.kind))
    return _with_column(raw, "_ids", F.array_distinct(F.array(text.cell, written)))


def _malformed_row_has_id(forgotten: Forgotten) -> Column:
    """Return whether a row that could not be parsed holds an erased ID anywhere.

    Such a row has no fields. Its text is cut into tokens, and each run of as many tokens as an erased ID has is hashed.
    """
    digests = [digest for listed in forgotten.digests.values() for digest in listed]
    is_listed = _is_listed("array_join(slice(tokens, start, length), '')", forgotten.salt, digests)
    at_start = f"exists(array({', '.join(map(str, forgotten.lengths_to_search()))}), length -> {is_listed})"
    anywhere = f"exists(sequence(1, greatest(size(tokens), 1)), start -> {at_start})"
    # Binding the tokens to a variable keeps Spark from tokenizing the row again for each start.
    bound = f"exists(array(regexp_extract_all({MALFORMED}, r'{JAVA_TOKEN}', 0)), tokens -> {anywhere})"
    return F.col(MALFORMED).isNotNull() & F.expr(bound)


def _is_listed(value: str, salt: str, digests: list[str]) -> str:
    """Return SQL that tests whether the salted hash of `value` is among the digests.

    It is SQL text rather than a `Column`, since each of the many literals would take a call to the JVM.
    """
    listed = "', '".join(re.findall("[0-9a-f]+", " ".join(digests)))  # only hex digits may get into the SQL
    return f"left(sha2('{salt}' || {value}, 256), {DIGITS}) IN ('{listed}')"


def _mark_rows(raw: RawRows, is_erased: Column) -> RawRows:
    frame = raw.frame.withColumn(IS_ERASED, F.col(IS_ERASED) | F.coalesce(is_erased, F.lit(False)))
    return replace(raw, frame=frame.drop("_computed_id", "_ids"))


def _with_column(raw: RawRows, name: str, column: Column) -> RawRows:
    return replace(raw, frame=raw.frame.withColumn(name, column))
