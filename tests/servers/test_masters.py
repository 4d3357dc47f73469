"""YARN and Kubernetes, as far as they can be tried without a cluster."""

import base64
import hashlib
import json
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from processes import Servers, output_of, wait_until
from project import FIRST, Project, csv_of

TASK = f"""
import datetime, types
from gme_pipeline.dags.operators import FLAGS
from gme_pipeline.dags.spark_step import SparkStep
run = types.SimpleNamespace(logical_date=datetime.datetime.fromisoformat("{FIRST}T00:00Z"), run_type="backfill")
SparkStep(task_id="ingest").execute({{"dag_run": run, "params": dict.fromkeys(FLAGS, False)}})
"""


def test_local_paths_are_found_under_another_default_file_system(spark, project):
    project.write(f"logs/{FIRST}.csv", csv_of(f"a,{FIRST},0", f"b,{FIRST},1"))
    spark.conf.set("fs.defaultFS", "viewfs://nothing-is-mounted/")
    try:
        project.run(FIRST, "ingest", "split")
    finally:
        spark.conf.unset("fs.defaultFS")
    assert project.rows("ad_split", FIRST, "ad_id", "clicks") == [("a", 0), ("b", 1)]


@pytest.mark.slow
def test_a_task_goes_to_yarn_in_client_mode_with_the_connector_and_without_a_key(s3, tmp_path):
    project = Project(tmp_path, warehouse="s3://gme/x", spark={"master": "yarn", "conf": {"spark.jars": "theirs.jar"}})
    project.write("spark/bin/spark-class", f'#!/bin/sh\nprintf "%s\\n" "$@" > {tmp_path}/asked').chmod(0o755)
    env = {"GME_CONFIG": str(project.config), "AIRFLOW_HOME": str(tmp_path), "SPARK_HOME": str(tmp_path / "spark")}
    output_of(sys.executable, "-c", TASK, **env)
    asked = (tmp_path / "asked").read_text()
    assert "SparkSubmit\n--master\nyarn\n" in asked and "--deploy-mode" not in asked and "made-up" not in asked
    assert "spark.jars=theirs.jar,file:" in asked and "hadoop-aws" in asked and f"ingest\n--date\n{FIRST}" in asked


@pytest.mark.long
def test_a_task_asks_kubernetes_for_executors(tmp_path):
    class Api(BaseHTTPRequestHandler):
        def do_GET(self):
            if self.headers["Upgrade"]:  # a watch, which is accepted and stays silent
                key = self.headers["Sec-WebSocket-Key"].encode() + b"258EAFA5-E914-47DA-95CA-C5AB0DC85B11"
                accept = base64.b64encode(hashlib.sha1(key).digest())
                self.wfile.write(b"HTTP/1.1 101 \r\nUpgrade: websocket\r\nConnection: Upgrade\r\n")
                self.wfile.write(b"Sec-WebSocket-Accept: " + accept + b"\r\n\r\n")
                self.rfile.read()
            else:
                self.answer(b'{"kind": "PodList", "apiVersion": "v1", "metadata": {}, "items": []}')

        def do_POST(self):
            created[self.path] = json.loads(body := self.rfile.read(int(self.headers["Content-Length"])))
            self.answer(body)

        def answer(self, body):
            self.wfile.write(b"HTTP/1.1 200 \r\nConnection: close\r\nContent-Length: %d\r\n\r\n%s" % (len(body), body))

    created, pods = {}, "/api/v1/namespaces/ads/pods"
    with ThreadingHTTPServer(("127.0.0.1", 0), Api) as api, Servers(tmp_path) as servers:
        threading.Thread(target=api.serve_forever, daemon=True).start()
        conf = {"spark.kubernetes.namespace": "ads", "spark.kubernetes.container.image": "gme-pipeline:0.1.0"}
        master = f"k8s://http://127.0.0.1:{api.server_port}"
        project = Project(tmp_path, spark={"master": master, "conf": conf | {"spark.driver.host": "127.0.0.1"}})
        project.write(f"logs/{FIRST}.csv", csv_of(f"a,{FIRST},0"))
        env = {"GME_CONFIG": str(project.config), "AIRFLOW_HOME": str(tmp_path), "KUBECONFIG": str(tmp_path / "none")}
        servers.start("task", sys.executable, "-c", TASK, env=env | {"SPARK_LOCAL_IP": "127.0.0.1"})
        wait_until(lambda: pods in created or servers.running[0].poll() is not None, "an executor's pod", 120)
        api.shutdown()
    assert pods in created, (tmp_path / "task.log").read_text()
    [container] = created[pods]["spec"]["containers"]
    assert (container["image"], container["args"]) == ("gme-pipeline:0.1.0", ["executor"])
