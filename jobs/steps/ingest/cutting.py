"""Cutting a load's rows into files, each of one day and one night of arrival."""

import math
from collections.abc import Callable
from enum import Enum, auto
from itertools import groupby

from pyspark.sql import DataFrame

from gme_pipeline.jobs.events.load import Load
from gme_pipeline.jobs.events.rows import MOST_BROADCAST_KEYS
from gme_pipeline.jobs.frames import hadoop_path
from gme_pipeline.jobs.warehouse.staging import Staging
from gme_pipeline.schemas.declaration import Table

MANY_DAYS, THIN_DAY_ROWS, THIN_BYTES = 30, 2_000, 25e6
FULL_FILE_ROWS = 100_000
LEAST_SPLIT_BYTES, MOST_SPLIT_BYTES = 2**22, 2**27  # as Spark shares a file out among tasks, if it can
LARGEST_BYTES = 2**28  # one that it cannot split must not become one huge file


class Cutting(Enum):
    SHUFFLED = auto()
    AS_READ = auto()  # each task holds so much of its days that a shuffle would gather nothing
    ON_DRIVER = auto()  # Spark takes longer to open a file than to fill it with a thin day


def cutting_for(load: Load, driver_rows: int, cores: int, is_first: bool) -> Cutting:
    deliveries, rows = load.plan.deliveries, load.rows
    days = len({delivery.day for delivery in deliveries})
    read_bytes = sum(file.bytes for file in {delivery.file for delivery in deliveries})
    is_as_read = not load.removed and load.repeated_keys <= MOST_BROADCAST_KEYS
    if is_first and days >= MANY_DAYS and rows <= min(days * THIN_DAY_ROWS, driver_rows) and read_bytes <= THIN_BYTES:
        return Cutting.ON_DRIVER
    sizes = [delivery.file.bytes for delivery in deliveries]
    split = min(max(read_bytes / cores, LEAST_SPLIT_BYTES), MOST_SPLIT_BYTES)
    are_full = rows >= FULL_FILE_ROWS * sum(math.ceil(size / split) for size in sizes)
    return Cutting.AS_READ if is_as_read and are_full and max(sizes, default=0) <= LARGEST_BYTES else Cutting.SHUFFLED


def cut(staging: Staging, table: Table, rows: DataFrame, cutting: Cutting, path_for: Callable[[str, str], str]) -> None:
    """`rows` have the table's columns, `ds` and `_arrived`. `path_for` names a new file of those two."""
    warehouse = staging.warehouse
    if cutting is Cutting.ON_DRIVER:
        held, start = rows.toArrow().sort_by([("ds", "ascending"), ("_arrived", "ascending")]), 0
        for key, equal in groupby(zip(held["ds"].to_pylist(), held["_arrived"].to_pylist(), strict=True)):
            warehouse.write(table, path_for(*key), [part := held.slice(start, len([*equal]))])
            start += len(part)
        return
    rows = rows if cutting is Cutting.AS_READ else rows.hint("rebalance", "ds", "_arrived")
    rows.write.partitionBy("ds", "_arrived").parquet(hadoop_path(scratch := staging.scratch(table.name)))
    for file in warehouse.parquet_files(scratch):
        warehouse.storage.install(file, path_for(*(folder.partition("=")[2] for folder in file.split("/")[-3:-1])))
