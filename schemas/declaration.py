"""How a table is declared, and the schemas that follow from a declaration."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import pyarrow as pa

from gme_pipeline.schemas.sources import Features

if TYPE_CHECKING:
    from pyspark.sql.types import StructType

WORDS = pa.list_(pa.string())
FLOATS = pa.list_(pa.float32())
FEATURE_TYPES = {"category": pa.string(), "number": pa.float64(), "text": WORDS, "list": WORDS, "vector": FLOATS}


@dataclass(frozen=True)
class Column:
    """One column of a table. The gates check its values against the last three fields."""

    name: str
    type: pa.DataType
    meaning: str  # for the docs
    required: bool = True  # False if it may be null
    minimum: float | None = None
    allowed: tuple[str | int, ...] = ()  # its only values; empty allows any


@dataclass(frozen=True)
class Table:
    """A table partitioned by `ds`, which its folder names hold and its files do not."""

    name: str
    step: str  # the step that writes it
    row: str  # what one row stands for, for the docs
    columns: tuple[Column, ...]
    key: tuple[str, ...] = ()  # the columns that together identify a row
    extras: str = ""  # which of the user's features follow the declared columns, for the docs

    def with_fields(self, fields: Features) -> "Table":
        """Return the table with a further, nullable column for each of these features of the user's."""
        added = (Column(name, FEATURE_TYPES[field.type], meaning="", required=False) for name, field in fields.items())
        return self.with_columns(*added)

    def with_columns(self, *added: Column) -> "Table":
        return replace(self, columns=(*self.columns, *added))

    def only(self, *names: str) -> "Table":
        """Return the table with only these columns, in order to read fewer."""
        return replace(self, columns=tuple(column for column in self.columns if column.name in names))

    def without(self, *names: str) -> "Table":
        return replace(self, columns=tuple(column for column in self.columns if column.name not in names))

    @property
    def arrow_schema(self) -> pa.Schema:
        return pa.schema((column.name, column.type) for column in self.columns)

    @property
    def spark_schema(self) -> "StructType":
        from pyspark.sql.pandas.types import from_arrow_schema

        return from_arrow_schema(self.arrow_schema)
