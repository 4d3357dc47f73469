"""A night without training after 6 and after 60 days of history, and the fixed costs."""

import os
import subprocess
import sys
import tempfile
import time
from datetime import timedelta
from pathlib import Path
from statistics import median

from pipeline_runs import LAST_DAY, manifests, run_gme, write_project

from gme_pipeline.jobs.cli.demo.synthetic import Size

IMPORT_DAG = """
import time, airflow.sdk, airflow.providers.apache.spark.operators.spark_submit
started = time.monotonic()
import gme_pipeline.dags.gme_nightly
print(time.monotonic() - started)
"""


def seconds_of(*command: str) -> float:
    started = time.monotonic()
    subprocess.run(command, check=True, capture_output=True)
    return time.monotonic() - started


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        folders, seconds = {days: Path(name, str(days)) for days in (6, 60)}, {}
        for days, folder in folders.items():
            write_project(folder, Size(days + 1, daily_impressions=50_000, first_ads=1000, daily_ads=100))
            run_gme(folder, "run", "--date", str(LAST_DAY - timedelta(days=1)))
        for days, folder in folders.items():
            run = run_gme(folder, "run", "--date", str(LAST_DAY))
            steps, seconds[days] = manifests(folder, str(LAST_DAY)), run.seconds
            assert not steps["train"]["trained_version"]
            gates = sum(each["gate_seconds"] for each in steps.values()) / run.seconds
            print(f"after {days} days: {run.seconds:.1f} s, gates {gates:.0%}, {run.memory}")
        print(f"60 days over 6: {seconds[60] / seconds[6]:.2f}x")

        print(f"gme --help: {median(seconds_of(sys.executable, '-m', 'jobs', '--help') for _ in range(5)):.2f} s")
        env = os.environ | {"GME_CONFIG": str(folder / "gme.yml"), "AIRFLOW_HOME": name}
        imports = [subprocess.check_output([sys.executable, "-c", IMPORT_DAG], env=env).split()[-1] for _ in range(3)]
        print(f"importing the DAG, once Airflow and its Spark provider are loaded: {median(map(float, imports)):.2f} s")
