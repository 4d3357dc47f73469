"""The text files that `gme predict` writes."""

import csv
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from gme_pipeline.jobs.cli.output_file import convert_output, text_format

FORMULAS = ["=1+1", "+cmd|' /C calc'!A0", "-2+3", "@SUM(A1)", "\t=1", " =1", '=HYPERLINK("a", "b")']
HARMLESS = ["-5", "-1.5e-3", "+1,5", "-12%", "-", "a=b", "2024-03-04"]


def written(folder, name):
    cells = FORMULAS + HARMLESS
    pq.write_table(pa.table({'=a."b"': cells, "number": [-0.5] * len(cells)}), folder / "rows")
    return convert_output(folder / "rows", text_format(folder / name)).read_text().splitlines()


@pytest.mark.parametrize(("name", "delimiter"), [("x.csv", ","), ("x.tsv", "\t")])
def test_a_cell_that_starts_like_a_formula_stays_text(tmp_path, name, delimiter):
    header, *rows = csv.reader(written(tmp_path, name), delimiter=delimiter)
    assert header == ['\'=a."b"', "number"]
    assert rows == [[cell, "-0.5"] for cell in [*(f"'{formula}" for formula in FORMULAS), *HARMLESS]]


def test_json_keeps_every_cell(tmp_path):
    assert [json.loads(line)['=a."b"'] for line in written(tmp_path, "x.jsonl")] == FORMULAS + HARMLESS
