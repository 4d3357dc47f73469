"""What cannot be read for certain gets a message that names the file, the column and the setting."""

import gzip
import io

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from project import csv_of

from gme_pipeline.jobs.errors import PipelineError

DS = "2024-03-04"
PRICED = {"features": {"price": "number"}}
NESTED = '{"ad": "a", "ts": "2024-03-04", "click": 0, "device": {"os": "ios"}}'


def with_broken_page():
    pq.write_table(pa.table({"ad": ["a"], "ts": [DS], "click": [0]}), stream := io.BytesIO())
    return b"PAR1" + b"\xff" * 30 + stream.getvalue()[34:]


CASES = {
    "ambiguous date": (".csv", csv_of("a,03/04/2024,0"), {}, r"'ts' holds '03/04/2024'.*impressions\.time\.format"),
    "ambiguous comma": (".csv", 'ad,ts,click,price\na,2024-03-04,0,"1,234"\n', PRICED, "'price'.*set `decimal`"),
    "undecodable": (".csv", csv_of("é,2024-03-04,0").encode("latin-1"), {}, r"column 'ad'.*impressions\.encoding"),
    "utf-16": (".csv", csv_of("a,2024-03-04,0").encode("utf-16"), {}, "set `encoding`"),
    "vanished column": (".csv", csv_of("a,2024-03-04,0"), PRICED, "has no column 'price'"),
    "misspelled column": (".csv", "ad,ts,clicks\na,2024-03-04,0\n", {}, "Did you mean 'clicks'"),
    "doubled column": (".csv", "ad,ts,click,Click\na,2024-03-04,0,1\n", {}, "more than one column named 'click'"),
    "cut parquet": (".parquet", b"PAR1 and no more", {}, "cannot be read"),
    "cut gzip": (".csv.gz", gzip.compress(csv_of("a,2024-03-04,0").encode())[:-12], {}, "cannot be read"),
    "cut json array": (".json", f"[{NESTED},{NESTED[:20]}", {}, "not valid JSON"),
    "cut avro": (".avro", b"Obj\x01", {}, "cannot be read as Avro"),
    "arrow": (".arrow", b"ARROW1", {}, "Arrow, which is not read"),
    "snappy": (".csv.snappy", b"\0\0\0\1", {}, "Use gzip or zstd"),
    "endless line": (".csv", csv_of("a" * 20_000_001), {}, "line 2 has over 20,000,000 characters"),
    "second header, in capitals": (".csv", csv_of("a,2024-03-04,0", "cLick,TS,Ad"), {}, "a second header differs"),
    "second header": (".csv", csv_of("a,2024-03-04,0", "click,ts,ad", "0,2024-03-04,1"), {}, "a second header differs"),
    "broken page": (".parquet", with_broken_page(), {}, "cannot be read"),
    "bad filter": (".csv", csv_of("a,2024-03-04,0"), {"where": "nope > 1"}, "condition under `impressions` fails"),
    "open quote": (
        ".csv",
        csv_of('a,2024-03-04,0,"Big', *["b,2024-03-04,0,x"] * 4, header="ad,ts,click,t"),
        {},
        "quote",
    ),
    "struct": (".jsonl", NESTED, {"features": {"device": "category"}}, "column: device.field"),
    "bad sql": (".jsonl", NESTED, {"features": {"x": {"type": "category", "sql": "nope + 1"}}}, "sql of 'x' fails"),
}


@pytest.mark.parametrize("case", CASES)
def test_refusal(project, case):
    suffix, content, settings, message = CASES[case]
    project.change(impressions={"path": "logs", **settings}).write(f"logs/monday{suffix}", content)
    with pytest.raises(PipelineError, match=f"monday{suffix}.*{message}"):
        project.run(DS, "ingest")
    assert not (project.warehouse / "impressions").exists()


def test_nesting_has_a_limit(project):
    deep = {"path": "log.jsonl", "features": {"x": {"type": "category", "column": ".".join("a" * 9)}}}
    project.change(impressions=deep).write("log.jsonl", NESTED)
    with pytest.raises(PipelineError, match="nested more than 8 deep"):
        project.run(DS, "ingest")


def test_path_that_matches_nothing(project):
    with pytest.raises(PipelineError, match=r"impressions\.path matches no file"):
        project.run(DS, "ingest")
