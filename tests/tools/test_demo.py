"""`gme demo`, on a smaller log."""

import shlex

import pytest
from typer.testing import CliRunner

from gme_pipeline.jobs.cli.app import app
from gme_pipeline.jobs.cli.demo import run
from gme_pipeline.jobs.cli.demo.synthetic import Size


@pytest.mark.slow
def test_the_demo_runs_a_night_and_a_refresh_and_its_hints_work(spark, tmp_path, monkeypatch):
    monkeypatch.setattr(run, "Size", lambda days, **_: Size(days, 2000, first_ads=60, daily_ads=5, users=200))
    printed = CliRunner().invoke(app, ["demo", "--nights", "1", "--dir", str(tmp_path)], catch_exceptions=False).output
    hints = [shlex.split(line.partition(" gme ")[2]) for line in printed.splitlines() if "  gme " in line]
    assert "then a refresh ran" in printed and len(hints) == 4
    for hint in hints:
        assert CliRunner().invoke(app, hint, catch_exceptions=False).exit_code == 0, hint
