"""A whole first night beside an earlier release's: `pipeline_volume.py [IMPRESSIONS]`.

Each step is a process of its own, as under Airflow. The two releases take turns at them.
"""

import json
import shutil
import sys
import tempfile
from pathlib import Path

from pipeline_runs import LAST_DAY, run_gme, unpack_earlier_release, write_project

from gme_pipeline.jobs.cli.demo.synthetic import Size
from gme_pipeline.jobs.runtime.step_list import STEPS

DAYS = 10
EARLIER_HEAP = {"spark.driver.memory": "4g"}  # with the default, the earlier release's `ingest` runs out of memory

if __name__ == "__main__":
    impressions = int(sys.argv[1]) if sys.argv[1:] else 20_000_000
    with tempfile.TemporaryDirectory() as name:
        now, then = Path(name, "now"), Path(name, "then")
        write_project(now, Size(DAYS, impressions // DAYS, first_ads=4000, daily_ads=400, users=100_000))
        sides = {now: None, shutil.copytree(now, then): unpack_earlier_release(Path(name))}
        settings = json.loads((then / "gme.yml").read_text())
        (then / "gme.yml").write_text(json.dumps(settings | {"spark": {"conf": EARLIER_HEAP}}))
        totals = dict.fromkeys(sides, 0.0)
        for step in STEPS:
            for folder, code in sides.items():
                run = run_gme(folder, step.name, "--date", str(LAST_DAY), path=code)
                totals[folder] += run.seconds
                print(f"== {step.name} {folder.name}: {run.seconds:.0f} s, {run.memory}", flush=True)
    print(f"== {totals[now]:.0f} s, and then {totals[then]:.0f} s: {totals[then] / totals[now]:.2f}x as fast")
