"""Files as warehouses, streams and ad platforms write them."""

import bz2
import gzip
import io
import json
import uuid
from datetime import UTC, datetime
from decimal import Decimal

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from project import csv_of
from pyarrow import orc
from rows_read import read

from gme_pipeline.jobs.sources.listing import list_files
from gme_pipeline.jobs.sources.mapping import log_mapping
from gme_pipeline.jobs.sources.misreads import path_of
from gme_pipeline.jobs.sources.reading import by_dialect
from gme_pipeline.jobs.state.embedder import _parse_value

TIME = datetime(2024, 3, 4, 10, tzinfo=UTC)
ROWS = [{"ad": "7", "ts": "2024-03-04T10:00:00Z", "click": 1}, {"ad": "8", "ts": "2024-03-04T10:00:00Z", "click": 0}]
CSV, TABLE = csv_of(*(",".join(map(str, row.values())) for row in ROWS)), pa.Table.from_pylist(ROWS)
LINES = "\n".join(map(json.dumps, ROWS))


def saved(write=pq.write_table, options=None, **columns):
    write(pa.table(TABLE.to_pydict() | columns), stream := io.BytesIO(), **options or {})
    return stream.getvalue()


def packed(text, codec):
    with pa.CompressedOutputStream(stream := pa.BufferOutputStream(), codec) as out:
        out.write(text.encode())
    return stream.getvalue().to_pybytes()


SAME_ROWS = {
    "gzip-without-suffix": gzip.compress(CSV.encode()),
    "plain.csv.gz": CSV,
    "a.csv.bz2": bz2.compress(CSV.encode()),
    "a.csv.lz4": packed(CSV, "lz4"),
    "10:00:00.csv": CSV,
    "flags.csv": CSV.replace(",1\n", ",t\n").replace(",0\n", ",f\n"),
    "trailing.csv": CSV.replace("1\n", "1,\n").replace("0\n", "0,\n"),
    "report.csv": "Campaign report\nDate range,March,2024,UTC\n\nReport Fields\n" + CSV,
    "json-without-suffix": LINES,
    "a.json.zst": packed(LINES, "zstd"),
    "firehose": LINES.replace("\n", ""),
    "array.json": json.dumps(ROWS, indent=2),
    "cases.json": "\n".join(json.dumps(row | {"x": 1, "X": 2}) for row in ROWS),
    "a.orc": saved(orc.write_table),
    "parquet-without-suffix": saved(options={"compression": "brotli"}),
    "uuid.parquet": saved(trace=pa.array([uuid.UUID(int=1).bytes] * 2, pa.uuid())),
    "binary.parquet": saved(ad=[b"7", b"8"]),
    "decimal.parquet": saved(ad=[Decimal("7.000"), Decimal("8.000")]),
    "int96.parquet": saved(
        options={"use_deprecated_int96_timestamps": True}, ts=pa.array([TIME] * 2, pa.timestamp("ns"))
    ),
    "nanos.parquet": saved(ts=pa.array([TIME] * 2, pa.timestamp("ns"))),
}
NOT_DATA = ["a.csv.metadata", "_temporary/0/part.csv", ".a.csv.crc", "b.csv.tmp", "README.md", "manifest.json"]


def test_each_gives_the_same_rows_and_side_files_give_none(project):
    for name, content in (SAME_ROWS | dict.fromkeys(NOT_DATA, CSV)).items():
        project.write(f"logs/{name}", content)
    by_file = {}
    for row in read(project.change(impressions={"path": "logs"})):
        by_file.setdefault(path_of(row["_uri"]).rpartition("/")[2], []).append(
            (row["_id"], row["event_time"], row["label"])
        )
    assert by_file == {name: [("7", TIME, 1), ("8", TIME, 0)] for name in SAME_ROWS}


@pytest.mark.parametrize(
    ("settings", "content", "values"),
    [
        ({"encoding": "cp932"}, "①髙".encode("cp932"), ["①髙"]),
        ({"nulls": ["NULL"]}, b"NULL\nb,2024-03-04,0,\\N", [None, "\\N"]),
        ({"whole_numbers": False}, b"101.0", ["101.0"]),
        ({"quoted": False}, b'"5 inch\nb,2024-03-04,0,6"', ['"5 inch', '6"']),
        ({}, b'"a \\"b\\", c"', ['a "b", c']),
        ({"features": {"x": "list"}}, b"\"['a', 'b c']\"\nb,2024-03-04,0,\"[a, b]\"", [["a", "b c"], ["a", "b"]]),
        ({"features": {"x": "text"}}, "红色鞋 sale".encode(), [["sale", "红色", "色鞋"]]),
    ],
)
def test_a_cell(project, settings, content, values):
    project.change(impressions={"features": {"x": "category"}} | settings)
    project.write("logs/20240304.csv", b"ad,ts,click,x\na,2024-03-04,0," + content)
    assert [row["x"] for row in read(project)] == values


def test_ids_that_a_spreadsheet_has_spoiled(project):
    project.write("logs/2024-03-04.csv", csv_of("1.23457E+17,2024-03-04,0", "101.0,2024-03-04,0"))
    rounded, whole = read(project)
    assert "scientific notation" in rounded["_problem"] and whole["_id"] == "101"


def test_values_that_look_the_same_are_one_value_in_spark_and_in_a_server(project):
    spellings = {
        "caf\u00e9 7": ["caf\u00e9 7", "cafe\u0301 7", "cafe\u200d\u0301\u00a07", "\ufeff caf\u00e9\u202f7\u200b"],
        "7": ["7", "7.0", " 7.0\u00a0", "\u200e7"],
        "7.01": ["7.01"],
        "\u00b2": ["\u00b2"],
        None: ["\u200b", "\u00a0"],
    }
    expected = [(value, spelling) for value, group in spellings.items() for spelling in group]
    rows = [
        {"ad": x, "ts": "2024-03-04", "click": 0, "x": x, "xs": [x], "json": json.dumps([x]), "words": x}
        for _, x in expected
    ]
    project.change(
        impressions={"path": "log", "features": {"x": "category", "xs": "list", "json": "list", "words": "text"}}
    )
    project.write("log", "\n".join(map(json.dumps, rows)))
    log = project.settings.impressions
    for (value, _), given, row in zip(expected, rows, read(project), strict=True):
        assert (row["_id"], row["x"], row["xs"]) == (value, value, value and [value])
        assert all(_parse_value(given[name], feature, log) == row[name] for name, feature in log.features.items())


def test_a_time_without_a_zone_is_the_settings_own_wherever_it_stands(project):
    project.change(timezone="Europe/London", impressions={"path": "logs", "time": "at.ts"})
    summer = datetime(2024, 7, 1, 11)  # noqa: DTZ001
    for unit in ("us", "ns"):
        project.write(
            f"logs/{unit}.parquet", saved(at=pa.array([{"ts": summer}] * 2, pa.struct({"ts": pa.timestamp(unit)})))
        )
    project.write("logs/a.csv", csv_of("a,2024-07-01 11:00:00 BST,0", header="ad,at.ts,click"))
    assert {row["event_time"] for row in read(project)} == {datetime(2024, 7, 1, 10, tzinfo=UTC)}


def test_files_that_each_have_their_own_title_are_read_as_one_query(project):
    project.change(impressions={"path": "logs"})
    for number in range(5):
        project.write(f"logs/{number}.csv", f"Report {number}\n{CSV}")
    files = [file.path for file in list_files(project.settings.impressions)]
    assert len(by_dialect(log_mapping(project.settings), files)) == 1
    assert sorted((row["_id"], row["_problem"]) for row in read(project)) == [("7", None)] * 5 + [("8", None)] * 5
