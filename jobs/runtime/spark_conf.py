"""The properties that Spark is launched with, by `gme` or by `spark-submit`."""

import sys
from collections.abc import Collection
from pathlib import Path

from gme_pipeline.jobs.runtime.connectors import connector_conf
from gme_pipeline.schemas.settings import Spark

OURS = "spark.gme.launched"  # marks an application that we may stop


def launch_conf(spark: Spark, addresses: Collection[str] = ()) -> dict[str, str]:
    log_config = Path(__file__).with_name("log4j2.properties").as_uri()
    conf = {
        OURS: "true",
        "spark.driver.memory": "2g",
        "spark.driver.defaultJavaOptions": f"-Dlog4j2.configurationFile={log_config} -XX:+UseParallelGC",
        "spark.ui.enabled": "false",
        "spark.ui.showConsoleProgress": str(sys.stderr.isatty()).lower(),
        "spark.python.sql.dataFrameDebugging.enabled": "false",
        "spark.sql.parquet.outputTimestampType": "TIMESTAMP_MICROS",
        "spark.sql.sources.parallelPartitionDiscovery.threshold": "10000",
        "spark.sql.execution.arrow.maxRecordsPerBatch": "100000",
        "spark.sql.optimizer.canChangeCachedPlanOutputPartitioning": "true",
        # A value that does not parse becomes null, and its row goes to quarantine.
        "spark.sql.ansi.enabled": "false",
        "spark.sql.legacy.timeParserPolicy": "CORRECTED",
        # With pruning, whether a row is ragged would depend on the columns that a query reads.
        "spark.sql.csv.parser.columnPruning.enabled": "false",
        "spark.sql.legacy.parquet.nanosAsLong": "true",  # pandas writes nanoseconds
        "spark.sql.legacy.javaCharsets": "true",  # for cp1252
        # Spark's defaults, which a cluster or a program's own session may have changed.
        "spark.sql.caseSensitive": "false",
        "spark.sql.files.ignoreCorruptFiles": "false",
        "spark.sql.files.ignoreMissingFiles": "false",
    }
    if spark.master.startswith("local"):
        conf |= {
            "spark.driver.host": "127.0.0.1",
            "spark.driver.bindAddress": "127.0.0.1",
            "spark.sql.shuffle.partitions": "16",
        }
    conf |= connector_conf(() if spark.own_connectors else addresses)
    given = {key: str(value).lower() if isinstance(value, bool) else value for key, value in spark.conf.items()}
    if "spark.jars" in conf.keys() & given:
        given["spark.jars"] += f",{conf['spark.jars']}"
    return conf | given
