"""The user's SQL over columns that a text file leaves without types."""

import re
from dataclasses import replace
from itertools import combinations

from pyspark.errors import AnalysisException, ParseException
from pyspark.sql import Column
from pyspark.sql import functions as F
from pyspark.sql import types as T

from gme_pipeline.jobs.errors import PipelineError, one_line
from gme_pipeline.jobs.frames import named
from gme_pipeline.jobs.sources.cells import Cells

MOST_FLAGS = 4
COMPARED = r"\s*(?:[<>!=]=?|<>|between\s)\s*"


def with_sql(cells: Cells, target: str, sql: str, setting: str) -> Cells:
    """Adds the column `target`. Text is a number where it is compared with one, and a flag where it has to be.

    Left to itself, Spark finds '0.5' > 0 false, and NOT 'true' an error.
    """
    bare = re.sub(r"'[^']*'", "''", sql)

    def appears(name: str, before: str = "", after: str = "") -> bool:
        return bool(re.search(rf"{before}(?<![\w.])`?{re.escape(name)}`?(?![\w.]){after}", bare, re.IGNORECASE))

    used = [field for field in cells.own_fields if appears(field.name)]
    columns: dict[str, Column] = {}
    for name in (field.name for field in used if isinstance(field.dataType, T.StringType)):
        columns[name] = F.when(~named(name).isin(*cells.source.nulls), named(name))
        if appears(name, after=rf"{COMPARED}-?\d") or appears(name, before=rf"\d{COMPARED}"):
            columns[name] = columns[name].cast("decimal(38,9)")
    candidates = [field.name for field in used if isinstance(field.dataType, T.StringType | T.NumericType)]
    whole, errors = cells.frame.withColumn("_row", F.struct("*")), []
    for flags in (each for count in range(MOST_FLAGS + 1) for each in combinations(candidates, count)):
        typed = columns | {name: columns.get(name, named(name)).cast("boolean") for name in flags}
        try:
            return replace(cells, frame=whole.withColumns(typed).select("_row.*", F.expr(sql).alias(target)))
        except (AnalysisException, ParseException) as error:
            errors.append(error)
            if "DATATYPE_MISMATCH" not in str(error):
                break
    raise PipelineError(f"{cells.path}: {setting} fails: {one_line(errors[0])}")
