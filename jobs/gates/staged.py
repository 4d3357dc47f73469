"""Passes over a table's staged files: in DuckDB, or for a large table on Spark's executors."""

import glob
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

MOST_ROWS, SOUND_ROWS = 125_000, 100
Executors = Callable[[int], "SparkSession | None"]  # for so many rows, if they are worth it


@dataclass(frozen=True)
class Staged:
    staging: Staging
    table: Table
    files: list[str]
    executors: Executors

    @cached_property
    def footers(self) -> list[tuple[pa.Schema, int]]:
        """Each file's columns and rows."""
        opened = map(self.staging.warehouse.parquet, self.files)
        return [(file.schema_arrow, file.metadata.num_rows) for file in opened]

    @property
    def rows(self) -> int:
        return sum(rows for _, rows in self.footers)

    def quoted(self, name: str) -> str:
        return duck.quoted(name) if self._frame is None else "`" + name.replace("`", "``") + "`"

    def figures(self, *aggregates: str) -> tuple:
        """They are in the SQL that both engines speak."""
        if self._frame is not None:
            return tuple(self._frame.selectExpr(*aggregates).collect()[0])
        with self._relation() as rows:
            return rows.aggregate(", ".join(aggregates)).fetchall()[0]

    def digest_and_keys(self) -> tuple[str, int]:
        """A digest that is the same for the same rows in any order, and how many distinct keys they have."""
        columns, key = (", ".join(map(self.quoted, names)) for names in (self.table.arrow_schema.names, self.table.key))
        if (frame := self._frame) is not None:
            [digest] = self.figures(f"sum(xxhash64({columns})::DECIMAL(30))")
            keys = frame.selectExpr(*map(self.quoted, self.table.key)).distinct().count() if key else self.rows
            return str(digest), keys
        with self._relation() as rows:
            hashes = f"count(DISTINCT hash({key}))" if key else "count(*)"
            [(digest, keys)] = rows.aggregate(f"sum(hash({columns})), {hashes}").fetchall()
            if keys < self.rows:  # two keys may only share their hash
                [(keys,)] = rows.select(key).distinct().count("*").fetchall()
            return str(digest), keys

    def rows_to_validate(self) -> pa.Table:
        """The required columns. Of a large table only the rows that could fail, or else a few others."""
        columns = [column for column in self.table.columns if column.required]
        names = [self.quoted(column.name) for column in columns]
        is_suspect = " OR ".join(map(self._is_suspect, columns)) or "false"
        if self._frame is not None:
            rows = self._frame.selectExpr(*names)
            return rows.where(is_suspect).limit(MOST_ROWS).toArrow() or rows.limit(SOUND_ROWS).toArrow()
        if self.rows <= MOST_ROWS:
            return self.staging.warehouse.read(self.table.only(*(column.name for column in columns)), self.files)
        with self._relation() as relation:
            found = relation.select(", ".join(names))
            return (
                found.filter(is_suspect).limit(MOST_ROWS).to_arrow_table() or found.limit(SOUND_ROWS).to_arrow_table()
            )

    def _is_suspect(self, column: Column) -> str:
        name = self.quoted(column.name)
        faults = [f"{name} IS NULL", *[f"isnan({name})"] * pa.types.is_floating(column.type)]
        faults += [f"{name} < {column.minimum}"] * (column.minimum is not None)
        faults += [f"{name} NOT IN ({', '.join(map(repr, column.allowed))})"] * bool(column.allowed)
        return " OR ".join(faults)

    @cached_property
    def _frame(self) -> "DataFrame | None":
        if not (spark := self.executors(self.rows)):
            return None
        from gme_pipeline.jobs.frames import read_table

        return read_table(spark, self.table, self.files)

    @contextmanager
    def _relation(self) -> Iterator[duckdb.DuckDBPyRelation]:
        with duck.connect(spill := self.staging.spill_folder()) as connection:
            if spill:
                yield connection.read_parquet([*map(glob.escape, self.files)], hive_partitioning=False)
            else:
                yield connection.from_arrow(self.staging.warehouse.dataset(self.table, self.files))
