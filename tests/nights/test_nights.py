"""Whole nights on the synthetic log."""

import json
import math
import os
import shutil
from datetime import UTC, datetime
from pathlib import Path

import pandas as pd
import pytest
from project import FIRST, SECOND, THIRD, UNRUN, Project, csv_of

from gme_pipeline.jobs.api import PipelineError, read_vectors, run_night
from gme_pipeline.schemas.tables import TABLES

# All tables but the feature store, and `origins`, which names the files.
OPTIONAL = ("clicks", "labels", "samples/ended_")  # which these settings do not ask for
NIGHTLY = [
    each.name for each in TABLES if not each.name.startswith(("feature_store/", "origins", "click_origins", *OPTIONAL))
]


def test_every_ad_without_a_trained_vector_gets_one(finished):
    trained = {ad for ad, status in finished.rows("ad_split", FIRST, "ad_id", "status") if status == "old"}
    ads = {row["ad_id"]: row for row in finished.rows("ad_split", SECOND)}
    edges = finished.rows("neighbors", SECOND, "ad_id")
    rows = finished.published(SECOND)

    assert [row["ad_id"] for row in rows] == sorted(ads.keys() - trained)
    assert any(ads[row["ad_id"]]["status"] == "old" for row in rows)  # crossed the threshold since training
    assert {row["source"] for row in rows} == {"generated", "warmed"}
    for row in rows:
        assert len(row["embedding"]) == 10 and all(map(math.isfinite, row["embedding"]))
        assert row["impressions"] == ads[row["ad_id"]]["impressions"]
        assert row["source"] == ("warmed" if row["impressions"] else "generated")
        assert row["neighbor_count"] == edges.count((row["ad_id"],))
        assert row["event_timestamp"] == datetime.fromisoformat(THIRD).replace(tzinfo=UTC)


def test_a_model_is_reused_until_it_is_due(finished):
    versions = [{row["model_version"] for row in finished.published(ds)}.pop() for ds in (FIRST, SECOND, THIRD)]
    assert [version[:10] for version in versions] == [FIRST, FIRST, THIRD]
    assert sorted(os.listdir(finished.warehouse / "models")) == [versions[0], versions[2]]


def test_tables_have_few_files_and_a_format_version(finished):
    assert all(len(list(folder.iterdir())) <= 2 for name in NIGHTLY for folder in (finished.warehouse / name).iterdir())
    assert json.loads((finished.warehouse / "format.json").read_text()) == {"format_version": 5}


def test_a_later_format_is_refused(copy):
    copy.write("warehouse/format.json", '{"format_version": 99}')
    with pytest.raises(PipelineError, match="format version 99"):
        copy.gme("status")


def test_a_rerun_changes_no_row_and_leaves_the_latest_night_latest(finished, copy):
    run_night(copy.settings, SECOND)
    assert copy.published() == finished.published()
    assert all(copy.rows(table, SECOND) == finished.rows(table, SECOND) for table in NIGHTLY)
    assert read_vectors(copy.warehouse)["ds"].unique().to_pylist() == [THIRD]
    with pytest.raises(LookupError, match=UNRUN):
        read_vectors(copy.warehouse, UNRUN)


@pytest.mark.slow
def test_deleting_the_future_and_recutting_the_files_changes_nothing(finished, tmp_path):
    """The same events up to the night, shuffled into other files of another format, and none after it."""
    logs = Path(finished.given["impressions"]["path"]).parent
    events = pd.concat(pd.read_csv(file) for file in logs.iterdir() if file.stem <= FIRST).sample(frac=1)
    for part in range(3):
        events[part::3].to_parquet(tmp_path / f"log{part}.parquet", index=False)
    pd.read_csv(finished.given["ads"]["path"]).query(f"created_at <= '{FIRST}'").to_csv(
        tmp_path / "ads.csv", index=False
    )
    past = Project(tmp_path, finished.given, impressions={"path": "log*.parquet"}, ads={"path": "ads.csv"})
    past.run(FIRST)
    assert past.published() == finished.published(FIRST)
    assert all(past.rows(table, FIRST) == finished.rows(table, FIRST) for table in NIGHTLY)


def test_a_missing_or_stale_input_names_the_step_to_run(copy):
    with pytest.raises(PipelineError, match=f"has not run. Run `gme ingest --date {UNRUN}`"):
        copy.run(UNRUN, "graph")
    with pytest.raises(PipelineError, match=f"Run `gme samples --date {SECOND} --retrain`"):
        copy.run(SECOND, "train", retrain=True)
    shutil.rmtree(copy.warehouse / f"neighbors/ds={THIRD}")
    with pytest.raises(PipelineError, match=f"no neighbors table. Run `gme graph --date {THIRD}`"):
        copy.run(THIRD, "score")
    shutil.rmtree(copy.warehouse / f"impressions/ds={THIRD}")
    with pytest.raises(PipelineError, match=f"have changed since.*Run `gme ingest --date {THIRD}`"):
        copy.run(THIRD, "samples")
    copy.change(split={"threshold": 100})
    with pytest.raises(PipelineError, match=r"other settings\. Run `gme split"):
        copy.run(SECOND, "score")
    copy.run(SECOND, "split")
    with pytest.raises(PipelineError, match=r"is stale.*Run `gme graph"):
        copy.run(SECOND, "publish")


@pytest.mark.long
def test_bare_ads_get_vectors_and_a_night_without_new_ads_has_no_rows(project):
    project.change(ads={"attributes": {"a.b": "category"}}, impressions={"features": {"user id": "category"}})
    project.change(model={"generator": "gme-p", "retrain_every_days": 1})
    header, script = "ad,ts,click,a.b,user id", "<script>alert(1)</script>"
    old = [f"{ad},{FIRST},{row % 2},{script},u{row}" for ad in "ab" for row in range(4)]
    project.write(f"logs/{FIRST}.csv", csv_of(*old, f"bare,{FIRST},0,,u1", header=header))
    project.write(f"logs/{SECOND}.csv", csv_of(*[f"bare,{SECOND},0,,u1"] * 3, header=header))
    project.gme("run", "--date", FIRST, "--until", SECOND)

    [row] = project.published()
    assert (row["ad_id"], row["ds"], row["neighbor_count"]) == ("bare", FIRST, 0)
    assert all(map(math.isfinite, row["embedding"]))
    assert len(read_vectors(project.warehouse)) == 0  # the graduate's old vector does not pass as current
    assert "serves unproven. Too few rows to judge" in project.manifest(FIRST, "train").warnings[0]
    page = (project.warehouse / f"reports/ds={SECOND}/index.html").read_text()
    assert "a.b=&lt;script&gt;alert(1)" in page and "<script" not in page


def test_a_day_without_impressions_keeps_every_ad_served(copy):
    logged_days = copy.given["impressions"]["path"]
    for ds in (FIRST, SECOND, THIRD):
        copy.write(f"logs/{ds}.csv", Path(logged_days.format(ds=ds)).read_text())
    copy.change(impressions={"path": "logs/{ds}.csv", "allow_empty_days": True})
    before = copy.current()
    copy.run(UNRUN, accept_unusual=True)
    after = copy.current().loc[before.index]
    assert (after.impressions == before.impressions).all()
    assert after.click_rate.corr(before.click_rate) > 0.95
