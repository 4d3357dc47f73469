"""Naming and reading things in Spark."""

import re
from collections.abc import Iterable

from pyspark.sql import Column, DataFrame, SparkSession
from pyspark.sql import functions as F

from gme_pipeline.schemas.declaration import Table


def named(name: str) -> Column:
    """A column by its literal name, which may hold dots, spaces or backticks."""
    return F.col("`" + name.replace("`", "``") + "`")


def literal_paths(paths: Iterable[str]) -> list[str]:
    """Spark takes every path for a glob."""
    return [re.sub(r"([\\*?\[\]{}])", r"\\\1", path) for path in paths]


def read_table(spark: SparkSession, table: Table, files: Iterable[str]) -> DataFrame:
    paths = literal_paths(files)
    if not paths:
        return spark.createDataFrame(table.arrow_schema.empty_table(), table.spark_schema)
    return spark.read.schema(table.spark_schema).parquet(*paths)


def conformed(frame: DataFrame, table: Table, *extra: str) -> DataFrame:
    columns = [named(field.name).cast(field.dataType).alias(field.name) for field in table.spark_schema]
    return frame.select(*columns, *extra)


def day_of(time: Column | str) -> Column:
    return F.date_format(time, "yyyy-MM-dd")
