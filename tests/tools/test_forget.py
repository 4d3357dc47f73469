"""gme forget."""

import json
import re
import shutil
from dataclasses import replace
from datetime import datetime
from pathlib import Path

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from project import FIRST, THIRD, UNRUN, Project, csv_of

from gme_pipeline.jobs.cli.forget import run
from gme_pipeline.jobs.cli.forget.features import Identity
from gme_pipeline.jobs.cli.forget.private_values import private_values
from gme_pipeline.jobs.cli.forget.traces import TextSearch, Traces
from gme_pipeline.jobs.errors import PipelineError
from gme_pipeline.jobs.refresh.refresher import Refresher
from gme_pipeline.jobs.runtime.step_list import Flags
from gme_pipeline.jobs.sources.mapping import log_mapping, users_mapping
from gme_pipeline.jobs.sources.reading import read_source
from gme_pipeline.jobs.warehouse.forgotten import Forgotten
from gme_pipeline.schemas.sources import origin_of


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
def test_a_forgotten_user_is_in_no_file_and_does_not_come_back(copy, synthetic, monkeypatch):
    logs = shutil.copytree(Path(synthetic["impressions"]["path"]).parent, copy.folder / "logs")
    copy.change(impressions={"path": "logs/{ds}.csv"}, publish={"export": True})
    users = pd.read_csv(synthetic["users"]["path"], dtype=str, keep_default_na=False)
    copy.write("users.csv", users.assign(email=users.user_id + "_mail").to_csv(index=False))
    copy.change(users={"path": "users.csv", "features": {"email": "category"}})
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
    assert files_that_name(copy.warehouse, f"{user}_mail") >= {"users", "samples", "models", "exports"}
    kept = [row for row in copy.rows("impressions", FIRST, "draw", "user_id") if row[1] != user]

    command = "forget", "--file", copy.write("ids.txt", f"\ufeff{user}\r\n\r\nnobody\r\n")
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):  # after their rows have gone
        patch.setattr(run, "_retire_models", lambda *_: 1 / 0)
        copy.gme(*command)
    said = copy.gme(*command)
    assert "Erased 1 of 2 users" in said and "nothing that is stored has 'nobody'" in said
    assert not files_that_name(copy.warehouse, f"{user}_mail")
    assert files_that_name(copy.warehouse, f"{other}_mail") >= {"users", "samples", "models", "exports"}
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


DAY = "2024-03-04"
USER_FEATURE = {"user": {"type": "category", "column": "uid"}}


def forgetting(project, *ids, field="user"):
    """Record the IDs as `gme forget` does."""
    settings, warehouse = project.settings, project.night(DAY).warehouse
    forgotten = Forgotten.read(warehouse)
    forgotten.add(settings, field, origin_of(field, settings.row_fields[field]), {*ids})
    forgotten.write(warehouse)


def passing(project, text, mapping=log_mapping):
    """Return the first cell of each row that passes."""
    night = project.night(DAY)
    rows = read_source(night.spark, mapping(night.settings), [str(project.write("file.csv", text))])
    return sorted(row[0].partition(",")[0] for row in rows.where("_passes").selectExpr("nvl(_raw, _id)").collect())


@pytest.mark.parametrize(
    ("before", "after", "column"),
    [
        ({"features": USER_FEATURE}, {"features": {"visitor": USER_FEATURE["user"]}}, "uid"),
        ({"features": USER_FEATURE}, {}, "uid"),
        ({"features": USER_FEATURE}, {"features": {"user": "category"}}, "user"),
        ({"features": {"user": {"type": "category", "sql": "lower(uid)"}}}, {}, "uid"),
    ],
)
def test_they_stay_out_when_their_feature_is_renamed_or_dropped(project, before, after, column):
    forgetting(Project(project.folder, impressions=before), "1")
    log = csv_of(f"a,{DAY},0,1", f"b,{DAY},1,2", header=f"ad,ts,click,{column}")
    assert passing(Project(project.folder, impressions=after), log) == ["b"]


def test_they_stay_out_of_the_log_and_the_users_file_when_users_id_is_renamed(project):
    forgetting(project.change(users={"path": "users.csv", "id": "user"}), "u")
    project.change(users={"id": "visitor"})
    assert passing(project, csv_of(f"a,{DAY},0,u", f"b,{DAY},1,v", header="ad,ts,click,visitor")) == ["b"]
    assert passing(project, csv_of("u,young", "v,old", header="visitor,age"), users_mapping) == ["v"]


def test_ragged_rows_are_found_whatever_the_id_holds(project):
    ids = ["app:7", "x|y", "Ann Lée", 'q"r', "7@mail.example", "101", "Zoë"]
    theirs = ["c,app:7", "d,x|y", "e,Ann Lée", 'f,"q""r"', "g~7@mail.example~1", "k,101.0", "l,Zoe\u0308"]
    others = ["h,app:70", "i,x", "j,Ann Léer"]
    forgetting(project.change(impressions={"features": USER_FEATURE}), *ids)
    log = csv_of(*[f"a,{DAY},0,u"] * 20, *theirs, *others, header="ad,ts,click,uid")
    assert {*passing(project, log)} == {"a", "h", "i", "j"}
    assert [TextSearch(ids).find(row) for row in theirs + others] == [{user} for user in ids] + [set()] * 3


def test_the_list_of_an_earlier_release_still_holds(project):
    digest = Forgotten(salt="ab").digest("app:7")
    project.write("warehouse/forgotten.json", json.dumps({"salt": "ab", "digests": {"user": [digest]}, "models": []}))
    rows = *[f"b,{DAY},0,u"] * 3, f"a,{DAY},0,app:7", "c,app:7"
    assert {*passing(project, csv_of(*rows, header="ad,ts,click,user"))} == {"b"}
    forgetting(project.change(impressions={"features": USER_FEATURE | {"device": "category"}}), "d", field="device")
    assert {*passing(Project(project.folder), csv_of(*rows, header="ad,ts,click,uid"))} == {"b"}


@pytest.mark.long
def test_a_user_is_erased_from_days_stored_under_a_former_name(project):
    rows = f"a,{DAY},0,u:1", "ragged,u:1", f"b,{DAY},0,v", f"c,{DAY},1,w"
    project.write(f"logs/{DAY}.csv", csv_of(*rows, header="ad,ts,click,uid"))
    project.change(impressions={"features": USER_FEATURE}).run(DAY, "ingest")
    project = Project(project.folder)
    said = project.gme("forget", "--user", "u:2", "--feature", "user")
    assert "Erased" not in said and "nothing that is stored has 'u:2' as its 'user'" in said
    assert "Erased 1 of 1 users: 1 rows" in project.gme("forget", "--user", "u:1\u200b", "--feature", "user")
    assert not files_that_name(project.warehouse, "u:1")
    project.run(DAY, "ingest")
    assert not files_that_name(project.warehouse, "u:1")
    assert project.rows("impressions", DAY, "ad_id") == [("b",), ("c",)]
    # Unchanged rows keep their former column. A day that is read anew does not have it.
    for file in project.warehouse.glob(f"impressions/ds={DAY}/*.parquet"):
        file.unlink()
    project.run(DAY, "ingest")
    assert "no longer have 'user'" in project.gme("forget", "--user", "v", "--feature", "user")
    project.run(DAY, "ingest", reload=True, accept_unusual=True)
    assert project.rows("impressions", DAY, "ad_id") == [("c",)]


def test_a_rollback_does_not_go_back_to_a_model_that_learned_from_them(copy):
    older, newer = (copy.manifest(ds, "train").model_version for ds in (FIRST, THIRD))
    warehouse = copy.night(THIRD).warehouse
    Forgotten(models=[older]).write(warehouse)
    for target in (("--date", THIRD), ("--model", newer)):
        with pytest.raises(PipelineError, match=f"{older}.*erased.*--allow-erased"):
            copy.gme("rollback", *target)
    assert copy.published(THIRD)
    assert f"WARNING: model {older} learned from" in copy.gme("rollback", "--date", THIRD, "--allow-erased")

    Forgotten(models=[newer]).write(warehouse)
    with pytest.raises(PipelineError, match="--allow-erased"):
        copy.gme("rollback", "--date", THIRD, "--undo")
    Forgotten(models=[older, newer]).write(warehouse)
    assert f"WARNING: model {newer} learned from" in copy.gme("rollback", "--date", THIRD, "--undo")


def test_only_values_that_nobody_else_has_are_erased_and_under_each_of_their_names(tmp_path):
    def store(name, **columns):
        path = tmp_path / "warehouse" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        pq.write_table(pa.table(columns), path)
        return path

    day = {"user": ["u", "u", "v"], "device": ["own", "shared", "shared"], "apps": [["a", "b"], None, ["b"]]}
    store(f"impressions/ds={DAY}/0.parquet", **day)
    weights = store(
        "states/0.parquet",
        field=[None, "phone", "phone", "apps", "apps", "slot", "slot"],
        value=[None, "own", "shared", "a", "b", "own", "top"],
        crossed_field=[None] * 6 + ["phone"],
        crossed_value=[None] * 6 + ["own"],
        weight=range(7),
    )
    features = {name: Identity("impressions", name, "category") for name in day}
    features["phone"] = features["device"]
    traces = Traces(Project(tmp_path).night(DAY).warehouse, {"u"}, {"user"}, {"user"}, {"user"})
    traces = replace(traces, private=private_values(traces, features))
    assert traces.erase_below(str(weights.parent)) == 1
    assert pq.read_table(weights)["weight"].to_pylist() == [0, 2, 4, 5]
    assert (
        traces.redact("The ad's column 'x' holds 'own', not 'b'.") == "The ad's column 'x' holds (forgotten), not 'b'."
    )
