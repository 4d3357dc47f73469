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
SMALL_DAY_ROWS = 2_000
SMALL_LOAD_BYTES = 25e6
FULL_FILE_ROWS = 100_000  # a stored file with this many rows is large enough
# Spark divides a file among tasks in splits of this range of sizes, if the file's format allows.
LEAST_SPLIT_BYTES = 2**22
MOST_SPLIT_BYTES = 2**27
LARGEST_BYTES = 2**28  # a source file that Spark cannot split must not become one huge stored file


class FileLayout(Enum):
    """The ways in which a load's rows can be grouped into files."""

    SHUFFLED = auto()  # Spark gathers each day's rows before it writes them
    AS_READ = auto()  # each task writes the rows that it read, which fill files without a shuffle
    ON_DRIVER = auto()  # the driver writes, since Spark takes longer to open a file than to fill it with a small day


def file_layout_for(load: Load, driver_rows: int, cores: int, is_first: bool) -> FileLayout:
    """Return the cheapest way to group this load's rows into files of a good size.

    `driver_rows` is the most rows that the driver may take. `is_first` says that the stream has no stored events yet.
    """
    deliveries = load.plan.deliveries  # each is one source file's rows of one day
    rows = load.rows
    days = len({delivery.day for delivery in deliveries})
    read_bytes = sum(file.bytes for file in {delivery.file for delivery in deliveries})
    # Rows stay in the tasks that read them unless stored rows are merged in, or deduplication needs a shuffle.
    stays_in_reading_tasks = not load.removed and load.repeated_keys <= MOST_BROADCAST_KEYS
    has_many_small_days = days >= MANY_DAYS and rows <= days * SMALL_DAY_ROWS
    fits_on_driver = rows <= driver_rows and read_bytes <= SMALL_LOAD_BYTES
    if is_first and has_many_small_days and fits_on_driver:
        return FileLayout.ON_DRIVER
    sizes = [delivery.file.bytes for delivery in deliveries]
    split_bytes = min(max(read_bytes / cores, LEAST_SPLIT_BYTES), MOST_SPLIT_BYTES)
    splits = sum(math.ceil(size / split_bytes) for size in sizes)
    are_splits_full = rows >= FULL_FILE_ROWS * splits
    if stays_in_reading_tasks and are_splits_full and max(sizes, default=0) <= LARGEST_BYTES:
        return FileLayout.AS_READ
    return FileLayout.SHUFFLED


def write_day_files(
    staging: Staging, table: Table, rows: DataFrame, layout: FileLayout, path_for: Callable[[str, str], str]
) -> None:
    """Write the rows as files that each hold one event day and one night of arrival.

    `rows` have the table's columns, their day as `ds`, and as `_arrived` the first night that may use them.
    `path_for(ds, arrived)` returns the path of a new file.
    """
    warehouse = staging.warehouse
    if layout is FileLayout.ON_DRIVER:
        ordered = rows.toArrow().sort_by([("ds", "ascending"), ("_arrived", "ascending")])
        keys = zip(ordered["ds"].to_pylist(), ordered["_arrived"].to_pylist(), strict=True)
        start = 0
        for (day, arrived), group in groupby(keys):
            file_rows = ordered.slice(start, len(list(group)))
            warehouse.write(table, path_for(day, arrived), [file_rows])
            start += len(file_rows)
        return
    if layout is not FileLayout.AS_READ:
        rows = rows.hint("rebalance", "ds", "_arrived")
    scratch = staging.scratch(table.name)
    rows.write.partitionBy("ds", "_arrived").parquet(hadoop_path(scratch))
    for file in warehouse.parquet_files(scratch):
        # Spark's paths end in ds=<day>/_arrived=<night>/<file>.
        day, arrived = (folder.partition("=")[2] for folder in file.split("/")[-3:-1])
        warehouse.storage.install(file, path_for(day, arrived))
