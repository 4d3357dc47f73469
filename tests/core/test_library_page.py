"""docs/python.md says what is so."""

import re
from dataclasses import asdict
from pathlib import Path

import gme_core

PAGE = (Path(__file__).parents[2] / "docs" / "python.md").read_text()


def test_the_example_runs_and_its_vectors_help(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    exec(re.search(r"```python\n(.*?)```", PAGE, re.DOTALL)[1], {})
    (verdict, cold), (_, warm) = map(str.split, capsys.readouterr().out.splitlines())
    assert verdict == "passed"
    assert 0.65 < float(cold) < float(warm)


def test_it_names_the_whole_public_surface():
    assert [name for name in gme_core.__all__ if not re.search(rf"`{name}\b", PAGE)] == []


def test_it_gives_both_recipes_as_they_are():
    paper, plain = asdict(gme_core.RECIPES["paper"]), PAGE.replace("`", "")
    rows = [f"| {name} | {value} | {paper[name]} |" for name, value in asdict(gme_core.Recipe()).items()]
    assert [row for row in rows if row not in plain] == []
