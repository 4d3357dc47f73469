"""Several processes: nights side by side, Spark executors and training ranks."""

import json
import os

import pytest
from processes import finish
from project import FIRST, SECOND, THIRD, Project

pytestmark = pytest.mark.long


def test_two_nights_and_the_same_night_twice(finished, tmp_path):
    project = Project(tmp_path, finished.given)
    finish(*(project.spawn("run", "--date", ds) for ds in (SECOND, FIRST, FIRST)))

    assert project.published(FIRST) == finished.published(FIRST)
    for ds in (FIRST, SECOND):
        assert project.rows("impressions", ds) == finished.rows("impressions", ds)
    # Whichever night reached training first, each ad has one row, for a model that is not from its future.
    [version] = {row["model_version"] for row in project.published(SECOND)}
    new = {ad for ad, status in finished.rows("ad_split", version[:10], "ad_id", "status") if status == "new"}
    added = {*finished.rows("ad_split", SECOND, "ad_id")} - {*finished.rows("ad_split", version[:10], "ad_id")}
    assert [row["ad_id"] for row in project.published(SECOND)] == sorted(new | {ad for (ad,) in added})
    assert len(os.listdir(project.warehouse / "models")) == 1 + (version[:10] == SECOND)


def test_separate_executors_give_the_same_rows(finished, tmp_path):
    project = Project(tmp_path, finished.given, spark={"master": "local-cluster[2,1,1024]"}, graph={"block_size": 20})
    finish(project.spawn("run", "--date", FIRST, cwd=tmp_path))
    assert project.published() == finished.published(FIRST)


def test_two_ranks_under_torchrun_train_a_model_as_good(finished, copy):
    def cold(project):
        folder = project.warehouse / "models" / project.manifest(THIRD, "train").trained_version
        return json.loads((folder / "model.json").read_text())["evaluation"]["cold"]["gme-a"]

    copy.change(model={"torchrun": ["--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]})
    copy.run(THIRD, "train", "score", "publish", retrain=True)
    assert cold(copy)["logloss"] < 1.02 * cold(finished)["logloss"]
    assert cold(copy)["auc"] > cold(finished)["auc"] - 0.03 > 0.55
    assert len(copy.published(THIRD)) == len(finished.published(THIRD))
