"""status, rollback and prune."""

import json
import os
import shutil

import pytest
from deltalake import DeltaTable
from project import DAYS, FIRST, SECOND, THIRD, UNRUN, Project

from gme_pipeline.jobs.api import read_vectors
from gme_pipeline.jobs.errors import PipelineError
from gme_pipeline.jobs.models.choice import choose_model


def status(project, *flags):
    return json.loads(project.gme("status", "--json", *flags))


def test_status_exits_non_zero_when_stale(finished, tmp_path):
    found = status(finished)
    assert (finished.exit_code, found["stale"], found["serving_night"]) == (1, True, THIRD)
    assert [(night["ds"], night["vectors"]) for night in found["nights"]] == [
        (ds, len(finished.published(ds))) for ds in (THIRD, SECOND, FIRST)
    ]
    assert "Fresh" in finished.gme("status", "--max-age-hours", found["age_hours"] + 1) and finished.exit_code == 0
    assert "no night is published" in Project(tmp_path).gme("status")


def test_a_withdrawn_night_stays_out_until_it_is_brought_back(finished, copy):
    assert f"Night {SECOND} serves" in copy.gme("rollback", "--date", THIRD)
    assert read_vectors(copy.warehouse)["ds"].unique().to_pylist() == [SECOND]
    assert status(copy)["nights"][0]["state"] == "withdrawn"
    with pytest.raises(PipelineError, match="These very vectors were withdrawn"):
        copy.run(THIRD, "publish")
    copy.gme("rollback", "--date", THIRD, "--undo")
    assert copy.published() == finished.published()


def test_a_withdrawn_model_takes_its_vectors_along_and_never_serves(finished, copy):
    first, newest = (copy.manifest(ds, "train").model_version for ds in (FIRST, THIRD))
    copy.gme("rollback", "--model", first)
    assert {row["ds"] for row in copy.published()} == {THIRD}
    copy.gme("rollback", "--model", first, "--undo")
    assert copy.published() == finished.published()

    copy.gme("rollback", "--date", THIRD)
    copy.gme("rollback", "--model", newest)
    assert f"{newest} is withdrawn" in copy.gme("explain", copy.published()[0]["ad_id"], "--date", THIRD)
    with pytest.raises(PipelineError, match="is withdrawn"):
        copy.run(THIRD, "publish")
    assert "withdrawn model" in copy.run(THIRD, "train").warnings[0]
    copy.run(THIRD, "score", "publish")
    assert {row["model_version"] for row in copy.published()} == {first}
    assert status(copy)["nights"][0]["state"] == "published"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "either --date or --model"),
        (["--date", UNRUN], "not published"),
        (["--model", "../x"], "no model"),
        (["--date", THIRD, "--undo"], "not withdrawn"),
    ],
)
def test_rollback_refusals(finished, arguments, message):
    with pytest.raises(PipelineError, match=message):
        finished.gme("rollback", *arguments)


def test_prune_keeps_what_the_kept_nights_need(finished, copy):
    def files():
        return {path for path in copy.warehouse.rglob("*") if "_locks" not in path.parts}

    models = copy.warehouse / "models"
    for day in "123":  # models from long ago
        shutil.copytree(models / copy.manifest(FIRST, "train").model_version, models / f"2024-01-0{day}-x")
    copy.gme("rollback", "--model", "2024-01-03-x")
    before = files()
    assert f"neighbors/ds={FIRST}" in copy.gme("prune", "--keep-days", 2, "--dry-run")
    assert files() == before

    copy.gme("prune", "--keep-days", 2)
    assert copy.published() == finished.published(SECOND) + finished.published(THIRD)
    assert not copy.rows("neighbors", FIRST) and copy.rows("impressions", DAYS[0])
    assert [name[:10] for name in sorted(os.listdir(models))] == ["2024-01-02", FIRST, THIRD]
    assert choose_model(copy.night(SECOND)).due is None
    copy.run(SECOND, "samples", "train", "score", "publish")
    assert copy.published(SECOND) == finished.published(SECOND)


def test_prune_deletes_replaced_delta_files_that_the_log_has_forgotten(finished, copy):
    table = DeltaTable(path := copy.warehouse / "feature_store/ad_embeddings")
    table.create_checkpoint()
    forgotten = shutil.copy(next(path.glob(f"ds={THIRD}/*.parquet")), path / f"ds={THIRD}/part-0-replaced.parquet")
    os.utime(forgotten, (0, 0))
    copy.gme("prune", "--keep-days", 1, "--replaced-only")
    assert not forgotten.exists() and copy.published() == finished.published()


def test_with_a_window_prune_drops_old_impressions_and_nights_that_need_them_are_refused(copy):
    copy.change(split={"window_days": 2}, impressions={"lateness_days": 1}).gme("prune", "--keep-days", 1)
    assert sorted(os.listdir(copy.warehouse / "impressions")) == [f"ds={ds}" for ds in (FIRST, SECOND, THIRD)]
    with pytest.raises(PipelineError, match="`gme prune` has deleted"):
        copy.run(FIRST, "ingest")


def test_prune_needs_a_published_night(tmp_path):
    with pytest.raises(PipelineError, match="No night is published"):
        Project(tmp_path).gme("prune")
