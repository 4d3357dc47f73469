"""Refreshes that are killed, overtaken, missed or left without their state, on a synthetic log."""

import os
import shutil
import signal

import numpy as np
import pandas as pd
import pytest
from day import LOG, NIGHT, TODAY, Day, at, between, shown, vectors
from deltalake import DeltaTable
from processes import finish, wait_until

from gme_pipeline.jobs.api import PipelineError
from gme_pipeline.jobs.refresh import update
from gme_pipeline.jobs.state import advancing
from gme_pipeline.jobs.warehouse.storage import Disk

pytestmark = pytest.mark.slow


@pytest.mark.long
def test_a_refresh_starts_over_when_a_new_model_is_published_meanwhile(day, monkeypatch):
    day.drop("today.csv", between(0, 27))

    def interrupted(*arguments):
        monkeypatch.undo()
        advance = advancing.advance_state(*arguments)
        day.run(TODAY, retrain=True)
        return advance

    monkeypatch.setattr(update, "advance_state", interrupted)
    current = day.refresh(27)
    assert current.model_version.iloc[0].startswith(TODAY)
    assert current.impressions[current.impressions > 0].to_dict() == LOG.ad[LOG.ts < at(27)].value_counts().to_dict()


@pytest.mark.long
def test_a_refresh_may_die_at_any_change_to_a_file(evening, tmp_path, monkeypatch):
    class Killed(KeyboardInterrupt):
        pass

    def fused(method):
        def call(*arguments, **named):
            nonlocal left
            if (left := left - 1) < 0:
                raise Killed
            return method(*arguments, **named)

        return call

    for kind, name in ((Disk, "install"), (Disk, "delete"), (DeltaTable, "create_write_transaction")):
        monkeypatch.setattr(kind, name, fused(getattr(kind, name)))
    left, rows = np.inf, between(0, 2)
    (start := evening.copy(tmp_path / "start")).drop("1.csv", rows)
    before, ends = start.refresh(1), []
    start.drop("2.csv", rows[-5:].assign(slot=9))
    for fuse in range(100):
        shutil.copytree(start.warehouse, folder := tmp_path / str(fuse))
        day, left = Day(start.folder, start.given, warehouse=str(folder)), fuse
        day.warehouse = folder
        day.refresh(2)
        was_killed, left, seen = day.exit_code, np.inf, day.current()
        ends.append(after := day.refresh(2))
        assert any(seen.impressions.equals(each.impressions) for each in (before, after))
        assert day.counted() == pd.concat([rows, rows[-5:]]).ad.value_counts().to_dict()
        assert vectors(after) == pytest.approx(vectors(ends[0]))
        assert len(pd.read_parquet(day.warehouse / "feature_store/history").query("as_of == @at(2)")) == sum(
            after.as_of == at(2)
        )
        if not was_killed:
            break
    assert 8 < fuse < 99


@pytest.mark.long
def test_a_loop_beside_another_refresh_outlasts_bad_input(day, synthetic):
    day.change(spark=synthetic["spark"]).drop("1.csv", between(0, 1))
    loop = day.spawn("refresh", "--every", "0.02", start_new_session=True)
    try:
        finish(day.spawn("refresh"))
        bad = day.write("logs/2.csv", "other,columns\n1,2\n")
        wait_until(lambda: "has no column" in day.gme("status"), "the refusal")
        between(1, 2).to_csv(whole := day.folder / "whole.csv", index=False)
        whole.replace(bad)
        wait_until(lambda: "refresh failed" not in day.gme("status"), "the next refresh")
    finally:
        os.killpg(loop.pid, signal.SIGKILL)
        loop.communicate()
    assert day.counted() == between(0, 2).ad.value_counts().to_dict()


def test_status_fails_when_refreshes_are_missed(day):
    patient = "status", "--max-age-hours", 10**6
    assert "as of 2024-03-04 00:00" in day.gme(*patient) and day.exit_code == 0
    said = day.change(refresh={"every_minutes": 15}).gme(*patient)
    assert said.startswith("Fresh: night") and "STALE: the table" in said and day.exit_code == 1
    day.drop("now.csv", shown("a0", 1, 0).assign(ts=pd.Timestamp.now("UTC")))
    day.gme("refresh")
    assert '"current_stale": false' in day.gme(*patient, "--json") and day.exit_code == 0


@pytest.mark.long
def test_a_lost_state_is_rebuilt_and_a_damaged_one_named(day, evening):
    folder = day.warehouse / f"feature_store/states/ds={NIGHT}"
    day.drop("1.csv", between(0, 1))
    expected = day.refresh(1)
    (folder / "record.json").write_text("")
    assert vectors(day.refresh(1)) == pytest.approx(vectors(expected), abs=1e-4)
    for pattern in ("*.safetensors", "*.arrow"):
        for file in folder.glob(pattern):
            file.write_bytes(b"cut")
        with pytest.raises(PipelineError, match=f"damaged. Run `gme run --date {NIGHT}`"):
            day.refresh(2)
    day.run(NIGHT)
    assert vectors(day.refresh(1)) == pytest.approx(vectors(expected), abs=1e-4)
