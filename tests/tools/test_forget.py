"""gme forget."""

import re
import shutil
from datetime import datetime
from pathlib import Path

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from project import FIRST, THIRD, UNRUN

from gme_pipeline.jobs.errors import PipelineError
from gme_pipeline.jobs.runtime.step_list import Flags
from gme_pipeline.jobs.steps.refresh.step import Refresher


def files_that_name(folder, user):
    def decoded(path):
        if path.suffix == ".parquet":
            return str(pq.ParquetFile(path).read().to_pydict())
        if path.suffix == ".arrow":
            return str(pa.ipc.open_file(path).read_all().to_pydict())
        return path.read_bytes().decode("latin-1")

    found = (path for path in folder.rglob("*") if path.is_file() and re.search(rf"\b{user}\b", decoded(path)))
    return {path.relative_to(folder).parts[0] for path in found}


@pytest.mark.slow
def test_a_forgotten_user_is_in_no_file_and_does_not_come_back(copy, synthetic):
    logs = shutil.copytree(Path(synthetic["impressions"]["path"]).parent, copy.folder / "logs")
    copy.change(impressions={"path": "logs/{ds}.csv"}, publish={"export": True})
    day = pd.read_csv(logs / f"{THIRD}.csv", dtype=str, keep_default_na=False)
    user, other = day.user_id.value_counts().index[:2]
    faulty = day[day.user_id == user][:1].assign(click=user, impression_id="faulty")
    (logs / f"{THIRD}.csv").write_text(pd.concat([day[5:], faulty]).to_csv(index=False) + f"ragged,{user}\n")
    copy.run(THIRD, "ingest")
    copy.run(THIRD, "split", "graph", "samples", "train", "score", "publish")
    loop = Refresher(copy.settings, Flags())  # which keeps the weights in memory
    loop.refresh(datetime.fromisoformat(f"{UNRUN}T23:00:00+00:00"))
    copy.gme("prune", "--keep-days", 2)
    places = {"impressions", "replaced", "quarantine", "users", "samples", "models", "exports", "feature_store"}
    assert files_that_name(copy.warehouse, user) >= places | {"manifests"}
    kept = [row for row in copy.rows("impressions", FIRST, "draw", "user_id") if row[1] != user]

    said = copy.gme("forget", "--file", copy.write("ids.txt", f"\ufeff{user}\r\n\r\nnobody\r\n"))
    assert not files_that_name(copy.warehouse, user) and "models learned from them" in said
    assert files_that_name(copy.warehouse, other) >= places - {"quarantine"}
    assert copy.rows("impressions", FIRST, "draw", "user_id") == kept
    assert sum(count for (count,) in copy.rows("daily_counts", FIRST, "_impressions")) == len(kept)

    tainted = copy.manifest(THIRD, "train").model_version
    loop.refresh(datetime.fromisoformat(f"{UNRUN}T23:30:00+00:00"))
    assert not files_that_name(copy.warehouse, user)
    copy.run(FIRST, "ingest", reload=True)
    copy.change(model={"retrain_every_days": 30}).run(UNRUN)
    assert "forgotten" in copy.manifest(UNRUN, "samples").choice.due
    assert copy.manifest(UNRUN, "train").model_version != tainted and copy.manifest(UNRUN, "ingest").counts["filtered"]
    assert not files_that_name(copy.warehouse, user) and copy.rows("impressions", FIRST, "draw", "user_id") == kept


def test_what_forget_refuses(project):
    with pytest.raises(PipelineError, match="Name a user"):
        project.gme("forget")
    with pytest.raises(PipelineError, match="Give --feature"):
        project.gme("forget", "--user", "u")
    with pytest.raises(PipelineError, match="not UTF-8"):
        project.gme("forget", "--file", project.write("ids.txt", "u".encode("utf-16")))
    project.write("warehouse/forgotten.json", "{")
    project.write("logs/2024-03-04.csv", "ad,ts,click\na,2024-03-04,0\n")
    with pytest.raises(PipelineError, match="erased users could come back"):
        project.run("2024-03-04", "ingest")
