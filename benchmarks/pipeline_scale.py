"""A first night and the following one on a large synthetic log: `pipeline_scale.py IMPRESSIONS [--ads N] [--users N]`.

Each step is a process of its own, as under Airflow. The click rates are then compared with the known truth.
"""

import argparse
import tempfile
from datetime import timedelta
from pathlib import Path

import pandas as pd
from large_log import LargeLog
from pipeline_runs import LAST_DAY, manifests, run_gme

from gme_pipeline.jobs.api import read_current
from gme_pipeline.jobs.runtime.step_list import STEPS

# The counters get whichever of these priors lands closest to the truth.
PRIOR_IMPRESSIONS = (25, 50, 75, 100, 150, 200, 400)


def run_nights(folder: Path) -> None:
    """Run the steps that are not done yet, and print the cost of each."""
    for ds in (str(LAST_DAY), str(LAST_DAY + timedelta(days=1))):
        for step in STEPS:
            if step.name not in manifests(folder, ds):
                run = run_gme(folder, step.name, "--date", ds)
                cost = f"{run.seconds:.0f} s, {run.core_seconds:.0f} core-seconds, {run.memory}"
                print(f"== {ds} {step.name}: {cost}", flush=True)


def errors(folder: Path) -> pd.DataFrame:
    """Return the root mean square error of our click rates and of smoothed counters, by the ads' impressions."""
    ads = pd.read_parquet(folder / "truth.parquet")
    rate = ads.clicked.sum() / ads.shown.sum()
    smoothed = [(ads.clicked + prior * rate) / (ads.shown + prior) for prior in PRIOR_IMPRESSIONS]
    published = read_current(folder / "warehouse").select(["ad_id", "click_rate"])
    estimates = {
        "gme": published.to_pandas().set_index("ad_id").click_rate,
        "counters": min(smoothed, key=lambda estimate: ((estimate - ads.truth) ** 2).mean()),
    }
    squares = pd.DataFrame(estimates).sub(ads.truth, axis=0) ** 2
    by_impressions = squares.groupby(pd.cut(ads.shown, [-1, 0, 30, 300, ads.shown.max()]), observed=True).mean()
    return pd.concat([by_impressions, squares.mean().to_frame("all").T]) ** 0.5


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("impressions", type=int)
    parser.add_argument("--ads", type=int, help="By default, one for every 100 impressions.")
    parser.add_argument("--users", type=int, help="By default, one for every 10 impressions.")
    parser.add_argument("--keep", type=Path, help="A folder for the project, in which a stopped run goes on.")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        project = options.keep or Path(scratch, "project")
        if not project.exists():
            log = LargeLog(options.ads or options.impressions // 100, options.users or options.impressions // 10)
            log.write(project, options.impressions)
            del log
        run_nights(project)
        print(errors(project).to_markdown(floatfmt=".5f"))
