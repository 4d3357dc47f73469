"""One log, saved in the ways people save it, reads as the same rows."""

import csv
import gzip
import io
import json
import random
from datetime import UTC, datetime, timedelta, timezone
from zoneinfo import ZoneInfo

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from rows_read import read

ZONE = ZoneInfo("Asia/Kolkata")
FEATURES = {"user id": "category", "a.b": "category", "select": "text", "price": "number", "tags": "list"}
IDS = ["007", "7", "18446744073709551616", "NA", "null", "=1+1", "ad;1", 'the "best"', "é,ü"]
TITLES = {
    "Red Shoes": ["red", "shoes"],
    'two\nlines, "quoted"': ["two", "lines", "quoted"],
    "<script>Ünï; привет\t東京": ["script", "ünï", "привет", "東京"],
    None: None,
}
LABELS = [("0", "1"), ("0.0", "1.0"), ("false", "true"), ("No", "YES")]
TIMES = [
    lambda time: time.isoformat(),
    lambda time: time.strftime("%Y-%m-%dT%H:%M:%SZ"),
    lambda time: time.astimezone(timezone(timedelta(hours=-7))).isoformat(sep=" "),
    lambda time: time.astimezone(ZONE).strftime("%Y-%m-%d %H:%M:%S"),
    lambda time: str(int(time.timestamp())),
    lambda time: str(int(time.timestamp()) * 1000),
]


def random_log(draw):
    return [
        {
            "ad": draw.choice(IDS),
            "ts": datetime(2024, 3, 4, tzinfo=UTC) + timedelta(seconds=draw.randrange(200_000)),
            "click": draw.randrange(2),
            "user id": str(draw.randrange(5)),
            "a.b": draw.choice(["x", "y z", None]),
            "select": draw.choice(list(TITLES)),
            "price": draw.choice([None, draw.randrange(1, 500_000) / 100]),
            "tags": draw.sample(["a", "b c", "d"], draw.randrange(4)) or None,
        }
        for _ in range(30)
    ]


def spelled(rows, draw, decimal="."):
    labels, time = draw.choice(LABELS), draw.choice(TIMES)
    return [
        row
        | {"ts": time(row["ts"]), "click": labels[row["click"]]}
        | {"price": row["price"] and str(row["price"]).replace(".", decimal)}
        for row in rows
    ]


def as_csv(rows, draw):
    delimiter, names = draw.choice(",;\t"), draw.sample(list(rows[0]), len(rows[0]))
    text, ending = io.StringIO(), draw.choice(["\n", "\r\n"])
    quoting = draw.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
    writer = csv.writer(text, delimiter=delimiter, lineterminator=ending, quoting=quoting)
    writer.writerows(draw.choice([[], [["Report of March"], []], [["Export", *[""] * (len(names) - 1)]]]))
    writer.writerow([draw.choice([name, name.upper(), f" {name} "]) for name in names])
    for row in spelled(rows, draw, draw.choice(".,")):
        writer.writerow([(row | {"tags": "|".join(row["tags"] or [])})[name] for name in names])
        writer.writerows(draw.choice([[]] * 8 + [[[]], [[""] * len(names)]]))
    return ".csv", text.getvalue().encode(draw.choice(["utf-8", "utf-8-sig"]))


def as_json_lines(rows, draw):
    lines = [json.dumps({key: value for key, value in row.items() if value}) for row in spelled(rows, draw)]
    return ".jsonl", draw.choice(["\n", "\r\n", "\n\n"]).join(lines).encode(draw.choice(["utf-8", "utf-8-sig"]))


def as_parquet(rows, draw):
    table, zoned = pa.Table.from_pylist(rows), draw.random() < 0.5
    times = [row["ts"] if zoned else row["ts"].astimezone(ZONE).replace(tzinfo=None) for row in rows]
    recast = {
        "ts": pa.array(times, pa.timestamp(draw.choice(["ms", "us", "ns"]), "UTC" if zoned else None)),
        "click": table["click"].cast(draw.choice([pa.bool_(), pa.int8(), pa.float64()])),
        "user id": table["user id"].cast(draw.choice([pa.int64(), pa.float64(), pa.string()])),
    }
    pq.write_table(pa.table(table.to_pydict() | recast), stream := io.BytesIO())
    return ".parquet", stream.getvalue()


@pytest.mark.parametrize("seed", range(4))
def test_every_form_of_a_random_log_gives_its_rows(project, seed):
    project.change(timezone=ZONE.key, impressions={"path": "logs", "features": FEATURES})
    draw = random.Random(seed)
    log = random_log(draw)
    for number, form in enumerate([as_csv] * 4 + [as_json_lines, as_parquet]):
        suffix, content = form(log, draw)
        zipped = form is not as_parquet and draw.random() < 0.4
        project.write(f"logs/{number}{suffix}{'.gz' * zipped}", gzip.compress(content) if zipped else content)

    by_file = {}
    for row in read(project):
        assert row["_problem"] is None, row
        values = (row["_id"], row["event_time"].timestamp(), row["label"], *(row[name] for name in FEATURES))
        by_file.setdefault(row["_uri"], []).append(values)
    expected = [
        (r["ad"], r["ts"].timestamp(), r["click"], r["user id"], r["a.b"], TITLES[r["select"]], r["price"], r["tags"])
        for r in log
    ]
    assert len(by_file) == 6
    for file, rows in by_file.items():
        assert rows == expected, file


def test_hive_folders_nested_columns_and_sql(project):
    features = {
        "region": "category",
        "os": {"type": "category", "column": "device.os"},
        "sizes": {"type": "list", "column": "slots.size"},
        "shout": {"type": "category", "sql": "upper(device.os)"},
    }
    project.change(impressions={"path": "logs", "features": features})
    row = {"ad": 7, "ts": "2024-03-04", "click": 1, "device": {"os": "ios"}, "slots": [{"size": 2}, {"size": 3}]}
    pq.write_table(pa.Table.from_pylist([row]), project.write("logs/region=north%2Fwest/part.parquet", b""))
    project.write("logs/_SUCCESS", "x")
    [found] = read(project)
    assert [found[name] for name in ("_id", *features)] == ["7", "north/west", "ios", ["2", "3"], "IOS"]


def test_stated_format_encoding_and_columns(project):
    log = {
        "path": "log.dat",
        "delimiter": "::",
        "encoding": "latin-1",
        "columns": ["ad", "ts", "stars", "price"],
        "decimal": ",",
        "time": {"column": "ts", "format": "dd/MM/yyyy HH:mm"},
        "label": {"column": "stars", "at_least": 4},
        "features": {"price": "number"},
    }
    project.change(impressions=log).write(
        "log.dat", "é::03/04/2024 10:00::4::1,234\nb::04/04/2024 10:00::3::1.234,5\n".encode("latin-1")
    )
    found = [(row["_id"], row["event_time"].date().isoformat(), row["label"], row["price"]) for row in read(project)]
    assert found == [("é", "2024-04-03", 1, 1.234), ("b", "2024-04-04", 0, 1234.5)]


def test_one_file_may_mix_line_ends(project):
    project.change(impressions={"path": "log.csv"})
    project.write(
        "log.csv", 'ts,click,ad\r\n2024-03-04,0,a\n2024-03-04,0,"b"\r\n\r\n2024-03-04,0,c\r\n2024-03-04,0,d\n'
    )
    assert [(row["_id"], row["_problem"]) for row in read(project)] == [(ad, None) for ad in "abcd"]


def test_values_past_the_limits_are_cut_or_refused(project):
    project.change(impressions={"path": "log.csv", "features": {"tags": "list", "note": "category"}})
    many = "|".join(map(str, range(100)))
    rows = [f"a,2024-03-04,0,{many},x", f"b,2024-03-04,0,t,{'x' * 200_000}", f"{'c' * 1001},2024-03-04,0,t,x"]
    project.write("log.csv", "ad,ts,click,tags,note\n" + "\n".join(rows))
    long_list, long_value, long_id = read(project)
    assert (len(long_list["tags"]), long_list["_cut"]) == (64, "tags")
    assert (len(long_value["note"]), long_value["_cut"]) == (1000, "note")
    assert "over 1,000 characters" in long_id["_problem"]
