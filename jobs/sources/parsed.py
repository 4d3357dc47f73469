"""What parsing a column gives: its values, and messages about those that cannot be used."""

from dataclasses import dataclass

from pyspark.sql import Column
from pyspark.sql import functions as F

NO_NUMBER = ("na", "n/a", "nan", "null", "none", "-", "\\n")  # marks for a missing number, in lower case


@dataclass(frozen=True)
class Parsed:
    """A parsed column, with expressions that say what is wrong with each value."""

    value: Column
    problem: Column | None = None  # why the value is unusable, which makes its row faulty
    ambiguity: Column | None = None  # why the whole file needs a setting, which stops the load
    cut: Column | None = None  # whether the value was truncated
    doubt: Column | None = None  # why it may be misread, which gives a warning


def describe_value(column: str, text: Column, finding: str) -> Column:
    return F.concat(F.lit(f"column '{column}' holds '"), F.left(text, F.lit(80)), F.lit(f"', {finding}"))
