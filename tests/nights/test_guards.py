"""What stands between accepted input and the published vectors."""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from project import DAYS, FIRST, SECOND, THIRD, UNRUN

import gme_core
from gme_pipeline.jobs.errors import GateFailed, PipelineError
from gme_pipeline.jobs.features.vocabulary import FieldVocabulary, Vocabulary
from gme_pipeline.jobs.models import fitting
from gme_pipeline.jobs.models.choice import choose_model
from gme_pipeline.jobs.models.loaded import load_model
from gme_pipeline.jobs.models.ranker_copy import restore_ranker, save_ranker_copy
from gme_pipeline.jobs.state import record

UP_TO_SCORE = ("ingest", "split", "graph", "samples", "train", "score")


def rewrite(project, table, ds, change):
    for file in (project.warehouse / table / f"ds={ds}").glob("*.parquet"):
        stored = pq.ParquetFile(file).read()
        pq.write_table(pa.Table.from_pandas(change(stored.to_pandas()), stored.schema), file)


def test_a_catalog_that_loses_its_never_shown_half_is_refused(project):
    project.change(ads={"path": "ads/{ds}.csv"})
    for ds, size in zip(DAYS, (200, 100), strict=False):
        project.write(f"logs/{ds}.csv", f"ad,ts,click\na0,{ds},0\n")
        project.write(f"ads/{ds}.csv", "ad\n" + "".join(f"a{number}\n" for number in range(size)))
    project.run(DAYS[0], "ingest")
    with pytest.raises(GateFailed, match=r"ads in the catalog: at least 160.* saw 100, usually 200"):
        project.run(DAYS[1], "ingest")


def test_renamed_attribute_values_stop_the_old_model(copy):
    rewrite(copy, "ads", SECOND, lambda ads: ads.assign(brand=ads.brand.str.upper()))
    with pytest.raises(GateFailed, match=r"share of unseen values of brand.*--retrain"):
        copy.run(SECOND, "score")


def test_a_feature_of_the_log_that_vanishes_stops_the_night_and_one_that_is_respelled_warns(copy):
    rewrite(copy, "impressions", SECOND, lambda rows: rows.assign(position=rows.position + ".0"))
    assert "with an unseen position is 1, usually 0" in copy.run(SECOND, "score").warnings[0]
    rewrite(copy, "impressions", SECOND, lambda rows: rows.assign(device=None))
    with pytest.raises(GateFailed, match="share of impressions without device"):
        copy.run(SECOND, "score")


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"impressions": {"ad_id": "user_id"}}, "'ad_id' as impressions.ad_id"),
        ({"ads": {"attributes": {"price": "category"}}}, "attribute 'price' as a number"),
        ({"users": None}, "feature 'age' as a category"),
    ],
)
def test_a_model_never_serves_with_another_id_column_or_without_one_of_its_features(copy, change, reason):
    version = copy.manifest(SECOND, "train").model_version
    night = copy.change(**change).night(SECOND)
    assert choose_model(night).serving is None and reason in choose_model(night).due
    with pytest.raises(PipelineError, match=reason):
        load_model(night, version)


def test_a_retyped_column_is_not_encoded_as_missing():
    with pytest.raises(PipelineError, match="reads 'price' as a number"):
        FieldVocabulary("attribute", "price", "number", 1, pa.array([0.0])).encode(pa.table({"price": ["3"]}))


def test_predictions_that_leap_from_last_nights_are_not_published(copy, monkeypatch):
    project_shift = record.project_shift
    monkeypatch.setattr(record, "project_shift", lambda *arguments: project_shift(*arguments) + torch.eye(10)[0] * 1.5)
    with pytest.raises(GateFailed, match="mean predicted click rate"):
        copy.run(SECOND, "score")


def test_live_metrics_use_the_users_and_catalog_of_the_night_before(finished, copy):
    def spoil(ds):
        rewrite(copy, "users", ds, lambda users: users.assign(interest="shoes"))
        rewrite(copy, "ads", ds, lambda ads: ads.assign(brand="brand-00"))
        copy.run(THIRD, "report")
        return copy.rows("metrics", THIRD)

    assert spoil(THIRD) == finished.rows("metrics", THIRD) != spoil(SECOND)


def test_a_model_that_passes_its_baselines_but_loses_to_the_serving_one_is_rejected(copy, monkeypatch):
    def train(*arguments):
        model = gme_core.train(*arguments)
        model.generator.offset[0] += 1.5
        return model

    monkeypatch.setattr(fitting, "train", train)
    manifest = copy.run(THIRD, "train", retrain=True)  # against the model of the same night
    assert "clearly worse than the serving model's" in manifest.warnings[0]
    copy.gme("rollback", "--model", manifest.model_version)
    manifest = copy.run(THIRD, "train")
    assert "clearly worse than the serving model's" in manifest.warnings[0]
    assert manifest.model_version[:10] == FIRST


@pytest.mark.slow
def test_a_click_spike_neither_moves_its_ad_nor_trains_a_model(finished, copy):
    ad = next(row["ad_id"] for row in finished.published(THIRD) if 0 < row["impressions"] < 20)
    shutil.copytree(Path(copy.given["impressions"]["path"]).parent, copy.folder / "logs")
    rows = pd.read_csv(file := copy.folder / f"logs/{UNRUN}.csv")
    bot = rows[:3000].assign(ad_id=ad, click=1, impression_id=rows.impression_id[:3000] + 10**6)
    pd.concat([rows, bot]).to_csv(file, index=False)
    copy.change(impressions={"path": "logs/{ds}.csv"})

    assert f"spike of clicks hit {ad} (3,0" in copy.run(UNRUN, *UP_TO_SCORE).warnings[0]
    before = {row["ad_id"]: np.array(row["embedding"]) for row in finished.published(THIRD)}
    moved = np.linalg.norm(dict(copy.rows("vectors", UNRUN, "ad_id", "embedding"))[ad] - before[ad])
    assert moved < np.linalg.norm(np.std([*before.values()], axis=0))
    assert copy.rows("samples/warmup", UNRUN, "ad_id").count((ad,)) < 20
    copy.run(UNRUN, "samples", retrain=True)
    assert 0 < copy.rows("samples/shards", UNRUN, "ad_id").count((ad,)) < 20


RANKER = """
import torch

class Ranker(torch.nn.Module):
    def __init__(self, ads={ads}):
        super().__init__()
        self.ad_ids = [f"ad-{{number:05}}" for number in range(ads)]
        self.vocabulary = dict.fromkeys("user_id position device brand category title tags age interest".split(), ["1"])
        self.vocabulary["price"] = [0.0]
        self.register_buffer("ad_vectors", (torch.arange(ads * 2).reshape(ads, 2) % 7 - 3) / 8)
        self.register_buffer("bias", torch.tensor(-ads / 12))

    def embed_attributes(self, attributes):
        return attributes[:, :1].float()

    def logits(self, vectors, attributes, context):
        return vectors[:, 0] + self.bias
"""


@pytest.mark.long
def test_a_ranker_that_is_retrained_daily_is_measured_with_the_weights_that_served(copy):
    steps = ("samples", "train", "score", "publish", "report")
    for ads in (30, 34):
        copy.write(f"daily_{ads}.py", RANKER.format(ads=ads))
    copy.change(model={"ranker": "daily_30:Ranker", "generator": "meta-emb"})
    copy.run(FIRST, *steps, accept_unusual=True)
    copy.run(SECOND, *steps)
    unchanged = copy.rows("metrics", SECOND)
    copy.change(model={"ranker": "daily_34:Ranker"}).run(SECOND, *steps)
    assert copy.manifest(SECOND, "train").model_version[:10] == SECOND
    assert copy.rows("metrics", SECOND) == unchanged != []


def test_earlier_weights_are_used_only_if_they_answer_as_they_did_and_never_touch_todays(tmp_path):
    exec(RANKER.format(ads=30), found := {})
    vocabulary = Vocabulary([FieldVocabulary("attribute", "brand", "category", 1, pa.array(["a"]))])
    save_ranker_copy(found["Ranker"](30), vocabulary, tmp_path)
    today = found["Ranker"](36)
    assert len(restore_ranker(today, vocabulary, tmp_path).ad_vectors) == 30
    assert (len(today.ad_vectors), today.bias) == (36, -3)
    found["Ranker"].logits = lambda self, vectors, *_: vectors[:, 1] + self.bias
    with pytest.raises(PipelineError, match="other logits than it did"):
        restore_ranker(today, vocabulary, tmp_path)
