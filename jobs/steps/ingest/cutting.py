"""Writing a load's rows as files that each hold one event day and one night of arrival."""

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

# The driver writes a first load itself if it has many days, few rows a day, and few bytes in all.
MANY_DAYS = 30
THIN_DAY_ROWS = 2_000
THIN_BYTES = 25e6
FULL_FILE_ROWS = 100_000
# Spark divides a file among tasks in splits of this range of sizes, if the file's format allows.
LEAST_SPLIT_BYTES = 2**22
MOST_SPLIT_BYTES = 2**27
LARGEST_BYTES = 2**28  # a source file that Spark cannot split must not become one huge stored file


class FileLayout(Enum):
    """The ways in which a load's rows can be grouped into files."""

    SHUFFLED = auto()
    AS_READ = auto()  # each task holds so much of its days that a shuffle would gather nothing
    ON_DRIVER = auto()  # Spark takes longer to open a file than to fill it with a thin day


def file_layout_for(load: Load, driver_rows: int, cores: int, is_first: bool) -> FileLayout:
    """Return the cheapest way to group this load's rows into files of a good size."""
    deliveries = load.plan.deliveries
    rows = load.rows
    days = len({delivery.day for delivery in deliveries})
    read_bytes = sum(file.bytes for file in {delivery.file for delivery in deliveries})
    is_as_read = not load.removed and load.repeated_keys <= MOST_BROADCAST_KEYS
    if is_first and days >= MANY_DAYS and rows <= min(days * THIN_DAY_ROWS, driver_rows) and read_bytes <= THIN_BYTES:
        return FileLayout.ON_DRIVER
    sizes = [delivery.file.bytes for delivery in deliveries]
    split_bytes = min(max(read_bytes / cores, LEAST_SPLIT_BYTES), MOST_SPLIT_BYTES)
    splits = sum(math.ceil(size / split_bytes) for size in sizes)
    are_splits_full = rows >= FULL_FILE_ROWS * splits
    if is_as_read and are_splits_full and max(sizes, default=0) <= LARGEST_BYTES:
        return FileLayout.AS_READ
    return FileLayout.SHUFFLED


def write_day_files(
    staging: Staging, table: Table, rows: DataFrame, cutting: FileLayout, path_for: Callable[[str, str], str]
) -> None:
    """Write the rows as files that each hold one event day and one night of arrival.

    `rows` have the table's columns, `ds` and `_arrived`. `path_for(ds, arrived)` returns the path of a new file.
    """
    warehouse = staging.warehouse
    if cutting is FileLayout.ON_DRIVER:
        ordered = rows.toArrow().sort_by([("ds", "ascending"), ("_arrived", "ascending")])
        keys = zip(ordered["ds"].to_pylist(), ordered["_arrived"].to_pylist(), strict=True)
        start = 0
        for (day, arrived), group in groupby(keys):
            part = ordered.slice(start, len(list(group)))
            warehouse.write(table, path_for(day, arrived), [part])
            start += len(part)
        return
    if cutting is not FileLayout.AS_READ:
        rows = rows.hint("rebalance", "ds", "_arrived")
    scratch = staging.scratch(table.name)
    rows.write.partitionBy("ds", "_arrived").parquet(hadoop_path(scratch))
    for file in warehouse.parquet_files(scratch):
        # Spark's paths end in ds=<day>/_arrived=<night>/<file>.
        day, arrived = (folder.partition("=")[2] for folder in file.split("/")[-3:-1])
        warehouse.storage.install(file, path_for(day, arrived))
