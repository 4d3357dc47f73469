"""What commands cost beside plain Spark, an easier input, or an earlier commit: `pipeline_overhead.py [NAME ...]`.

Each side is a whole process, on synthetic data except in the backtest. The two take turns, `RUNS` times.
The small night has a third side: ours after `gme precompile`.
"""

import os
import shutil
import sys
import tempfile
from collections.abc import Callable, Sequence
from datetime import timedelta
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any
from unittest.mock import patch

from pipeline_runs import LAST_DAY, Run, made_log, run_gme, run_python, unpack_earlier_release

from gme_pipeline.jobs.cli.demo.run import write_demo
from gme_pipeline.jobs.cli.demo.synthetic import Size
from gme_pipeline.jobs.runtime.spark_conf import ARCHIVE_VARIABLE

RUNS = int(os.environ.get("RUNS", "3"))
DS, DAY_BEFORE = str(LAST_DAY), str(LAST_DAY - timedelta(days=1))
SMALL = Size(days=5, daily_impressions=4000, first_ads=100, daily_ads=10, users=200)
PLAIN_JOB = """
import sys
from pyspark.sql import SparkSession, functions as F
conf = {"spark.ui.enabled": "false", "spark.log.level": "OFF", "spark.driver.host": "127.0.0.1"}
spark = SparkSession.builder.master("local[*]").config(map=conf).getOrCreate()
schema = "impression_id long, ts timestamp, ad_id string, user_id string, position int, device string, click int"
rows = spark.read.csv(sys.argv[1], schema, header=True).withColumn("ds", F.to_date("ts"))
rows.write.partitionBy("ds").parquet("plain", mode="overwrite")
"""
Side = Callable[[], Run]


def from_stored(folder: Path, stored: Path | None, *arguments: str) -> Run:
    shutil.rmtree(folder / "warehouse", ignore_errors=True)
    if stored:
        shutil.copytree(stored, folder / "warehouse")
    return run_gme(folder, *arguments)


def first_load(folder: Path) -> Side:
    return partial(from_stored, folder, None, "ingest", "--date", DS, "--accept-unusual")


def ingest(folder: Path) -> tuple[Side, Side]:
    write_demo(folder, LAST_DAY, Size(4, 1_000_000, first_ads=4000, daily_ads=400, users=100_000))
    return first_load(folder), partial(run_python, folder, "-c", PLAIN_JOB, "logs")


def small_project(folder: Path) -> Path:
    write_demo(folder, LAST_DAY, SMALL)
    (folder / "gme.yml").write_text((folder / "gme.yml").read_text().replace("threshold: 300", "threshold: 120"))
    return folder


def night(folder: Path) -> tuple[Side, Side]:
    run_gme(small_project(folder), "run", "--date", DAY_BEFORE)
    ours = partial(from_stored, folder, (folder / "warehouse").rename(folder / "stored"), "run", "--date", DS)
    return ours, partial(run_python, folder, "-c", PLAIN_JOB, f"logs/{DS}.csv")


def loading(folder: Path, *shape: int, **more: Any) -> Side:
    made_log(folder, *shape, **more)
    return first_load(folder)


def titles(folder: Path) -> tuple[Side, Side]:
    log = partial(loading, rows=60_000, days=60, files=60)
    return log(folder / "titled", titled=True), log(folder / "bare")


def features(folder: Path) -> tuple[Side, Side]:
    return loading(folder / "wide", 50_000, 5, 200), loading(folder / "narrow", 50_000, 5, 20)


def history(folder: Path) -> tuple[Side, Side]:
    return loading(folder / "long", 220_000, 3000), loading(folder / "short", 220_000, 10)


def backtest(folder: Path) -> tuple[Side, Side]:
    """Fourteen hourly days of Upworthy, whose files must be in the folder that `GME_DATA` names."""
    shutil.copy(Path(__file__).parent.parent / "examples/upworthy.yml", folder / "gme.yml")
    arguments = ["backtest", "--from", "2014-10-18", "--until", "2014-10-31", "--every", "60", "--out", "out"]
    ours = partial(run_gme, folder, *arguments)
    return ours, partial(ours, path=unpack_earlier_release(folder))


COMPARISONS = {comparison.__name__: comparison for comparison in (ingest, night, backtest, titles, features, history)}


def precompiled(side: Side, archive: Path) -> Run:
    with patch.dict(os.environ, {ARCHIVE_VARIABLE: str(archive)}):
        if not archive.exists():
            run_gme(archive.parent, "precompile")
        return side()


def tell(name: str, ours: Sequence[Run], others: Sequence[Run]) -> None:
    ratios = [own.seconds / other.seconds for own, other in zip(ours, others, strict=True)]
    figures = (
        f"{median(run.seconds for run in runs):.1f} s ({max(runs, key=lambda run: run.java_mb).memory})"
        for runs in (ours, others)
    )
    spread = f"{median(ratios):.2f}x ({min(ratios):.2f} to {max(ratios):.2f})"
    print(f"== {name}: {spread}; {' beside '.join(figures)}", flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as kept:
        os.environ[ARCHIVE_VARIABLE] = f"{kept}/none"
        for name in sys.argv[1:] or COMPARISONS:
            with tempfile.TemporaryDirectory() as scratch:
                sides = [*COMPARISONS[name](Path(scratch))]
                if name == "night":
                    sides.append(partial(precompiled, sides[0], Path(kept, "classes.jsa")))
                ours, others, *quicker = zip(*([side() for side in sides] for _ in range(RUNS)), strict=True)
            tell(name, ours, others)
            for runs in quicker:
                tell(f"{name}, precompiled", runs, others)
