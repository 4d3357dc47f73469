"""The files of examples/, on public data where it is there."""

import json
import math
import random
import shutil
import subprocess
import sys

import numpy as np
import pytest
from processes import finish
from project import FIRST, ROOT, SECOND, Project, csv_of
from ruamel.yaml import YAML
from safetensors.torch import load_file, save_file

from gme_pipeline.jobs.errors import PipelineError
from gme_pipeline.jobs.state.online import OnlineModel

pytestmark = pytest.mark.long


def example(name, folder):
    return Project(folder, YAML(typ="safe").load(ROOT / f"examples/{name}.yml"), warehouse="warehouse")


def test_movielens(public_data, tmp_path, monkeypatch):
    public_data("ml-1m", "https://grouplens.org/datasets/movielens/1m/")
    project, first, second = example("movielens", tmp_path), "2000-11-19", "2000-11-20"
    # In a process of its own: the tests' Spark is tuned for a few rows.
    monkeypatch.delenv("SPARK_SUBMIT_OPTS")
    finish(project.spawn("run", "--date", first, "--until", second))
    rows, counts = project.published(), project.manifest(first, "split").counts

    assert (counts["old_ads"], counts["new_ads"], len(project.published(first))) == (608, 3275, 3275)
    assert all(math.isfinite(number) for row in rows for number in row["embedding"])
    assert len({row["model_version"] for row in rows}) == 1
    auc = {
        row["vectors"]: row["value"]
        for row in project.rows("metrics", second)
        if (row["bucket"], row["metric"]) == ("all", "auc")
    }
    assert auc["published"] > max(auc["random"], auc["mean-vector"]) + 0.02
    finish(project.spawn("run", "--date", second))
    assert project.published() == rows


def test_avazu(spark, public_data, tmp_path):
    public_data("avazu", "https://www.kaggle.com/c/avazu-ctr-prediction")
    (project := example("avazu", tmp_path)).run("2014-10-21")
    ids = [int(each) for (each,) in project.rows("impressions", "2014-10-21", "event_id")]
    assert len({*ids}) == 9999 and max(ids) > 2**63
    assert len(project.published()) == project.manifest("2014-10-21", "split").counts["new_ads"] > 0


def test_open_bandit_runs_and_says_that_it_is_too_little(spark, public_data, tmp_path):
    public_data("open-bandit", "https://github.com/st-tech/zr-obp")
    project = example("open-bandit", tmp_path)
    assert "probably not judged" in project.gme("check")
    project.run("2019-11-30")
    assert project.manifest("2019-11-30", "ingest").counts["kept"] == 10_000
    assert "Too few rows to judge" in project.manifest("2019-11-30", "train").warnings[0]
    assert project.published()


def test_the_taobao_layout_on_synthetic_files(spark, tmp_path, monkeypatch):
    monkeypatch.setenv("GME_DATA", str(tmp_path))
    project, draw = example("taobao", tmp_path), random.Random(0)
    noon = 1494043200  # of 2017-05-06 in Shanghai
    shown = [(ad, int(draw.random() < 0.1)) for ad in range(20) for _ in range(80 if ad < 8 else 5)]
    log = [
        f"{draw.randrange(12)},{noon + at},{ad},430548_1007,{1 - click},{click}" for at, (ad, click) in enumerate(shown)
    ]
    ads = [f"{ad},{ad % 3},{ad % 7},{ad % 5},{ad % 2 or 'NULL'},{ad}.5" for ad in range(22)]
    users = [f"{user},0,{user % 3},{user % 2 + 1},{user % 4},,3,0," for user in range(10)]
    profile = "userid,cms_segid,cms_group_id,final_gender_code,age_level,pvalue_level,shopping_level,occupation"
    project.write("taobao/raw_sample.csv", csv_of(*log, header="user,time_stamp,adgroup_id,pid,nonclk,clk"))
    project.write("taobao/ad_feature.csv", csv_of(*ads, header="adgroup_id,cate_id,campaign_id,customer,brand,price"))
    project.write("taobao/user_profile.csv", csv_of(*users, header=f"{profile},new_user_class_level "))
    project.run("2017-05-06")
    assert {row["ad_id"] for row in project.published()} == {str(ad) for ad in range(8, 22)}
    assert {*project.rows("ads", "2017-05-06", "brand")} == {("1",), (None,)}


def test_a_torch_rechub_model_scores_new_ads_better_with_our_vectors(finished, copy, monkeypatch):
    script = shutil.copy(ROOT / "examples/rechub_ranker.py", copy.folder)
    subprocess.run([sys.executable, script, "train", FIRST], check=True, cwd=copy.folder)
    copy.change(model={"ranker": "rechub_ranker:load", "generator": "auto"})
    copy.run(FIRST, "samples", "train", "score", "publish", "report")
    found = json.loads(subprocess.check_output([sys.executable, script, "compare", SECOND], cwd=copy.folder))

    assert found["published"]["logloss"] < found["untrained"]["logloss"]
    assert [row["ad_id"] for row in copy.published(FIRST)] == [row["ad_id"] for row in finished.published(FIRST)]
    assert copy.rows("samples/shards", FIRST) == []
    # The pipeline's own measurement, through the adapter, is the library's, which adds no weights.
    monkeypatch.setattr(OnlineModel, "added_logits", lambda _, rows, codes: np.zeros(len(rows)))
    copy.run(SECOND, "samples", "train", "score", "publish", "report")
    live = {(row["vectors"], row["bucket"], row["metric"]): row["value"] for row in copy.rows("metrics", SECOND)}
    assert live["published", "all", "logloss"] == pytest.approx(found["published"]["logloss"], abs=1e-4)
    with pytest.raises(PipelineError, match="your own"):
        copy.gme("export")

    weights = load_file(copy.folder / "rechub.safetensors")
    save_file({name: value + 1 for name, value in weights.items()}, copy.folder / "new")
    (copy.folder / "new").replace(copy.folder / "rechub.safetensors")
    assert "made for another ranker" in copy.spawn("score", "--date", SECOND).communicate()[0]
    assert "A model is due" in copy.spawn("train", "--date", SECOND).communicate()[0]
