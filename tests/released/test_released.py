"""What earlier releases stored and offered still works. `record.py` made these files with each release's own code."""

import json
import os
import shutil
import sys
import tarfile
from collections import Counter
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from processes import output_of
from project import DAYS, SECOND, THIRD, UNRUN, Project
from record import FOLDER

from gme_pipeline.jobs.api import PipelineError, read_vectors
from gme_pipeline.jobs.warehouse.storage import Disk
from gme_pipeline.schemas.tables import TABLES

HERE = Path(__file__).parent


@pytest.fixture
def unpack(spark, tmp_path):
    def project(name, moved=False):
        """Unless `moved`, as if it had been written here."""
        with tarfile.open(HERE / "format-1.tar.xz") as archive:
            archive.extractall(tmp_path, filter="data")
        found = Project(tmp_path, json.loads((tmp_path / f"{name}.yml").read_text()))
        found.warehouse = tmp_path / name
        if not moved:
            ledger = found.warehouse / "ledger.json"
            ledger.write_text(ledger.read_text().replace(str(FOLDER), str(tmp_path)))
            for path, file in json.loads(ledger.read_text())["files"].items():
                os.utime(path, ns=(file["modified_ns"],) * 2)
        return found

    return project


def assert_same_vectors(rows, expected):
    assert [row["ad_id"] for row in rows] == list(expected.ad_id)
    np.testing.assert_allclose([row["embedding"] for row in rows], np.stack(expected.embedding), atol=1e-3)


@pytest.mark.parametrize(("name", "moved"), [("ours", False), ("own-ranker", True)])
def test_a_released_warehouse_opens_whole_predicts_the_same_and_runs_its_next_night(unpack, name, moved):
    project = unpack(name, moved)
    folder, served = project.folder, project.published()
    for table in TABLES[1:]:
        stored = sum(len(pd.read_parquet(file)) for file in (project.warehouse / table.name).glob("*/*.parquet"))
        if stored:
            assert str(stored) in project.gme("show", "--sql", f"SELECT count(*) FROM {table.name.split('/')[-1]}")
    assert read_vectors(project.warehouse)["ds"][0].as_py() == THIRD
    assert served[0]["model_version"] in project.gme("explain", served[0]["ad_id"])

    project.gme("predict", "--date", THIRD, "--input", folder / f"logs/{UNRUN}.csv", "--output", folder / "p.parquet")
    expected = pd.read_parquet(folder / f"{name}-predicted.parquet")
    pd.testing.assert_frame_equal(pd.read_parquet(folder / "p.parquet"), expected, atol=1e-6)

    project.gme("refresh")
    assert project.current().impressions.sum() == 7 * 1500

    project.gme("run", "--date", UNRUN)
    assert_same_vectors(project.published(UNRUN), pd.read_parquet(folder / f"{name}-next.parquet"))
    assert project.published()[: len(served)] == served
    assert pd.read_parquet(project.warehouse / "impressions").groupby("ds", observed=True).size().tolist() == [1500] * 7


def test_a_released_rollback_holds_and_can_be_undone_into_feast(unpack):
    from feast import FeatureStore

    project = unpack("ours")
    assert [each["state"] for each in json.loads(project.gme("status", "--json"))["nights"]] == [
        "published",
        "withdrawn",
    ]
    with pytest.raises(PipelineError, match="withdrawn"):
        project.run(SECOND, "publish")
    project.gme("rollback", "--date", SECOND, "--undo")
    project.gme("rollback", "--date", THIRD)
    expected = pd.read_parquet(project.warehouse / f"vectors/ds={SECOND}")
    feast = FeatureStore(repo_path=str(project.warehouse / "feature_store/feast"))
    online = feast.get_online_features(["ad_embeddings:embedding"], [{"ad_id": ad} for ad in expected.ad_id])
    assert_same_vectors(online.to_df().to_dict("records"), expected)


@pytest.mark.parametrize("damaged", [False, True])
def test_a_released_rollback_holds_against_the_same_vectors_under_another_token(unpack, damaged):
    project = unpack("ours").change(feast=None)
    if damaged:
        (project.warehouse / "withdrawn.json").write_text("")
    manifest = project.warehouse / f"manifests/ds={SECOND}/score.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"token": "another"}))
    with pytest.raises(PipelineError, match="These very vectors were withdrawn"):
        project.run(SECOND, "publish")
    assert json.loads(project.gme("status", "--json"))["withdrawn_models"] == []


def test_every_released_name_flag_setting_column_and_task_is_still_there(tmp_path):
    env = {"GME_CONFIG": str(Project(tmp_path).config), "AIRFLOW_HOME": str(tmp_path / "airflow")}
    offered = output_of(sys.executable, HERE / "surface.py", cwd=tmp_path, **env).splitlines()
    assert sorted({*(HERE / "format-1.txt").read_text().splitlines()} - {*offered}) == []


def test_the_bare_names_are_the_same_objects_and_give_way_to_the_users_code(tmp_path):
    def python(*arguments):
        return output_of(sys.executable, *arguments, cwd=project.folder).strip()

    project = Project(tmp_path)
    project.write("schemas/event.json", "{}")
    same = "import schemas, gme_pipeline.schemas as ours; print(schemas.Settings is ours.Settings)"
    assert python("-c", same) == "True"
    assert "rollback" in python("-m", "jobs", "--help")
    project.write("schemas/event.py", "NAME = 'theirs'")
    project.write("jobs.py", "NAME = 'theirs'")
    assert python("-c", "import jobs, schemas.event; print(jobs.NAME, schemas.event.NAME)") == "theirs theirs"


@pytest.mark.slow
@pytest.mark.parametrize("installs", [0, 9])
def test_a_migration_that_is_killed_is_dropped_or_finished(unpack, monkeypatch, installs):
    project, install, left = unpack("ours"), Disk.install, iter(range(installs))
    before = [project.rows("impressions", day) for day in DAYS[:-1]]

    def dying(self, source, target):
        if ("_staging" not in target or target.endswith("journal.json")) and next(left, None) is None:
            shutil.copytree(project.warehouse, project.folder / "killed")
            monkeypatch.undo()
        install(self, source, target)

    monkeypatch.setattr(Disk, "install", dying)
    project.run(UNRUN, "ingest")
    project.change(warehouse="killed").warehouse = project.folder / "killed"
    project.run(UNRUN, "ingest")
    assert [project.rows("impressions", day) for day in DAYS[:-1]] == before
    assert [len(project.rows("origins", day)) for day in DAYS] == [1500] * 7
    assert json.loads((project.warehouse / "format.json").read_text()) == {"format_version": 2}


@pytest.mark.slow
@pytest.mark.parametrize(("name", "moved"), [("ours", False), ("own-ranker", True)])
def test_a_migration_takes_a_correction_and_a_new_feature_along(unpack, name, moved):
    project = unpack(name, moved).change(impressions={"features": {"device": "category"}})
    (project.folder / f"logs/{DAYS[0]}.csv").unlink()
    if not moved:
        file = project.folder / f"logs/{SECOND}.csv"
        file.write_text("".join(file.read_text().splitlines(keepends=True)[:-5]))
    project.run(UNRUN, "ingest")
    found = [Counter(bool(device) for (device,) in project.rows("impressions", day, "device")) for day in DAYS[1:]]
    assert found == [{True: 1500 - 5 * (day == SECOND and not moved)} for day in DAYS[1:]]
    assert len(project.rows("impressions", DAYS[0])) == 1500
