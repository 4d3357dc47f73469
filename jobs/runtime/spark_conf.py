"""The properties that Spark is launched with, by `gme` or by `spark-submit`."""

import math
import os
import re
import shlex
import sys
from collections.abc import Collection
from pathlib import Path

from gme_pipeline.jobs.runtime.connectors import connector_conf
from gme_pipeline.schemas.secrets import PASSWORD, SECRET_NAME, mask_secrets
from gme_pipeline.schemas.sections import Spark

OURS = "spark.gme.launched"  # marks an application that we may stop
REDACTION = "spark.redaction.regex"
JAVA_OPTIONS = "spark.driver.defaultJavaOptions"
# Without this option, the long method that Spark generates to parse a row would stay interpreted.
HUGE_METHODS = "-XX:-DontCompileHugeMethods"
# Below these sizes, compiling costs more than it saves: first the JVM's optimizing compiler, then Spark's own.
SMALL_BYTES = 50e6
TINY_BYTES = 5e6
LARGE_BYTES = 2e9  # above this size, a few partitions of a shuffle would each outgrow the heap
# These turn off the JVM's optimizing compiler and its check of bytecode. Stopping at level 1 also shrinks the code
# cache, which Spark would then fill, so its size is set back.
QUICK_START = (
    "-XX:TieredStopAtLevel=1 -XX:ReservedCodeCacheSize=240m "
    "-XX:+UnlockDiagnosticVMOptions -XX:-BytecodeVerificationRemote"
)
ARCHIVE_VARIABLE = "GME_CLASS_ARCHIVE"
INTERPRETED = {  # for a tiny input, Spark generates no code
    "spark.sql.shuffle.partitions": "2",
    "spark.sql.codegen.wholeStage": "false",
    "spark.sql.codegen.factoryMode": "NO_CODEGEN",
}


def class_archive() -> Path:
    """Return the file in which `gme precompile` keeps Spark's classes, ready to be mapped into a JVM."""
    return Path(os.environ.get(ARCHIVE_VARIABLE) or f"{sys.prefix}/share/gme/spark-classes.jsa").absolute()


def launch_conf(spark: Spark, addresses: Collection[str] = (), input_bytes: float = math.inf) -> dict[str, str]:
    """Return the properties to launch Spark with.

    `addresses` are the URLs in buckets that it must read. `input_bytes` is the most that it may read, measured as
    uncompressed text, or infinity if that is unknown.
    """
    log_config = Path(__file__).with_name("log4j2.properties").as_uri()
    conf = {
        OURS: "true",
        "spark.driver.memory": "2g",
        JAVA_OPTIONS: f"-Dlog4j2.configurationFile={log_config} -XX:+UseParallelGC {HUGE_METHODS}",
        # A Java object stream keeps all it has written in memory until a reset. A cache on disk writes whole batches.
        "spark.serializer.objectStreamReset": "1",
        "spark.ui.enabled": "false",
        "spark.ui.showConsoleProgress": str(sys.stderr.isatty()).lower(),
        "spark.python.sql.dataFrameDebugging.enabled": "false",
        "spark.sql.parquet.outputTimestampType": "TIMESTAMP_MICROS",
        "spark.sql.sources.parallelPartitionDiscovery.threshold": "10000",
        "spark.sql.execution.arrow.maxRecordsPerBatch": "100000",
        "spark.sql.optimizer.canChangeCachedPlanOutputPartitioning": "true",
        "spark.sql.inMemoryColumnarStorage.compressed": "false",  # a cache is read a few times, and soon dropped
        "spark.sql.constraintPropagation.enabled": "false",  # it takes long to plan over many features
        "spark.sql.adaptive.maxShuffledHashJoinLocalMapThreshold": "64MB",  # so that the join of users needs no sort
        "spark.sql.maxConcurrentOutputFileWriters": "4",  # so that a task with few days does not sort its rows
        # A value that does not parse becomes null, and its row goes to quarantine.
        "spark.sql.ansi.enabled": "false",
        "spark.sql.legacy.timeParserPolicy": "CORRECTED",
        # With pruning, whether a row has the wrong number of fields would depend on the columns that a query reads.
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
    if spark.is_in_process:
        if input_bytes < SMALL_BYTES:
            conf[JAVA_OPTIONS] += f" {QUICK_START}"
        archive = class_archive()
        if os.access(archive, os.R_OK):  # the JVM ignores a damaged or outdated archive
            option = shlex.quote(f"-XX:SharedArchiveFile={archive}")
            conf[JAVA_OPTIONS] += f" {option} -XX:+VerifySharedSpaces -Xlog:cds*=off"
        if LARGE_BYTES < input_bytes < math.inf:
            conf["spark.sql.shuffle.partitions"] = "128"
        if input_bytes < TINY_BYTES:
            conf |= INTERPRETED
    conf |= connector_conf(() if spark.own_connectors else addresses)
    user_conf = {key: str(value).lower() if isinstance(value, bool) else value for key, value in spark.conf.items()}
    if "spark.jars" in conf and "spark.jars" in user_conf:
        user_conf["spark.jars"] += f",{conf['spark.jars']}"
    return conf | user_conf | {REDACTION: redaction_pattern(spark)}


def redaction_pattern(spark: Spark) -> str:
    """Return the pattern of the properties that Spark must hide from its event log and its UI.

    Spark hides a property whose name or value matches. Its default misses `fs.azure.account.key`, a password in a URL,
    and a secret that `${NAME}` put under an ordinary name.
    """
    holding_secrets = [re.escape(name) for name, value in spark.conf.items() if mask_secrets(str(value)) != str(value)]
    user_patterns = [str(spark.conf[REDACTION])] if REDACTION in spark.conf else []
    return "(?i)" + "|".join([SECRET_NAME.pattern, PASSWORD.pattern, *holding_secrets, *user_patterns])
