"""A warehouse of format 1 opens whole, and is migrated once."""

import json
import shutil
from collections import Counter
from functools import partial

import pandas as pd
import pytest
from archives import (
    assert_every_table_opens,
    assert_has_retrained,
    assert_same_predictions,
    assert_same_vectors,
    assert_scores_as_it_did,
    impressions_by_day,
    unpack,
)
from project import DAYS, SECOND, THIRD, UNRUN

from gme_pipeline.jobs.api import PipelineError, read_vectors
from gme_pipeline.jobs.migrations import migrate
from gme_pipeline.jobs.warehouse.files import FORMAT_VERSION
from gme_pipeline.jobs.warehouse.storage import Disk

DAILY_ROWS = 1500


@pytest.fixture
def released(spark, tmp_path):
    return partial(unpack, 1, folder=tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "moved"), [("ours", False), pytest.param("own-ranker", True, marks=pytest.mark.long)])
def test_it_opens_whole_predicts_the_same_and_runs_its_next_night(released, name, moved):
    project = released(name, moved=moved)
    served = project.published()
    assert_every_table_opens(project)
    assert read_vectors(project.warehouse)["ds"][0].as_py() == THIRD
    assert served[0]["model_version"] in project.gme("explain", served[0]["ad_id"])
    assert_same_predictions(project, f"{name}-predicted.parquet", "--date", THIRD)

    project.gme("refresh")
    assert project.current().impressions.sum() == 7 * DAILY_ROWS

    assert_scores_as_it_did(project, THIRD, moved_numbers=0)
    if name == "own-ranker":
        # This ranker predicts over twice the log's rate of 2.7%. New ads now join that scale, and `weights` mends it.
        with pytest.raises(PipelineError, match="mean predicted click rate"):
            project.gme("run", "--date", UNRUN)
        project.gme("score", "--date", UNRUN, "--accept-unusual")
        project.gme("publish", "--date", UNRUN)
        assert project.current().click_rate.mean() == pytest.approx(0.027, rel=0.25)
    else:
        project.gme("run", "--date", UNRUN)
    assert_has_retrained(project, UNRUN)
    assert project.published()[: len(served)] == served
    assert impressions_by_day(project) == [DAILY_ROWS] * 7


@pytest.mark.long
def test_its_rollback_holds_under_any_token_and_can_be_undone_into_feast(released):
    from feast import FeatureStore

    project = released("ours")
    nights = json.loads(project.gme("status", "--json"))["nights"]
    assert [night["state"] for night in nights] == ["published", "withdrawn"]
    manifest = project.warehouse / f"manifests/ds={SECOND}/score.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"token": "another"}))
    with pytest.raises(PipelineError, match="These very vectors were withdrawn"):
        project.gme("publish", "--date", SECOND)
    project.gme("rollback", "--date", SECOND, "--undo")
    project.gme("rollback", "--date", THIRD)
    expected = pd.read_parquet(project.warehouse / f"vectors/ds={SECOND}").sort_values("ad_id")
    feast = FeatureStore(repo_path=str(project.warehouse / "feature_store/feast"))
    online = feast.get_online_features(["ad_embeddings:embedding"], [{"ad_id": ad} for ad in expected.ad_id])
    assert_same_vectors(online.to_df().to_dict("records"), expected)


@pytest.mark.long
def test_its_rollback_outlasts_a_damaged_record_and_a_lost_ledger(released):
    project = released("ours").change(feast=None)
    for name in ("withdrawn.json", "ledger.json"):
        (project.warehouse / name).write_text("")
    with pytest.raises(PipelineError, match="These very vectors were withdrawn"):
        project.gme("publish", "--date", SECOND)
    assert json.loads(project.gme("status", "--json"))["withdrawn_models"] == []
    project.gme("ingest", "--date", UNRUN)
    assert impressions_by_day(project) == [DAILY_ROWS] * 7


@pytest.mark.long
def test_a_migration_that_is_killed_at_any_change_can_be_run_again(released, monkeypatch):
    project, install, scenes = released("ours"), Disk.install, []
    before = [project.rows("impressions", day) for day in DAYS[:-1]]

    def watched(self, source, target):
        if "_staging" not in target or target.endswith("journal.json"):
            scenes.append(shutil.copytree(project.warehouse, project.folder / f"killed-{len(scenes)}"))
        install(self, source, target)

    with monkeypatch.context() as patch:
        patch.setattr(Disk, "install", watched)
        migrate(project.settings)
    assert len(scenes) > 10
    for scene in scenes:
        project.change(warehouse=scene.name).warehouse = scene
        migrate(project.settings)
        assert json.loads((scene / "format.json").read_text()) == {"format_version": FORMAT_VERSION}
        assert "contents" in json.loads((scene / "ledger.json").read_text())
        assert [project.rows("impressions", day) for day in DAYS[:-1]] == before
        for day in DAYS[:-1]:
            assert project.rows("origins", day, "draw") == project.rows("impressions", day, "draw")


@pytest.mark.long
def test_files_that_changed_before_the_migration_are_followed_as_usual(released):
    project = released("ours").change(impressions={"features": {"device": "category"}})
    logs = project.folder / "logs"
    (logs / f"{DAYS[0]}.csv").unlink()
    lines = (logs / f"{SECOND}.csv").read_text().splitlines(keepends=True)
    (logs / f"{SECOND}.csv").write_text("".join(lines[:-5]))
    grown = pd.read_csv(logs / f"{THIRD}.csv")
    added = grown[:3].assign(impression_id=[-1, -2, -3], position=9)
    pd.concat([grown, added]).to_csv(logs / f"{THIRD}.csv", index=False)
    project.gme("ingest", "--date", UNRUN)
    assert impressions_by_day(project) == [DAILY_ROWS + change for change in (0, 0, 0, 0, -5, 3, 0)]
    has_device = [Counter(bool(device) for (device,) in project.rows("impressions", day, "device")) for day in DAYS[1:]]
    assert all(counts.keys() == {True} for counts in has_device)


@pytest.mark.long
def test_a_merged_file_beside_its_originals_stays_a_copy_when_the_log_is_read_again(released):
    project = released("own-ranker")
    merged = pd.concat(pd.read_csv(project.folder / f"logs/{day}.csv") for day in DAYS[:2])
    file = project.write("logs/merged.csv", merged.to_csv(index=False))
    ledger = json.loads((project.warehouse / "ledger.json").read_text())
    stat = {"bytes": file.stat().st_size, "modified_ns": file.stat().st_mtime_ns}
    ledger["files"][str(file)] = stat | {"ds": None, "days": DAYS[:2], "read_through": THIRD}
    (project.warehouse / "ledger.json").write_text(json.dumps(ledger))
    project.change(impressions={"features": {"device": "category"}}).gme("ingest", "--date", UNRUN)
    assert impressions_by_day(project) == [DAILY_ROWS] * 7
