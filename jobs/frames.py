"""Helpers for naming columns and paths, and for reading tables, in Spark."""

import os
import re
from collections.abc import Iterable
from pathlib import Path

from pyspark.sql import Column, DataFrame, SparkSession
from pyspark.sql import functions as F

from gme_pipeline.schemas.addresses import is_address, parts_of
from gme_pipeline.schemas.declaration import Table


def spark_quoted(name: str) -> str:
    """Return the name as a quoted identifier of Spark SQL."""
    return "`" + name.replace("`", "``") + "`"


def quoted_column(name: str) -> Column:
    """Return the column with exactly this name, which may hold dots, spaces or backticks."""
    return F.col(spark_quoted(name))


def hadoop_path(path: str) -> str:
    """Return the path as a URI that Hadoop understands.

    A local path needs its scheme too, since the default file system may be another, as on YARN.
    """
    if path.startswith("az://"):
        _, container, key = parts_of(path)
        return f"abfss://{container}@{os.environ['AZURE_STORAGE_ACCOUNT_NAME']}.dfs.core.windows.net/{key}"
    return path if is_address(path) else f"file://{Path(path).absolute()}"


def literal_paths(paths: Iterable[str]) -> list[str]:
    """Return the paths as Hadoop URIs with glob characters escaped, since Spark takes every path for a glob."""
    return [re.sub(r"([\\*?\[\]{}])", r"\\\1", hadoop_path(path)) for path in paths]


def read_table(spark: SparkSession, table: Table, files: Iterable[str]) -> DataFrame:
    paths = literal_paths(files)
    if not paths:
        return spark.createDataFrame(table.arrow_schema.empty_table(), table.spark_schema)
    return spark.read.schema(table.spark_schema).parquet(*paths)


def cast_to_table(frame: DataFrame, table: Table, *extra: str) -> DataFrame:
    """Select the table's columns with their declared types, followed by the `extra` columns."""
    columns = [quoted_column(field.name).cast(field.dataType).alias(field.name) for field in table.spark_schema]
    return frame.select(*columns, *extra)


def day_of(time: Column | str) -> Column:
    """Return a timestamp's day as an ISO string, in the Spark session's time zone."""
    return F.date_format(time, "yyyy-MM-dd")
