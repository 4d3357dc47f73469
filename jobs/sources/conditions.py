"""Evaluation of the user's SQL expressions over source columns, which have no types in a text file."""

import re
from dataclasses import replace
from itertools import combinations

from pyspark.errors import AnalysisException, ParseException
from pyspark.sql import Column
from pyspark.sql import functions as F
from pyspark.sql import types as T

from gme_pipeline.jobs.errors import PipelineError, one_line
from gme_pipeline.jobs.frames import quoted_column
from gme_pipeline.jobs.sources.dialect import fold_name
from gme_pipeline.jobs.sources.raw_rows import RawRows, as_seen
from gme_pipeline.schemas.sources import Sql

# An ID's SQL sees the columns of these types as normalized text, so that 7.0 and 7 give one ID whatever the format.
ID_PARTS = T.StringType, T.FractionalType
MOST_BOOLEANS = 4  # at most this many columns of one expression are cast to booleans
COMPARISON = r"\s*(?:[<>!=]=?|<>|between\s)\s*"


def with_sql(raw: RawRows, target: str, sql: str, setting: str) -> RawRows:
    """Evaluate a condition or a label's SQL, and add the result as the column `target`.

    A text column is cast to a number where it is compared with one, and to a boolean where the SQL needs one. Without
    these casts, Spark finds '0.5' > 0 false, and NOT 'true' an error. `setting` names the SQL in messages.
    """
    used = [field for field in raw.own_fields if _is_mentioned(field.name, sql)]
    columns: dict[str, Column] = {}
    for name in (field.name for field in used if isinstance(field.dataType, T.StringType)):
        columns[name] = F.when(~quoted_column(name).isin(*raw.source.nulls), as_seen(quoted_column(name)))
        if _is_mentioned(name, sql, after=rf"{COMPARISON}-?\d") or _is_mentioned(name, sql, before=rf"\d{COMPARISON}"):
            columns[name] = columns[name].cast("decimal(38,9)")
    candidates = [field.name for field in used if isinstance(field.dataType, T.StringType | T.NumericType)]
    errors = []
    # Only Spark's analyzer knows which columns must be booleans, so try each set of them, the smallest first.
    subsets = (subset for count in range(MOST_BOOLEANS + 1) for subset in combinations(candidates, count))
    for booleans in subsets:
        typed = columns | {name: columns.get(name, quoted_column(name)).cast("boolean") for name in booleans}
        try:
            return _evaluate(raw, target, sql, typed)
        except (AnalysisException, ParseException) as error:
            errors.append(error)
            if "DATATYPE_MISMATCH" not in str(error):
                break
    raise PipelineError(f"{raw.path}: {setting} fails: {one_line(errors[0])}")


def with_computed(raw: RawRows, target: str, sql: str, name: str, kinds: tuple[type, ...]) -> RawRows:
    """Evaluate the SQL of the ID, time or feature `name`, and add the result as the column `target`.

    The SQL sees the columns of the Spark types `kinds` as normalized text.
    """
    used = [
        field.name for field in raw.own_fields if isinstance(field.dataType, kinds) and _is_mentioned(field.name, sql)
    ]
    try:
        texts = {column: raw.text(quoted_column(column), column).cell for column in used}
        return _evaluate(raw, target, sql, texts)
    except (AnalysisException, ParseException) as error:
        raise PipelineError(f"{raw.path}: the sql of '{name}' fails: {one_line(error)}") from None


def is_used(column: str, origin: str | Sql) -> bool:
    """Say whether `origin`, which is a column's name or an SQL expression from the settings, reads this column."""
    return _is_mentioned(column, origin.sql) if isinstance(origin, Sql) else fold_name(column) == fold_name(origin)


def _is_mentioned(name: str, sql: str, before: str = "", after: str = "") -> bool:
    """Return whether the SQL names this column outside string literals, between the patterns `before` and `after`."""
    without_literals = re.sub(r"'[^']*'", "''", sql)
    pattern = rf"{before}(?<![\w.])`?{re.escape(name)}`?(?![\w.]){after}"
    return bool(name and re.search(pattern, without_literals, re.IGNORECASE))


def _evaluate(raw: RawRows, target: str, sql: str, inputs: dict[str, Column]) -> RawRows:
    """Add the SQL's value as the column `target`. For the SQL alone, `inputs` replace the columns of those names."""
    rows = raw.frame.withColumn("_row", F.struct("*")).withColumns(inputs)
    # `coalesce` changes no value. It is here because Spark refuses `explode` inside another function, and that would
    # multiply or drop rows.
    value = F.coalesce(F.expr(sql))
    return replace(raw, frame=rows.select("_row.*", value.alias(target)))
