"""The `gme` process: its help and its errors."""

import os
import socket
import subprocess
import sys

import pytest
from project import FIRST, ROOT, Project, csv_of
from py4j.clientserver import ClientServer, JavaParameters, PythonParameters

from gme_pipeline.jobs.errors import one_line
from gme_pipeline.jobs.runtime.threads import share_cores


def gme(*arguments, **env):
    command = [sys.executable, "-m", "gme_pipeline.jobs", *map(str, arguments)]
    return subprocess.run(command, env=os.environ | env, capture_output=True, text=True, check=False)


def test_help_loads_nothing_heavy():
    done = gme("--help", PYTHONPROFILEIMPORTTIME="1")
    loaded = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "typer" in loaded and not loaded & {"numpy", "pydantic", "pyspark", "torch"}
    assert all(name in done.stdout for name in ("demo", "run", "ingest", "predict", "rollback", "benchmark"))


@pytest.mark.parametrize(
    ("cores", "given", "expected"),
    [
        (2, {}, {"OMP_WAIT_POLICY": "PASSIVE", "MKL_NUM_THREADS": "1"}),
        (8, {}, {"OMP_WAIT_POLICY": "PASSIVE"}),
        (2, {"OMP_WAIT_POLICY": "ACTIVE"}, {"OMP_WAIT_POLICY": "ACTIVE"}),
    ],
)
def test_threads_sleep_unless_the_user_says_otherwise(monkeypatch, cores, given, expected):
    with monkeypatch.context() as patch:
        patch.setattr(os, "environ", environment := dict(given))
        patch.setattr(os, "cpu_count", lambda: cores)
        share_cores()
    assert environment == expected


def test_a_mistake_is_one_line(tmp_path):
    done = gme("run", "--date", FIRST, "-c", Project(tmp_path, split={"treshold": 1}).config)
    assert done.returncode == 65
    assert done.stderr.splitlines() == [
        f"Error: {tmp_path}/gme.yml: split: unknown key 'treshold'; did you mean 'threshold'?"
    ]


def test_missing_java_is_one_line(tmp_path):
    (project := Project(tmp_path)).write(f"logs/{FIRST}.csv", csv_of(f"a,{FIRST},0"))
    done = gme("ingest", "--date", FIRST, "-c", project.config, JAVA_HOME=str(tmp_path))
    made = subprocess.run(
        ["make", "java", f"JAVA_HOME={tmp_path}"], cwd=ROOT, capture_output=True, text=True, check=False
    )
    assert done.returncode == 65 and len(done.stderr.splitlines()) == 2 and made.returncode
    assert "apt-get install openjdk-17" in done.stderr and "apt-get install openjdk-17" in made.stderr


def test_the_demo_leaves_a_folder_with_other_files_alone(tmp_path):
    (tmp_path / "gme.yml").write_text("mine")
    assert "holds other files" in gme("demo", "--dir", tmp_path).stderr
    assert os.listdir(tmp_path) == ["gme.yml"]


def test_a_jvm_that_has_ended_is_named():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        gateway = ClientServer(JavaParameters(port=unused.getsockname()[1]), PythonParameters(port=0, eager_load=False))
        with pytest.raises(ConnectionError) as raised:
            gateway.jvm.java.lang.System.nanoTime()
    assert "spark.driver.memory" in one_line(raised.value)
    assert one_line(ConnectionError("the store is down")) == "ConnectionError: the store is down"
