"""IDs and times that span columns, and values that lie inside others."""

import json
from datetime import UTC, datetime

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from project import csv_of
from rows_read import read

from gme_pipeline.jobs.errors import PipelineError
from gme_pipeline.jobs.fingerprint import clicks_key, mapping_key, step_key
from gme_pipeline.schemas.settings_file import SettingsError

DS = "2024-03-04"
AD = {"sql": "concat(campaign, '~', ad)"}


def test_ids_and_times_span_columns_in_any_format(project):
    time = {"sql": "concat(day, ' ', hour, ':00')"}
    project.change(impressions={"path": "logs", "ad_id": AD, "time": time, "event_id": {"sql": "ad || '-' || hour"}})
    rows = [f"1,77,{DS},9,0", f"\\N,77,{DS},10,0"]
    project.write("logs/a.csv", csv_of(*rows, header="campaign,ad,day,hour,click"))
    typed = pa.table({"campaign": [2.0], "ad": [77], "day": [DS], "hour": [17], "click": [1]})
    pq.write_table(typed, project.folder / "logs/b.parquet")
    assert {row["event_id"]: (row["_id"], row["event_time"]) for row in read(project)} == {
        "77-9": ("1~77", datetime(2024, 3, 4, 9, tzinfo=UTC)),
        "77-10": (None, datetime(2024, 3, 4, 10, tzinfo=UTC)),
        "77-17": ("2~77", datetime(2024, 3, 4, 17, tzinfo=UTC)),
    }


@pytest.mark.long
def test_the_catalog_and_the_users_take_the_logs_sql(project):
    created = {"sql": "make_date(2024, month, 1)"}
    project.change(
        impressions={"ad_id": AD},
        ads={"path": "ads.csv", "created": created, "attributes": {"topic": "category"}},
        users={"path": "users.csv", "id": {"sql": "site || '/' || user"}, "features": {"age": "number"}},
    )
    project.write(f"logs/{DS}.csv", csv_of(f"1,77,{DS},0,x,5", header="campaign,ad,ts,click,site,user"))
    project.write("ads.csv", csv_of("1,77,1,shoes", "2,77,2,loans", "3,77,4,later", header="campaign,ad,month,topic"))
    project.write("users.csv", csv_of("x,5,30", "y,5,40", header="site,user,age"))
    project.run(DS, "ingest")
    assert project.rows("impressions", DS, "ad_id", "user_key") == [("1~77", "x/5")]
    assert project.rows("ads", DS, "ad_id", "topic") == [("1~77", "shoes"), ("2~77", "loans")]
    assert project.rows("users", DS, "_id", "age") == [("x/5", 30), ("y/5", 40)]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"impressions": {"ad_id": {"sq": "a"}}}, "impressions.ad_id: unknown key 'sq'; did you mean 'sql'"),
        ({"impressions": {"ad_id": ["a", "b"]}}, "impressions.ad_id: Input should be a valid string$"),
        ({"impressions": {"time": {"column": "a", "sql": "b"}}}, "either `column` or `sql`"),
        (
            {"impressions": {"features": {"user_key": "category"}}, "users": {"path": "u", "id": {"sql": "a"}}},
            "that feature needs another name",
        ),
    ],
)
def test_mistakes_in_these_settings_are_named(project, changes, message):
    with pytest.raises(SettingsError, match=message):
        project.change(**changes).night(DS)


def test_column_names_keep_the_fingerprints_of_stored_warehouses(project):
    project.change(
        impressions={"label": None, "event_id": "id"},
        clicks={"path": "clicks", "event_id": "id", "time": "ts"},
        users={"path": "users", "id": "user"},
    )

    def keys():
        return mapping_key(project.settings), clicks_key(project.settings), step_key(project.settings, "ingest")

    assert keys() == ("606a500b12f363ea", "b34a8f65b2f108bf", "ce2fdef46779e342")
    project.change(impressions={"whole_numbers": True}, clicks={"whole_numbers": True})
    assert keys() == ("2c8af66dafb46ac8", "ae7dd7aa490eb8b9", "2c7c7a05a1f23864")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"ad_id": "items.id"}, "column 'items.id' is an array"),
        ({"event_id": "items.id"}, "column 'items.id' is an array"),
        ({"features": {"x": {"type": "category", "column": "items.id"}}}, "has the type `list`"),
        ({"ad_id": {"sql": "explode(items.id)"}}, "sql of 'explode.*fails"),
    ],
)
def test_an_array_is_never_taken_for_one_value(project, settings, message):
    row = {"ad": "a", "ts": DS, "click": 0, "items": [{"id": "a1"}, {"id": "a2"}]}
    project.change(impressions={"path": "log.json", **settings}).write("log.json", json.dumps(row))
    with pytest.raises(PipelineError, match=message):
        read(project)


def test_keys_that_are_nested_in_only_some_rows_and_maps(project):
    project.change(impressions={"path": "logs", "features": {"os": {"type": "category", "column": "device.os"}}})
    rows = [{"ad": ["a1", "a2"], "device": {"os": "ios"}}, {"ad": "{0a-1b}", "device": "unknown"}]
    rows.append({"ad": "[EU] sale [new]"})
    project.write("logs/a.json", "\n".join(json.dumps(row | {"ts": DS, "click": 0}) for row in rows))
    device = pa.array([[("os", "linux")]], pa.map_(pa.string(), pa.string()))
    pq.write_table(pa.table({"ad": ["b"], "ts": [DS], "click": [0], "device": device}), project.folder / "logs/b")
    found = {row["_id"]: row for row in read(project)}
    assert {ad: row["os"] for ad, row in found.items()} == {
        None: "ios",
        "{0a-1b}": None,
        "[EU] sale [new]": None,
        "b": "linux",
    }
    assert "an array or an object" in found[None]["_problem"]
    with pytest.raises(PipelineError, match=r"column 'device' holds .* an array or an object"):
        read(project.change(impressions={"path": "logs/a.json", "features": {"device": "category"}}))
