"""A killed process leaves the files as they are at that instant. So each test copies the warehouse
before every move and every write of a journal, and treats each copy as the scene of a crash."""

import errno
import json

import pytest
from project import THIRD, UNRUN

from gme_pipeline.jobs.runtime.step_list import STEPS
from gme_pipeline.jobs.warehouse.feature_store import FeatureStore
from gme_pipeline.jobs.warehouse.files import Warehouse
from gme_pipeline.jobs.warehouse.staging import Staging
from gme_pipeline.jobs.warehouse.storage import Disk
from gme_pipeline.schemas.tables import HISTORY, TABLES

NIGHTLY = [table for table in TABLES if table.step != "publish"]


@pytest.fixture(scope="module")
def crashes(finished, tmp_path_factory):
    """The undisturbed night, and for each commit point the step under way and a project killed there."""
    whole, scenes = finished.copy(tmp_path_factory.mktemp("whole")), []

    def interrupted(owner, name, is_commit_point=lambda *_: True):
        method = getattr(owner, name)

        def watched(self, *arguments):
            if is_commit_point(*arguments):
                scenes.append((step.name, whole.copy(tmp_path_factory.mktemp("scene"))))
            return method(self, *arguments)

        patch.setattr(owner, name, watched)

    with pytest.MonkeyPatch.context() as patch:
        interrupted(Disk, "install", lambda source, _: "/scratch/" not in source)
        interrupted(Disk, "write_text", lambda path, _: path.endswith("journal.json"))
        interrupted(Disk, "delete", lambda path: path.endswith("journal.json") and (whole.warehouse / path).exists())
        interrupted(FeatureStore, "replace")
        for step in STEPS:
            whole.run(UNRUN, step.name, retrain=True)
    return whole, scenes


@pytest.mark.long
def test_a_reader_never_sees_half_a_table(finished, crashes):
    whole, scenes = crashes
    complete = {table.name: whole.rows(table.name, UNRUN, table.columns[0].name) for table in NIGHTLY}
    before, after = finished.published(), whole.published()
    assert {step for step, _ in scenes} == {step.name for step in STEPS}
    for _, scene in scenes:
        assert scene.published() in (before, after)
        for table in NIGHTLY:
            rows = scene.rows(table.name, UNRUN, table.columns[0].name)
            assert rows == complete[table.name] or (rows == [] and not scene.manifest(UNRUN, table.step))


@pytest.mark.slow
def test_every_interrupted_commit_is_finished_or_dropped_whole(crashes, tmp_path):
    def visible(folder):
        files = (path.relative_to(folder) for path in folder.rglob("*") if path.is_file())
        return frozenset(file for file in files if file.parts[0] not in ("_staging", "_locks", "feature_store"))

    outcomes = {step.name: set() for step in STEPS}
    for number, (step, scene) in enumerate(crashes[1]):
        warehouse = Warehouse(scene.copy(tmp_path / str(number)).warehouse)
        for name in warehouse.storage.names(warehouse.path("_staging")):
            Staging(warehouse, name).recover()
        outcomes[step].add(visible(tmp_path / str(number) / "warehouse"))
    assert {step: len(states) for step, states in outcomes.items()} == dict.fromkeys(outcomes, 2)


def rerun(whole, step, scene):
    """From the interrupted step on, as a scheduler would."""
    names = [each.name for each in STEPS]
    scene.run(UNRUN, *names[names.index(step) :], retrain=True)
    assert scene.published() == whole.published()
    for table in NIGHTLY:
        if table is HISTORY:  # it is append-only, so a second publishing adds the same rows with a later time
            columns = table.without("as_of").arrow_schema.names
            ours, undisturbed = ({*map(repr, project.rows(table.name, UNRUN, *columns))} for project in (scene, whole))
            assert ours == undisturbed
        else:
            assert scene.rows(table.name, UNRUN) == whole.rows(table.name, UNRUN), table.name
    assert not list((scene.warehouse / "_staging").iterdir())


@pytest.mark.long
def test_a_rerun_after_a_crash_in_mid_ingest_gives_the_undisturbed_night(crashes):
    whole, scenes = crashes
    rerun(whole, *scenes[4])


@pytest.mark.long
@pytest.mark.parametrize("step", ["train", "score", "publish"])  # the others commit nothing but tables
def test_a_rerun_after_a_crash_in_a_later_step_gives_the_undisturbed_night(crashes, step):
    whole, scenes = crashes
    own = [scene for name, scene in scenes if name == step]
    rerun(whole, step, own[-2])  # the tables are in place, and the manifest is not


@pytest.mark.slow
def test_a_full_disk_changes_nothing_and_needs_no_cleaning_up(finished, copy, monkeypatch):
    def fill_up(self, table, path, batches):
        copy.write(path, b"PAR1")
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(Warehouse, "write", fill_up)
        with pytest.raises(OSError, match="No space"):
            copy.run(THIRD, "score")
    assert copy.rows("vectors", THIRD) == finished.rows("vectors", THIRD)
    assert json.loads(copy.gme("status", "--json"))["nights"][0]["state"] == "failed"
    copy.run(THIRD, "score", "publish")
    assert json.loads(copy.gme("status", "--json"))["nights"][0]["state"] == "published"
    assert copy.published() == finished.published()


@pytest.mark.slow
def test_a_step_killed_for_real_releases_its_locks(finished, copy):
    with copy.spawn("train", "--date", THIRD, "--retrain") as training:
        assert any("pass 1" in line for line in training.stdout)
        training.kill()
    copy.run(THIRD, "train", "score", "publish", retrain=True)
    assert copy.published() == finished.published()
