"""A standalone Spark master, and one worker of two cores."""

import os

from airflow_home import BIN
from processes import free_port, wait_for_port


def start_spark(servers):
    port = free_port()
    env = {
        "PATH": f"{BIN}:{os.environ['PATH']}",
        "SPARK_LOCAL_IP": "127.0.0.1",
        "SPARK_MASTER_OPTS": "-Dspark.master.rest.enabled=false",
    }
    deploy, here, master = (
        "org.apache.spark.deploy",
        ["--host", "127.0.0.1", "--webui-port", 0],
        f"spark://127.0.0.1:{port}",
    )
    servers.start("spark-master", BIN / "spark-class", f"{deploy}.master.Master", *here, "--port", port, env=env)
    wait_for_port(port)
    worker = ["--cores", 2, "--memory", "2g", "--work-dir", servers.folder / "spark-work", master]
    servers.start("spark-worker", BIN / "spark-class", f"{deploy}.worker.Worker", *here, *worker, env=env)
    return master
