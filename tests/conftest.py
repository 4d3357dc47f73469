import fcntl
import json
import logging
import os
import pickle
import threading
from datetime import date
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest
from processes import Servers
from project import FIRST, SECOND, THIRD, UNRUN, Project
from ruamel.yaml import YAML
from s3_server import S3, environment, proxy_to

from gme_pipeline.jobs.runtime.spark_conf import INTERPRETED, QUICK_START
from gme_pipeline.jobs.runtime.threads import share_cores

share_cores()  # as the command does

os.environ.update(dict.fromkeys(("SPARK_SUBMIT_OPTS", "SPARK_DAEMON_JAVA_OPTS", "SPARK_LAUNCHER_OPTS"), QUICK_START))
SMALL_DATA = {"spark.executor.extraJavaOptions": QUICK_START} | INTERPRETED


@pytest.fixture(scope="session")
def spark():
    from gme_pipeline.jobs.runtime.spark import spark_session
    from gme_pipeline.schemas.sections import Spark

    logging.getLogger("py4j").setLevel(logging.WARNING)  # importing Airflow turns every logger up
    return spark_session(Spark(master="local[2]", conf=SMALL_DATA))


@pytest.fixture
def project(spark, tmp_path):
    return Project(tmp_path / "a folder $(x)")


def made_once(tmp_path_factory, make):
    """By whichever of xdist's workers asks first."""
    base = tmp_path_factory.getbasetemp()
    with ((base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / make.__name__).open("a+b") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        if not file.seek(0, os.SEEK_END):
            pickle.dump(make(tmp_path_factory.mktemp(make.__name__)), file)
        file.seek(0)
        return pickle.load(file)


@pytest.fixture(scope="session")
def synthetic(tmp_path_factory):
    """Settings for a small synthetic log, with absolute paths."""
    from gme_pipeline.jobs.cli.demo.run import write_demo
    from gme_pipeline.jobs.cli.demo.synthetic import Size

    def small_log(folder):
        size = Size(days=7, daily_impressions=4000, first_ads=100, daily_ads=10, users=200)
        write_demo(folder, date.fromisoformat(UNRUN), size)
        given = YAML(typ="safe").load(folder / "gme.yml")
        for source in ("impressions", "ads", "users"):
            given[source]["path"] = str(folder / given[source]["path"])
        model = {"generator": "gme-a", "retrain_every_days": 2, "rows_per_ad": 100}
        return given | {"split": {"threshold": 120}, "model": model, "spark": {"conf": SMALL_DATA}}

    return made_once(tmp_path_factory, small_log)


@pytest.fixture(scope="session")
def finished(spark, synthetic, tmp_path_factory):
    """Three nights of that log. Tests only read it."""

    def three_nights(folder):
        project = Project(folder, synthetic)
        for ds in (FIRST, SECOND, THIRD):
            project.run(ds)
        return project

    return made_once(tmp_path_factory, three_nights).copy(tmp_path_factory.mktemp("finished"))


@pytest.fixture
def copy(finished, tmp_path):
    return finished.copy(tmp_path / "copy $(x)")


@pytest.fixture(scope="session")
def evening(spark, tmp_path_factory):
    """A project after its first night, for tests of refreshes. They only read it."""
    from day import Day

    def first_night(folder):
        return Day.after_a_night(folder)

    return made_once(tmp_path_factory, first_night)


@pytest.fixture
def day(evening, tmp_path):
    return evening.copy(tmp_path / "a day $(x)")


@pytest.fixture
def webhook():
    """Gives its `answers`, as (status, headers), and then accepts."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"] or 0))
            status, headers = server.answers.pop(0) if server.answers else (200, {})
            server.requests.append((self.path, self.headers["Authorization"]))
            if body and status == 200:
                server.received.append(json.loads(body))
            self.send_response(status)
            for header in headers.items():
                self.send_header(*header)
            self.end_headers()

        do_GET = do_POST

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.answers, server.requests, server.received = [], [], []
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


@pytest.fixture(scope="session")
def s3(tmp_path_factory):
    with Servers(tmp_path_factory.mktemp("s3")) as servers, pytest.MonkeyPatch.context() as patch:
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        patch.delenv("AWS_SESSION_TOKEN", raising=False)
        server = S3(servers)
        for name, value in environment(server.port).items():
            patch.setenv(name, value)
        yield server


@pytest.fixture
def proxy(s3):
    """For the processes that get its `env`."""
    with proxy_to(s3.port) as proxy:
        proxy.env = environment(proxy.server_port) | {"GME_LEASE_SECONDS": "2"}
        yield proxy


@pytest.fixture
def public_data():
    def folder(name, address):
        path = Path(os.environ.get("GME_DATA", "")) / name
        if "GME_DATA" not in os.environ or not path.is_dir():
            pytest.skip(f"set GME_DATA to a folder that holds {name}/, from {address}")
        return path

    return folder
