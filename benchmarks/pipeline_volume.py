"""A whole first night on 2 and on 20 million impressions, each step in its own process, as under Airflow."""

import tempfile
from pathlib import Path

from pipeline_runs import LAST_DAY, Run, manifests, run_gme, write_project

from gme_pipeline.jobs.cli.demo.synthetic import Size
from gme_pipeline.jobs.runtime.step_list import STEPS

DAYS = 10


def night(impressions: int) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as name:
        write_project(
            folder := Path(name), Size(DAYS, impressions // DAYS, first_ads=4000, daily_ads=400, users=100_000)
        )
        runs: dict[str, Run] = {step.name: run_gme(folder, step.name, "--date", str(LAST_DAY)) for step in STEPS}
        gates = sum(each["gate_seconds"] for each in manifests(folder, str(LAST_DAY)).values())
    spark_runs = [runs[step.name] for step in STEPS if step.engine == "spark"]
    seconds = sum(run.seconds for run in runs.values())
    return {f"{step}, s": run.seconds for step, run in runs.items()} | {
        "night, s": seconds,
        "gates, % of the night": 100 * gates / seconds,
        "driver's JVM, MB": max(run.java_mb for run in spark_runs),
        "driver's Python, MB": max(run.python_mb for run in spark_runs),
        "trainer, MB": runs["train"].python_mb,
    }


if __name__ == "__main__":
    small, large = night(2_000_000), night(20_000_000)
    for figure in small:
        print(f"{figure:24}{small[figure]:8.1f}{large[figure]:8.1f}{large[figure] / small[figure]:7.2f}x")
