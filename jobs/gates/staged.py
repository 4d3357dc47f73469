"""Passes over a table's staged files: in DuckDB, or for a large table on Spark's executors."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

import duckdb
import pyarrow as pa

from gme_pipeline.jobs.warehouse import duck
from gme_pipeline.jobs.warehouse.staging import Staging
from gme_pipeline.schemas.declaration import Column, Table

if TYPE_CHECKING:
    from pyspark.sql import DataFrame, SparkSession

MOST_ROWS = 125_000  # Great Expectations validates at most this many rows
SOUND_ROWS = 100  # it validates this many rows of a large table in which SQL has found no row that could fail
# Given a number of rows, this returns a Spark session if they are enough to be worth one.
Executors = Callable[[int], "SparkSession | None"]


@dataclass(frozen=True)
class Staged:
    """One table's files that a step has written but not yet committed, with the queries that its gate runs on them."""

    staging: Staging
    table: Table
    files: list[str]
    executors: Executors

    @cached_property
    def footers(self) -> list[tuple[pa.Schema, int]]:
        """Each file's schema and number of rows."""
        opened = map(self.staging.warehouse.parquet, self.files)
        return [(file.schema_arrow, file.metadata.num_rows) for file in opened]

    @property
    def rows(self) -> int:
        return sum(rows for _, rows in self.footers)

    def quoted(self, name: str) -> str:
        """Return a column's name, quoted for the engine that reads this table."""
        if self._frame is None:
            return duck.quoted(name)
        from gme_pipeline.jobs.frames import spark_quoted

        return spark_quoted(name)

    def aggregate(self, *aggregates: str) -> tuple:
        """Return the values of these aggregates, which must be in SQL that both DuckDB and Spark accept."""
        if self._frame is not None:
            return tuple(self._frame.selectExpr(*aggregates).collect()[0])
        with self._relation() as rows:
            return rows.aggregate(", ".join(aggregates)).fetchall()[0]

    def digest_and_keys(self) -> tuple[str, int]:
        """Return a digest that is the same for the same rows in any order, and the number of distinct keys."""
        columns = ", ".join(map(self.quoted, self.table.arrow_schema.names))
        key = ", ".join(map(self.quoted, self.table.key))
        frame = self._frame
        if frame is not None:
            [digest] = self.aggregate(f"sum(xxhash64({columns})::DECIMAL(30))")
            keys = frame.selectExpr(*map(self.quoted, self.table.key)).distinct().count() if key else self.rows
            return str(digest), keys
        with self._relation() as rows:
            [(digest,)] = rows.aggregate(f"sum(hash({columns}))").fetchall()
            if not key:
                return str(digest), self.rows
            # Unlike this query, `count(DISTINCT ...)` runs out of memory instead of spilling.
            [(keys,)] = rows.select(f"hash({key})").distinct().count("*").fetchall()
            if keys < self.rows:  # the repeat may be just a hash collision, so count the keys themselves
                [(keys,)] = rows.select(key).distinct().count("*").fetchall()
            return str(digest), keys

    def rows_to_validate(self) -> pa.Table:
        """Return the required columns. Of a large table, return only the rows that could fail, or else a few others."""
        columns = [column for column in self.table.columns if column.required]
        names = [self.quoted(column.name) for column in columns]
        is_suspect = " OR ".join(map(self._is_suspect, columns)) or "false"
        if self._frame is not None:
            rows = self._frame.selectExpr(*names)
            suspects = rows.where(is_suspect).limit(MOST_ROWS).toArrow()
            return suspects if len(suspects) else rows.limit(SOUND_ROWS).toArrow()
        if self.rows <= MOST_ROWS:
            return self.staging.warehouse.read(self.table.only(*(column.name for column in columns)), self.files)
        with self._relation() as relation:
            required = relation.select(", ".join(names))
            suspects = required.filter(is_suspect).limit(MOST_ROWS).to_arrow_table()
            return suspects if len(suspects) else required.limit(SOUND_ROWS).to_arrow_table()

    def _is_suspect(self, column: Column) -> str:
        """Return the SQL condition for a value that could fail the column's expectations."""
        name = self.quoted(column.name)
        faults = [f"{name} IS NULL"]
        if pa.types.is_floating(column.type):
            faults.append(f"isnan({name})")
        if column.minimum is not None:
            faults.append(f"{name} < {column.minimum}")
        if column.allowed:
            faults.append(f"{name} NOT IN ({', '.join(map(repr, column.allowed))})")
        return " OR ".join(faults)

    @cached_property
    def _frame(self) -> "DataFrame | None":
        """The files as a Spark frame, or None if DuckDB is to read them."""
        spark = self.executors(self.rows)
        if not spark:
            return None
        from gme_pipeline.jobs.frames import read_table

        return read_table(spark, self.table, self.files)

    @contextmanager
    def _relation(self) -> Iterator[duckdb.DuckDBPyRelation]:
        """Open the files in DuckDB: directly if they are on a disk, and through Arrow if they are in a bucket."""
        spill = self.staging.spill_folder()  # None in a bucket
        with duck.connect(spill) as connection:
            if spill:
                yield duck.read_parquet(connection, *self.files)
            else:
                yield connection.from_arrow(self.staging.warehouse.dataset(self.table, self.files))
