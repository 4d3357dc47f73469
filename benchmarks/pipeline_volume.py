"""A whole first night beside an earlier release's: `pipeline_volume.py [IMPRESSIONS]`.

Each step is a process of its own, as under Airflow. The two releases take turns at them.
"""

import shutil
import sys
import tempfile
from pathlib import Path

from pipeline_runs import LAST_DAY, earlier_release, run_gme, write_project

from gme_pipeline.jobs.cli.demo.synthetic import Size
from gme_pipeline.jobs.runtime.step_list import STEPS

DAYS = 10

if __name__ == "__main__":
    impressions = int(sys.argv[1]) if sys.argv[1:] else 20_000_000
    with tempfile.TemporaryDirectory() as name:
        now, then = Path(name, "now"), Path(name, "then")
        write_project(now, Size(DAYS, impressions // DAYS, first_ads=4000, daily_ads=400, users=100_000))
        sides, totals = {now: run_gme, shutil.copytree(now, then): earlier_release(Path(name))}, {now: 0.0, then: 0.0}
        for step in STEPS:
            for folder, gme in sides.items():
                run = gme(folder, step.name, "--date", str(LAST_DAY))
                totals[folder] += run.seconds
                print(f"== {step.name} {folder.name}: {run.seconds:.0f} s, {run.memory}", flush=True)
    print(f"== {totals[now]:.0f} s, and then {totals[then]:.0f} s: {totals[then] / totals[now]:.2f}x as fast")
