"""The wheel, beside a user's own packages and in an Airflow that has none of the heavy libraries."""

import json
import shutil
import sys
import sysconfig
from pathlib import Path

import pytest
from airflow_home import AirflowHome
from processes import output_of
from project import FIRST, ROOT, Project

pytestmark = pytest.mark.slow
HEAVY = ("torch", "pyspark", "great_expectations", "deltalake", "duckdb", "apache_airflow_providers_apache_spark")
THEIR_DAG = """
from airflow.sdk import DAG
from dags.common import NAME
from jobs.api import KIND
from schemas import VERSION

dag = DAG(f"{NAME}_{KIND}_{VERSION}")
"""


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    """By way of a source distribution."""
    folder = tmp_path_factory.mktemp("wheel")
    ignored = shutil.ignore_patterns(".*", "build", "warehouse-*")
    source = shutil.copytree(ROOT, folder / "source", symlinks=True, ignore=ignored)
    output_of(sys.executable, "-m", "build", "-o", folder, source)
    return next(folder.glob("*.whl"))


def environment(folder, wheel, without=()):
    """Holds the wheel, and links to the tests' own dependencies."""
    output_of(sys.executable, "-m", "venv", "--without-pip", folder)
    packages = next(folder.glob("lib/*/site-packages"))
    for each in Path(sysconfig.get_path("purelib")).iterdir():
        if "gme_pipeline" not in each.name and not each.name.startswith(without):
            (packages / each.name).symlink_to(each)
    output_of(sys.executable, "-m", "pip", "--python", folder / "bin/python", "install", "--no-deps", wheel)
    return folder / "bin/python"


@pytest.fixture(scope="module")
def python(wheel, tmp_path_factory):
    return environment(tmp_path_factory.mktemp("whole"), wheel)


def test_the_wheel_writes_the_demo_and_takes_only_its_own_names(python, tmp_path):
    output_of(python.with_name("gme"), "demo", "--nights", "0", cwd=tmp_path)
    assert len([*tmp_path.glob("demo/logs/*.csv")]) == 15 and [*python.parent.parent.glob("lib/*/*/gme_*/*/*/jars.txt")]
    [record] = python.parent.parent.glob("lib/*/site-packages/gme_pipeline-*/RECORD")
    names = {line.partition("/")[0].partition(",")[0] for line in record.read_text().splitlines()}
    assert names == {"..", "gme_core", "gme_pipeline", record.parent.name}


def test_their_dags_and_ours_all_parse(python, tmp_path):
    project = Project(tmp_path)
    theirs = {"dags/common.py": "NAME = 'their'", "jobs/api.py": "KIND = 'own'", "schemas/__init__.py": "VERSION = 2"}
    for name, text in (theirs | {"dags/__init__.py": "", "jobs/__init__.py": "", "theirs.py": THEIR_DAG}).items():
        project.write(f"airflow/dags/{name}", text)
    home = AirflowHome(project, PYTHONPATH=str(tmp_path / "airflow/dags"))
    for command in (["db", "migrate"], ["dags", "reserialize"], ["dags", "list", "-o", "json"]):
        listed = home.run(python, "-m", "airflow", *command)
    assert {each["dag_id"] for each in json.loads(listed.splitlines()[-1])} == {"gme_nightly", "their_own_2"}
    assert "impressions" in home.run(python.with_name("gme"), "show")


@pytest.mark.long
def test_an_airflow_without_torch_or_spark_runs_a_night_in_another_environment(finished, wheel, python, tmp_path):
    bare = environment(tmp_path / "bare", wheel, without=HEAVY)
    probe = "from importlib.util import find_spec; print(find_spec('torch'), find_spec('pyspark'))"
    assert output_of(bare, "-c", probe).split() == ["None", "None"]
    project = Project(tmp_path / "a folder $(x)", finished.given, airflow={"python": str(python)})
    home = AirflowHome(project)
    home.run(bare, "-m", "airflow", "db", "migrate")
    home.run(bare, "-m", "airflow", "dags", "test", "gme_nightly", FIRST)
    assert project.published() == finished.published(FIRST)
