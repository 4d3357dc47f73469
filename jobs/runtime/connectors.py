"""The jars and properties with which Spark reads buckets. Run as a script, it fetches the given schemes' jars.

An address is a URL in a bucket, and its scheme is `s3`, `gs` or `az`.
"""

import os
import sys
from collections.abc import Collection
from importlib.util import find_spec
from pathlib import Path

from gme_pipeline.jobs.console import say
from gme_pipeline.jobs.errors import PipelineError, one_line
from gme_pipeline.schemas.addresses import parts_of

MAVEN_CENTRAL = "https://repo.maven.apache.org/maven2"
CONNECTORS = {"s3": "hadoop-aws-*.jar", "gs": "hadoop-gcp-*.jar", "az": "hadoop-azure-*.jar"}
S3A = "org.apache.hadoop.fs.s3a"
CLOUD = "org.apache.spark.internal.io.cloud"
# Spark hands the driver's AWS keys to the executors itself, so that they are on no command line.
S3_CREDENTIALS = (
    f"{S3A}.TemporaryAWSCredentialsProvider,{S3A}.SimpleAWSCredentialsProvider,"
    "software.amazon.awssdk.auth.credentials.DefaultCredentialsProvider"
)


def connector_conf(addresses: Collection[str]) -> dict[str, str]:
    """Return the Spark properties for reading these addresses, and fetch the connectors that Spark lacks."""
    conf: dict[str, str] = {}
    schemes = sorted({scheme for scheme, _, _ in map(parts_of, addresses)})
    for address in addresses:
        scheme, _, _ = parts_of(address)
        if scheme == "s3":
            conf |= _s3_conf(address)
    if "gs" in schemes:
        conf["spark.hadoop.fs.gs.impl"] = "org.apache.hadoop.fs.gs.GoogleHadoopFileSystem"
        conf["spark.hadoop.fs.gs.auth.type"] = "APPLICATION_DEFAULT"
    pyspark_spec = find_spec("pyspark")
    pyspark_folder = Path((pyspark_spec and pyspark_spec.origin) or "").parent
    installed_jars = Path(os.environ.get("SPARK_HOME") or pyspark_folder, "jars")
    missing_schemes = [scheme for scheme in schemes if not any(installed_jars.glob(CONNECTORS[scheme]))]
    if jars := fetch_jars(missing_schemes):
        conf["spark.jars"] = ",".join(jar.as_uri() for jar in jars)
    return conf


def secret_conf() -> dict[str, str]:
    """Return the properties that hold secrets, which are set only after the session has started."""
    account = os.environ.get("AZURE_STORAGE_ACCOUNT_NAME")
    key = os.environ.get("AZURE_STORAGE_ACCOUNT_KEY")
    return {f"fs.azure.account.key.{account}.dfs.core.windows.net": key} if account and key else {}


def fetch_jars(schemes: Collection[str]) -> list[Path]:
    """Return the paths of these schemes' jars. Missing ones are downloaded and checked against their digests."""
    if not schemes:
        return []
    import pooch

    lines = map(str.split, Path(__file__).with_name("jars.txt").read_text().splitlines())
    digest_by_path = {path: digest for scheme, path, digest in lines if scheme in schemes}
    folder = Path(os.environ.get("GME_JARS") or pooch.os_cache("gme") / "jars").absolute()
    repository = os.environ.get("GME_MAVEN_URL", MAVEN_CENTRAL).rstrip("/")
    missing = [path for path in digest_by_path if not (folder / Path(path).name).exists()]
    if missing:
        say(f"  Fetching Spark's connector, {len(missing)} jars, into {folder}.")
        pooch.get_logger().setLevel("WARNING")
    for path in missing:
        try:
            pooch.retrieve(f"{repository}/{path}", digest_by_path[path], Path(path).name, folder)
        except (OSError, ValueError) as error:
            raise PipelineError(
                f"{Path(path).name} cannot be fetched into {folder}: {one_line(error)} Set GME_MAVEN_URL to a mirror, "
                "or GME_JARS to a folder that has the jars."
            ) from None
    return [folder / Path(path).name for path in digest_by_path]


def _s3_conf(address: str) -> dict[str, str]:
    from gme_pipeline.jobs.warehouse.objects import options  # an Airflow without buckets need not have obstore

    location = options(address)
    _, bucket, _ = parts_of(address)
    hadoop_conf = {
        "fs.s3.impl": f"{S3A}.S3AFileSystem",
        "fs.s3a.aws.credentials.provider": S3_CREDENTIALS,
        "fs.s3a.endpoint.region": location["region"],
        f"fs.s3a.bucket.{bucket}.endpoint.region": location["region"],
        "fs.s3a.input.stream.type": "classic",
        # Tasks upload to their files' final names, and the job completes the uploads: nothing is renamed.
        "fs.s3a.committer.name": "magic",
        "mapreduce.outputcommitter.factory.scheme.s3": f"{S3A}.commit.S3ACommitterFactory",
    }
    if "endpoint" in location:
        hadoop_conf |= {"fs.s3a.endpoint": location["endpoint"], "fs.s3a.path.style.access": "true"}
    return {f"spark.hadoop.{key}": value for key, value in hadoop_conf.items()} | {
        "spark.sql.sources.commitProtocolClass": f"{CLOUD}.PathOutputCommitProtocol",
        "spark.sql.parquet.output.committer.class": f"{CLOUD}.BindingParquetOutputCommitter",
    }


if __name__ == "__main__":
    fetch_jars(sys.argv[1:] or CONNECTORS)
