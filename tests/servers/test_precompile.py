"""`gme precompile`, and the JVMs that find its archive."""

import os
import subprocess
import sys

import pytest
from project import Project

pytestmark = pytest.mark.slow
START = """
from gme_pipeline.jobs.runtime.spark import spark_session
from gme_pipeline.schemas.sections import Spark
print(spark_session(Spark()).range(5).count())
"""


def gme_precompile(tmp_path, archive):
    env, command = os.environ | {"GME_CLASS_ARCHIVE": str(archive)}, Project(tmp_path).command("precompile")[:-2]
    return subprocess.run(command, env=env, capture_output=True, text=True)


@pytest.mark.long
def test_spark_starts_from_the_archive_and_without_a_damaged_one(tmp_path):
    archive = tmp_path / "a folder" / "classes.jsa"

    def is_mapped():
        env = os.environ | {"GME_CLASS_ARCHIVE": str(archive), "SPARK_SUBMIT_OPTS": "-Xlog:class+load:file=loaded"}
        assert subprocess.check_output([sys.executable, "-c", START], env=env, cwd=tmp_path, text=True) == "5\n"
        return "org.apache.spark.SparkContext source: shared objects" in (tmp_path / "loaded").read_text()

    assert gme_precompile(tmp_path, archive).returncode == 0
    assert os.listdir(archive.parent) == [archive.name] and is_mapped()
    archive.chmod(0o600)
    with archive.open("r+b") as file:
        file.seek(archive.stat().st_size // 2)
        file.write(b"torn" * 1000)
    assert not is_mapped()


@pytest.mark.parametrize("place", ["gme.yml/classes.jsa", "."])
def test_a_place_that_cannot_be_written_is_named(tmp_path, place):
    refusal = gme_precompile(tmp_path, tmp_path / place)
    assert refusal.returncode == 65 and "Set GME_CLASS_ARCHIVE" in refusal.stderr


@pytest.mark.long
def test_a_java_that_writes_no_archive_is_reported(tmp_path, monkeypatch):
    monkeypatch.setenv("SPARK_SUBMIT_OPTS", "-Xshare:off")  # as one without its own base archive
    refusal = gme_precompile(tmp_path, tmp_path / "classes.jsa")
    assert refusal.returncode == 65 and "Java wrote no archive" in refusal.stderr
    assert os.listdir(tmp_path) == ["gme.yml"]
