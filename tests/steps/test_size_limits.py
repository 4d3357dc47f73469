"""The limits that bound memory, set low enough for a small log to reach them."""

from collections import Counter
from copy import deepcopy

import pyarrow.parquet as pq
import pytest
from project import FIRST, SECOND

import gme_core
from gme_core.ranker import logits_and_slopes
from gme_pipeline.jobs.gates import audit, staged
from gme_pipeline.jobs.steps.samples import training
from gme_pipeline.jobs.warehouse.staging import Staging
from gme_pipeline.schemas.tables import AD_SPLIT


def test_shards_and_tasks_keep_to_their_sizes(finished, copy, monkeypatch):
    whole = {name: finished.rows(f"samples/{name}", FIRST, "ad_id", "draw") for name in ("shards", "tasks")}
    monkeypatch.setattr(training, "SHARD_ROWS", shard_rows := len(whole["shards"]) // 4 + 1)
    monkeypatch.setattr(training, "TASK_ROWS", task_rows := len(whole["tasks"]) // 2)
    copy.run(FIRST, "samples", retrain=True)

    sizes = [pq.read_metadata(file).num_rows for file in copy.warehouse.glob(f"samples/shards/ds={FIRST}/*.parquet")]
    assert len(sizes) == 4 and max(sizes) < 1.1 * shard_rows
    assert copy.rows("samples/shards", FIRST, "ad_id", "draw") == whole["shards"]
    kept = Counter(ad for (ad,) in copy.rows("samples/tasks", FIRST, "ad_id"))
    assert kept.total() == pytest.approx(task_rows, rel=0.25)
    assert kept.items() < Counter(ad for ad, _ in whole["tasks"]).items()  # ads are left out whole
    assert {status for ad, status in copy.rows("ad_split", FIRST, "ad_id", "status") if ad in kept} == {"old", "new"}


def test_scoring_in_batches_smaller_than_an_ad_gives_the_same_vectors(copy, monkeypatch):
    # In float32, rounding depends on the batch's size, and can put a row on the other side of a ReLU's kink.
    def in_float64(ranker, vectors, *codes):
        return [each.float() for each in logits_and_slopes(deepcopy(ranker).double(), vectors.double(), *codes)]

    def scored():
        copy.run(SECOND, "score")
        return dict(copy.rows("vectors", SECOND, "ad_id", "embedding"))

    monkeypatch.setattr("gme_core.warmup.bayesian.logits_and_slopes", in_float64)
    whole, calls, warm_up = scored(), [], gme_core.Model.warm_up
    monkeypatch.setattr(gme_core.Model, "warm_up", lambda *arguments: calls.append(1) or warm_up(*arguments))
    for name in ("BATCH_ROWS", "BLOCK_ROWS"):
        monkeypatch.setattr(f"gme_pipeline.jobs.state.local_blocks.{name}", 64)
    assert scored() == {ad: pytest.approx(vector, abs=1e-5) for ad, vector in whole.items()} and len(calls) > 10


def test_the_audit_of_a_large_table_reaches_a_bad_row_at_its_end(finished, tmp_path, monkeypatch):
    monkeypatch.setattr(staged, "MOST_ROWS", 2)
    night = finished.night(FIRST)
    good = night.read(AD_SPLIT)[:2]
    files = [str(tmp_path / name) for name in "ab"]
    bad = good.set_column(good.schema.get_field_index("status"), "status", [["old", "ancient"]])
    for file, rows in zip(files, (good, bad), strict=True):
        night.warehouse.write(AD_SPLIT, file, [rows])
    rows = staged.Staged(Staging(night.warehouse, "test"), AD_SPLIT, files, lambda _: None)
    [failed] = [each for each in audit.audit_rows(rows) if each.outcome == "failed"]
    assert "status" in failed.expectation
