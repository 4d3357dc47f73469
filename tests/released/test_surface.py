"""Every documented name, command, flag, setting, column and task of a release is still there."""

import re
import sys
from pathlib import Path

from processes import output_of
from project import Project

HERE = Path(__file__).parent


def test_everything_that_a_release_offered_is_still_there(tmp_path):
    config = Project(tmp_path, refresh={"every_minutes": 5}).config
    env = {"GME_CONFIG": str(config), "AIRFLOW_HOME": str(tmp_path / "airflow")}
    offered = output_of(sys.executable, HERE / "surface.py", cwd=tmp_path, **env).splitlines()
    released = "".join(file.read_text() for file in HERE.glob("format-*.txt"))
    released = re.sub(r"^(jobs|schemas|dags)\.", r"gme_pipeline.\1.", released, flags=re.M)  # as CHANGELOG.md says
    released = released.replace("whole_numbers = false", "whole_numbers = true")  # likewise
    assert "gme_pipeline.jobs.api.load_embedder" in released
    assert sorted({*released.splitlines()} - {*offered}) == []
