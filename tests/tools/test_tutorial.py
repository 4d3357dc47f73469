"""Every block of the tutorial, in order."""

import re
import runpy
import shlex

import pandas as pd
import pytest
from project import ROOT
from typer.testing import CliRunner

from gme_pipeline.jobs.cli.app import app
from gme_pipeline.schemas import load_settings

BLOCKS = re.findall(r"```(sh|python)\n(.*?)```", (ROOT / "docs/tutorial.md").read_text(), re.DOTALL)


def run_line(line):
    """Run it in this process, which has Spark already."""
    program, *arguments = shlex.split(line.replace("$CHECKOUT", str(ROOT)))
    if program == "python":
        runpy.run_path(*arguments, run_name="__main__")
        return ""
    result = CliRunner().invoke(app, arguments, catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.output


@pytest.mark.long
def test_raw_files_lead_to_a_verdict_a_training_set_and_a_served_offset(spark, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    printed, found = "", {}
    for language, block in BLOCKS:
        if language == "sh":
            printed += "".join(map(run_line, block.splitlines()))
        else:
            exec(block, found)

    settings = load_settings(tmp_path / "gme.yml")
    assert (settings.impressions.score, settings.clicks.event_id) == ("pctr", "impression_id")
    assert settings.ads.path.endswith("{ds}.csv") and {*settings.impressions.features} == {"position", "device"}
    results = pd.read_parquet("backtest/results.parquet").query("by == 'all'").set_index(["metric", "method"])
    ways_in = {"logged+gme": "offset", "trees+gme": "features"}
    assert (results.change_high["logloss"][[*ways_in]] < 0).all()
    assert f"Your ranker with our help: Use the {ways_in[results.value['logloss'][[*ways_in]].idxmin()]}" in printed
    assert results.value["calibration", "logged+gme"] == pytest.approx(1, abs=0.1)
    assert len(found["rows"]) == (found["log"].ts >= "2024-03-04").sum()
    assert found["auc"]["with"] > found["auc"]["without"] + 0.02
    assert found["loss"]["with"] < found["loss"]["without"]
