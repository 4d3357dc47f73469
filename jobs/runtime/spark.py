"""The Spark session."""

import math
import os
import shutil
import sys
from collections.abc import Collection, Iterator
from contextlib import contextmanager

from pyspark.errors import PySparkRuntimeError
from pyspark.logger import PySparkLogger
from pyspark.sql import SparkSession

from gme_pipeline.jobs.errors import PipelineError
from gme_pipeline.jobs.runtime.connectors import secret_conf
from gme_pipeline.jobs.runtime.spark_conf import OURS, launch_conf, redaction_pattern
from gme_pipeline.jobs.runtime.startup import expected_bytes, importing_meanwhile
from gme_pipeline.schemas.sections import Spark

TIME_ZONE = "spark.sql.session.timeZone"
SQL_REDACTION = "spark.sql.redaction.options.regex"
INSTALL_JAVA = "Spark needs Java 17 or 21: install it, e.g. `apt-get install openjdk-17-jre-headless`."


def require_java() -> None:
    home = os.environ.get("JAVA_HOME")
    if not shutil.which("java", path=f"{home}/bin" if home else None):
        raise PipelineError(INSTALL_JAVA + (f" JAVA_HOME is {home}, which has none." if home else ""))


def spark_session(spark: Spark, timezone: str = "UTC", addresses: Collection[str] = ()) -> SparkSession:
    """Return the process's one session, starting it on first use. It can read the buckets of these `addresses`."""
    session = _running()
    if session is None:
        require_java()
        if spark.master.startswith("local"):
            os.environ.setdefault("SPARK_LOCAL_IP", "127.0.0.1")
        os.environ.setdefault("PYSPARK_PYTHON", sys.executable)
        for name in ("SQLQueryContextLogger", "DataFrameQueryContextLogger"):
            PySparkLogger.getLogger(name).disabled = True  # they print the Java stack of errors that we handle
        builder = SparkSession.builder.appName("gme").master(spark.master)
        input_bytes = expected_bytes() if spark.is_in_process else math.inf
        builder = builder.config(map=dict(launch_conf(spark, addresses, input_bytes)))
        try:
            with importing_meanwhile():
                session = builder.getOrCreate()
        except PySparkRuntimeError as error:
            raise PipelineError(f"Spark did not start; check `spark.conf`. {INSTALL_JAVA}") from error
    session.conf.set(TIME_ZONE, timezone)
    secrets = secret_conf() if addresses else {}
    if secrets:
        _set_secrets(session, secrets, redaction_pattern(spark))
    return session


def _set_secrets(session: SparkSession, secrets: dict[str, str], pattern: str) -> None:
    """Set the secret properties, after making sure that Spark redacts them.

    Each query logs the session's properties, and a calling program's session was launched without our pattern.
    """
    current_pattern = session.conf.get(SQL_REDACTION) or ""
    if pattern not in current_pattern:
        session.conf.set(SQL_REDACTION, f"{current_pattern}|{pattern}")
    for key, value in secrets.items():
        session.conf.set(key, value)


def free_cores() -> None:
    """End the Spark application if we launched it on a cluster. The next step that needs Spark starts another."""
    if session := _running():
        context = session.sparkContext
        is_ours = context.getConf().get(OURS)
        if is_ours and not Spark(master=str(context.master)).is_in_process:
            session.stop()


@contextmanager
def borrowed_session(spark: Spark) -> Iterator[None]:
    """Apply our properties to the calling program's session, if it has one, and restore its own after the block."""
    session = _running()
    if not session:
        yield
        return
    conf = session.conf
    original = conf.getAll
    overrides = {key: value for key, value in launch_conf(spark).items() if conf.isModifiable(key)}
    try:
        for key, value in overrides.items():
            conf.set(key, value)
        yield
    finally:
        if _running() is session:
            for key in (*overrides, TIME_ZONE):
                if key in original:
                    conf.set(key, original[key])
                else:
                    conf.unset(key)


def _running() -> SparkSession | None:
    try:
        return SparkSession.active()
    except PySparkRuntimeError:
        return None
