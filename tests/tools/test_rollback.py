"""What was withdrawn stays out, whatever runs next."""

import json
import shutil

import pyarrow.compute as pc
import pytest
from project import FIRST, SECOND, THIRD

import gme_core
from gme_pipeline.jobs.errors import PipelineError
from gme_pipeline.jobs.warehouse.feature_store import FeatureStore
from gme_pipeline.jobs.warehouse.withdrawals import WithdrawnVectors


def state(project):
    return json.loads(project.gme("status", "--json"))["nights"][0]["state"]


def refused(project, *steps, **flags):
    with pytest.raises(PipelineError, match="These very vectors were withdrawn"):
        project.run(THIRD, *steps, **flags)


def rescore(project, monkeypatch, shift):
    warm_up = gme_core.Model.warm_up
    with monkeypatch.context() as patch:
        patch.setattr(gme_core.Model, "warm_up", lambda *arguments: warm_up(*arguments) + shift)
        return project.run(THIRD, "score")


@pytest.mark.long
def test_a_reload_does_not_bring_withdrawn_vectors_back(copy):
    copy.gme("rollback", "--date", THIRD)
    refused(copy, reload=True)
    assert not copy.published(THIRD) and state(copy) == "withdrawn"


@pytest.mark.slow
def test_no_withdrawn_set_returns_under_another_token_or_after_other_vectors(finished, copy, monkeypatch):
    copy.gme("rollback", "--date", THIRD)
    assert rescore(copy, monkeypatch, 1e-6).token != finished.manifest(THIRD, "score").token
    refused(copy, "publish")
    rescore(copy, monkeypatch, 1e-3)
    copy.run(THIRD, "publish")
    other = copy.published(THIRD)
    assert other != finished.published(THIRD) and state(copy) == "published"

    refused(copy, "score", "publish")
    assert copy.published(THIRD) == other
    copy.gme("rollback", "--date", THIRD)
    refused(copy, "publish")
    copy.gme("rollback", "--date", THIRD, "--undo")
    assert copy.published(THIRD) == other and state(copy) == "published"


def test_a_withdrawn_model_does_not_return_under_another_version(copy):
    version, twin = copy.manifest(THIRD, "train").model_version, f"{THIRD}-twin"
    copy.gme("rollback", "--model", version)
    record = shutil.copytree(copy.warehouse / "models" / version, copy.warehouse / "models" / twin) / "record.json"
    record.write_text(record.read_text().replace(version, twin))
    with pytest.raises(PipelineError, match=f"{twin} is the withdrawn model {version}"):
        copy.run(THIRD, "train", "score", "publish")
    assert not copy.published(THIRD)


def test_sets_are_the_same_in_any_order_and_differ_by_an_ad(copy):
    warehouse = copy.night(THIRD).warehouse
    rows, kept = FeatureStore(warehouse).read(THIRD), WithdrawnVectors(warehouse, THIRD)
    kept.add(rows)
    assert kept.contains(rows.sort_by([("ad_id", "descending")])) and not kept.contains(rows[1:])
    assert not kept.contains(rows.set_column(0, "ad_id", pc.utf8_upper(rows["ad_id"])))
    copy.write(kept.files()[0], "")
    with pytest.raises(PipelineError, match=r"part-00000.parquet is damaged.*--undo"):
        kept.contains(rows)


def test_a_retry_after_half_a_publish_and_a_rollback_is_refused(copy, monkeypatch):
    synced = []

    def down(*_):
        raise ConnectionError("Redis is down")

    (copy.warehouse / f"manifests/ds={THIRD}/publish.json").unlink()
    monkeypatch.setattr(FeatureStore, "sync_tables", down)
    with pytest.raises(ConnectionError):
        copy.run(THIRD, "publish")
    with pytest.raises(ConnectionError):
        copy.gme("rollback", "--date", THIRD)
    monkeypatch.setattr(FeatureStore, "sync_tables", lambda _, settings, nights: synced.append(nights))
    refused(copy, "publish")
    assert not copy.published(THIRD) and state(copy) == "withdrawn" and synced == [[FIRST, SECOND]]


def test_a_rollback_that_was_cut_short_is_not_called_done(copy, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(FeatureStore, "remove", lambda *_: 1 / 0)
        copy.gme("rollback", "--date", THIRD)
    assert state(copy) == "published" and "Repeat the rollback" in copy.gme("status")
    copy.gme("rollback", "--date", THIRD)
    assert state(copy) == "withdrawn"


def test_rolling_back_the_last_night_that_serves_is_no_plain_success(copy):
    for ds, exit_code in ((THIRD, 0), (SECOND, 0), (FIRST, 1)):
        output = copy.gme("rollback", "--date", ds)
        assert (copy.exit_code, "WARNING: No night serves" in output) == (exit_code, bool(exit_code))
    assert copy.published() == []
