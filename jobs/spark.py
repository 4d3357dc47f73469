"""The Spark session, and reading and naming things in it."""

import logging
import os
import re
import shutil
import sys
from collections.abc import Iterable

from pyspark.errors import PySparkRuntimeError
from pyspark.sql import Column, DataFrame, SparkSession
from pyspark.sql import functions as F

from jobs.errors import PipelineError
from jobs.spark_conf import launch_conf
from schemas.declaration import Table
from schemas.settings import Spark

INSTALL_JAVA = "Spark needs Java 17 or 21: install it, e.g. `apt-get install openjdk-17-jre-headless`."


def require_java() -> None:
    home = os.environ.get("JAVA_HOME")
    if not shutil.which("java", path=f"{home}/bin" if home else None):
        raise PipelineError(INSTALL_JAVA + (f" JAVA_HOME is {home}, which has none." if home else ""))


def spark_session(spark: Spark, timezone: str = "UTC") -> SparkSession:
    """The process's one session, started on first use."""
    session = SparkSession.getActiveSession()
    if session is None:
        require_java()
        if spark.master.startswith("local"):
            os.environ.setdefault("SPARK_LOCAL_IP", "127.0.0.1")
        os.environ.setdefault("PYSPARK_PYTHON", sys.executable)
        for name in ("SQLQueryContextLogger", "DataFrameQueryContextLogger"):
            logging.getLogger(name).disabled = True  # they print the Java stack of errors that we handle
        builder = SparkSession.builder.appName("gme").master(spark.master)
        try:
            session = builder.config(map=dict(launch_conf(spark))).getOrCreate()
        except PySparkRuntimeError as error:
            raise PipelineError(f"Spark did not start; check `spark.conf`. {INSTALL_JAVA}") from error
    session.conf.set("spark.sql.session.timeZone", timezone)
    return session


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
