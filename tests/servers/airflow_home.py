"""A fresh Airflow that knows of the pipeline only through GME_CONFIG."""

import sys
from pathlib import Path

from processes import output_of

BIN = Path(sys.executable).parent


class AirflowHome:
    def __init__(self, project, **env):
        self.folder = project.write(
            "airflow/dags/gme.py", "from gme_pipeline.dags.gme_nightly import dag  # airflow"
        ).parent.parent
        self.env = {
            "AIRFLOW_HOME": str(self.folder),
            "GME_CONFIG": str(project.config),
            "AIRFLOW__CORE__LOAD_EXAMPLES": "false",
            **env,
        }

    def run(self, *command):
        return output_of(*command, cwd=self.folder.parent, **self.env)

    def cli(self, *arguments):
        return self.run(BIN / "airflow", *arguments)
