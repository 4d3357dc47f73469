"""Records that a power cut has left empty, cut short or filled with rubbish."""

import json
import shutil

import pytest
from project import FIRST, SECOND, THIRD, Project

from gme_pipeline.jobs.errors import PipelineError
from gme_pipeline.jobs.runtime.step_list import STEPS
from gme_pipeline.jobs.warehouse.accepted import add_accepted, read_accepted
from gme_pipeline.jobs.warehouse.files import Warehouse
from gme_pipeline.jobs.warehouse.retention import pruned_before
from gme_pipeline.jobs.warehouse.staging import Staging
from gme_pipeline.jobs.warehouse.storage import Disk
from gme_pipeline.jobs.warehouse.withdrawals import Withdrawals, repair_withdrawals

DAMAGES = {
    "empty": lambda _: b"",
    "cut": lambda text: text[: len(text) // 2],
    "rubbish": lambda _: b"\xff\0",
    "other-json": lambda _: b"[[1]]",
}


@pytest.fixture(params=DAMAGES)
def damage(request):
    def apply(*files):
        for file in files:
            file.write_bytes(DAMAGES[request.param](file.read_bytes()))

    return apply


def test_damaged_manifests_are_named_and_stop_no_other_night(finished, copy, damage):
    copy.write(f"warehouse/manifests/ds={SECOND}/failure.json", '{"step": "score"}')
    files = list(copy.warehouse.glob(f"manifests/ds={SECOND}/*"))
    damage(*files)
    night = json.loads(copy.gme("status", "--json"))["nights"][1]
    assert night["state"] == "published"
    assert {*night["notes"]} == {f"{file} is damaged. Run `gme run --date {SECOND}`." for file in files}
    with pytest.raises(PipelineError, match=rf"damaged manifest, .*ingest.json. Run `gme ingest --date {SECOND}`"):
        copy.run(SECOND, "train")
    copy.run(THIRD, "publish")
    assert copy.published() == finished.published()


def test_a_rerun_mends_the_nights_manifests(finished, copy):
    steps = [step.name for step in STEPS[-3:]]
    for name in (*steps, "failure"):
        copy.write(f"warehouse/manifests/ds={SECOND}/{name}.json", '{"step": "sc')
    copy.run(SECOND, *steps)
    assert "damaged" not in copy.gme("status") and copy.published() == finished.published()


@pytest.mark.parametrize("files", [["withdrawn.json"], ["withdrawn.json", "withdrawn/spare.json"]], ids=["one", "both"])
def test_withdrawals_outlast_their_record(copy, damage, files):
    warehouse, newest = Warehouse(copy.warehouse), copy.manifest(THIRD, "train").model_version
    copy.gme("rollback", "--date", THIRD)
    copy.gme("rollback", "--model", newest)
    damage(*(copy.warehouse / file for file in files))
    status = json.loads(copy.gme("status", "--json"))
    assert (status["nights"][0]["state"], status["withdrawn_models"]) == ("withdrawn", [newest])
    assert "withdrawn.json is damaged" in status["notes"][0]
    repair_withdrawals(warehouse)
    stored = Withdrawals.model_validate_json((copy.warehouse / "withdrawn.json").read_text())
    assert ([*stored.nights], stored.models) == ([THIRD], [newest])


def test_the_stamp_is_rebuilt_from_the_manifests(tmp_path, damage):
    project = Project(tmp_path)
    stamp = project.write("warehouse/format.json", '{"format_version": 1}')
    manifest = project.write(f"warehouse/manifests/ds={FIRST}/split.json", '{"format_version": 1}')
    damage(stamp)
    assert Warehouse(project.warehouse).stored_format() == 1
    Warehouse(project.warehouse).stamp()
    assert "format_version" in json.loads(stamp.read_text())
    damage(stamp)
    manifest.write_text('{"format_version": 99}')
    with pytest.raises(PipelineError, match="format version 99"):
        Warehouse(project.warehouse)


def test_a_damaged_list_of_accepted_limits_accepts_none(tmp_path, damage):
    warehouse = Warehouse(tmp_path)
    add_accepted(warehouse, {"volume"})
    assert read_accepted(warehouse) == {"volume"}
    damage(tmp_path / "accepted.json")
    assert read_accepted(warehouse) == set()


def test_what_was_pruned_is_rebuilt_from_what_is_left(tmp_path, damage):
    project = Project(tmp_path)
    project.write(f"warehouse/impressions/ds={SECOND}/part.parquet", "")
    assert pruned_before(Warehouse(project.warehouse)) is None
    damage(note := project.write("warehouse/pruned_before.txt", SECOND))
    with pytest.raises(PipelineError, match=f"before {SECOND}, which `gme prune` has deleted"):
        project.run(THIRD, "split")
    assert note.read_text() == SECOND


def test_a_commit_with_a_damaged_journal_is_finished_from_wherever_it_stopped(tmp_path, damage, monkeypatch):
    warehouse, mark, install = Warehouse(tmp_path / "whole"), f"manifests/ds={FIRST}/step.json", Disk.install
    folders = [f"samples/warmup/ds={FIRST}", "models/v", f"replaced/ds={FIRST}/load-2"]
    others = [f"manifests/ds={FIRST}/other.json", f"replaced/ds={FIRST}/load-1/old"]
    staging, scenes = Staging(warehouse, "step"), []
    for name in (mark, *others, "note.json", *(f"{folder}/old" for folder in folders)):
        warehouse.storage.write_text(warehouse.path(name), "old")
    for target, file in ((mark, ""), ("note.json", ""), *((folder, "/new") for folder in folders)):
        warehouse.storage.write_text(staging.stage(warehouse.path(target)) + file, "new")

    def watched(*arguments):
        if (tmp_path / "whole/_staging/step/journal.json").exists():
            scenes.append(shutil.copytree(warehouse.root, tmp_path / str(len(scenes))))
        install(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(Disk, "install", watched)
        staging.commit(mark=warehouse.path(mark))
    assert len(scenes) == 5
    for scene in scenes:
        damage(scene / "_staging/step/journal.json")
        Staging(Warehouse(scene), "step").recover()
        files = [file for file in scene.rglob("*") if file.is_file() and "_locks" not in file.parts]
        new = dict.fromkeys([mark, "note.json", *(f"{folder}/new" for folder in folders)], "new")
        assert {str(file.relative_to(scene)): file.read_text() for file in files} == new | dict.fromkeys(others, "old")
