"""A fresh Airflow that knows of the pipeline only through GME_CONFIG."""

import os
import subprocess
import sys
from pathlib import Path

BIN = Path(sys.executable).parent


class AirflowHome:
    def __init__(self, project, **env):
        self.folder = project.write("airflow/dags/gme.py", "from dags.gme_nightly import dag  # airflow").parent.parent
        self.env = {
            "AIRFLOW_HOME": str(self.folder),
            "GME_CONFIG": str(project.config),
            "AIRFLOW__CORE__LOAD_EXAMPLES": "false",
            **env,
        }

    def run(self, *command):
        done = subprocess.run(
            command, env=os.environ | self.env, cwd=self.folder.parent, capture_output=True, text=True, check=False
        )
        assert done.returncode == 0, done.stdout[-6000:] + done.stderr[-6000:]
        return done.stdout

    def cli(self, *arguments):
        return self.run(BIN / "airflow", *arguments)
