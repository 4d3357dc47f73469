"""The two engines that run the deduplication SQL: Spark for a night, and DuckDB for a refresh.

A query names each view in braces, and is written in the SQL that both engines accept.
"""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence

import duckdb
import pyarrow as pa
import pyarrow.dataset as pads
from pyspark.sql import DataFrame, SparkSession

from gme_pipeline.jobs.frames import spark_quoted
from gme_pipeline.jobs.warehouse import duck

NUMBER, FLAG = pa.int64(), pa.bool_()


class Engine(ABC):
    def __init__(self, prefix: str) -> None:
        """Set the `prefix` that keeps this engine's views apart from others in the same session."""
        self.prefix = prefix

    @abstractmethod
    def define(self, name: str, query: str, cache: bool = False) -> None:
        """Define a view from a query. With `cache`, its result is computed only once."""

    @abstractmethod
    def fetch(self, query: str) -> list[tuple]:
        """Run a query, and return its rows."""

    @abstractmethod
    def register(self, name: str, table: pa.Table) -> None:
        """Define a view from an Arrow table."""

    @abstractmethod
    def columns(self, name: str) -> str:
        """Return a view's columns as a quoted list for SELECT."""

    def broadcast(self, name: str) -> None:  # noqa: B027
        """Say that a view is small, to an engine that would otherwise shuffle whatever is joined to it."""

    def register_rows(self, name: str, rows: Iterable[Sequence], **types: pa.DataType) -> None:
        """Define a view from rows of Python values. `types` gives the columns' names and types, in order."""
        records = [dict(zip(types, row, strict=True)) for row in rows]
        self.register(name, pa.Table.from_pylist(records, pa.schema(types)))

    def resolve(self, query: str) -> str:
        """Replace each `{view}` after FROM or JOIN with the view's prefixed name."""
        return re.sub(r"(?<=FROM |JOIN )\{(\w+)\}", rf"{self.prefix}_\1", query)


class SparkEngine(Engine):
    def __init__(self, spark: SparkSession, prefix: str) -> None:
        super().__init__(f"gme_{prefix}")
        self.spark = spark

    def define(self, name: str, query: str, cache: bool = False) -> None:
        rows = self.frame(query)
        # Unlike a cache, a checkpoint drops the query plan, which would grow exponentially as views build on views.
        self.register_frame(name, rows.localCheckpoint(eager=False) if cache else rows)

    def broadcast(self, name: str) -> None:
        self.register_frame(name, self.spark.table(f"{self.prefix}_{name}").hint("broadcast"))

    def fetch(self, query: str) -> list[tuple]:
        return [tuple(row) for row in self.frame(query).collect()]

    def register(self, name: str, table: pa.Table) -> None:
        self.register_frame(name, self.spark.createDataFrame(table).hint("broadcast"))

    def columns(self, name: str) -> str:
        names = self.spark.table(f"{self.prefix}_{name}").columns
        return ", ".join(map(spark_quoted, names))

    def register_frame(self, name: str, rows: DataFrame) -> None:
        rows.createOrReplaceTempView(f"{self.prefix}_{name}")

    def frame(self, query: str) -> DataFrame:
        return self.spark.sql(self.resolve(query))


class DuckEngine(Engine):
    def __init__(self, connection: duckdb.DuckDBPyConnection, prefix: str) -> None:
        super().__init__(prefix)
        self.connection = connection
        # Define the Spark functions that the queries use. The hashes need not be the same numbers as Spark's.
        # DuckDB's are unsigned, so one bit is shifted out to make them fit a BIGINT.
        connection.execute(
            "CREATE OR REPLACE MACRO xxhash64(a, b, c := 0, d := 0) AS "
            "(hash([hash(a), hash(b), hash(c), hash(d)]) >> 1)::BIGINT;"
            "CREATE OR REPLACE MACRO unix_micros(time) AS epoch_us(time)"
        )

    def define(self, name: str, query: str, cache: bool = False) -> None:
        kind = "TABLE" if cache else "VIEW"
        self.connection.execute(f"CREATE OR REPLACE {kind} {self.prefix}_{name} AS {self.resolve(query)}")

    def fetch(self, query: str) -> list[tuple]:
        return self.connection.execute(self.resolve(query)).fetchall()

    def register(self, name: str, table: pa.Table | pads.Dataset) -> None:
        self.connection.register(f"{self.prefix}_{name}", table)

    def columns(self, name: str) -> str:
        return ", ".join(map(duck.quoted, self.relation(f"SELECT * FROM {{{name}}}").columns))

    def relation(self, query: str) -> duckdb.DuckDBPyRelation:
        return self.connection.sql(self.resolve(query))
