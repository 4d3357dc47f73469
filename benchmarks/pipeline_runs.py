"""Synthetic projects for the pipeline's benchmarks, and running their steps with a watch on memory."""

import json
import os
import shutil
import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import dataclass
from datetime import date
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import psutil
from ruamel.yaml import YAML

from gme_pipeline.jobs.cli.demo.run import SETTINGS
from gme_pipeline.jobs.cli.demo.synthetic import AdServer, Size

EARLIER_RELEASE = "bc60031"
LAST_DAY = date(2024, 3, 31)
SKEWED_ATTRIBUTES = dict.fromkeys(("format", "category", "brand", "advertiser", "campaign"), "category")


@dataclass(frozen=True)
class Run:
    seconds: float
    python_mb: float  # peaks of resident memory
    java_mb: float
    worker_mb: float  # of the largest of Spark's Python workers
    core_seconds: float  # of the command and all that it starts

    @property
    def memory(self) -> str:
        return f"Python {self.python_mb:.0f} MB, JVM {self.java_mb:.0f} MB, worker {self.worker_mb:.0f} MB"


def run_gme(folder: Path, *arguments: str, path: Path | None = None) -> Run:
    return run_python(folder, "-m", "gme_pipeline.jobs", *arguments, path=path)


def unpack_earlier_release(folder: Path) -> Path:
    """Unpack the commit `EARLIER_RELEASE` into the folder, and return the `path` with which `run_gme` runs it."""
    archive = folder / "code.tar"
    subprocess.run(["git", "archive", "-o", archive, EARLIER_RELEASE], cwd=Path(__file__).parent.parent, check=True)
    shutil.unpack_archive(archive, folder / "code", filter="data")
    return folder / "code/src"


def run_python(folder: Path, *arguments: str, path: Path | None = None) -> Run:
    """Run Python in the folder, and measure it and all that it starts. It imports from `path` first."""
    env = os.environ | ({"PYTHONPATH": str(path)} if path else {})
    started = time.monotonic()
    peak_mb = dict.fromkeys(("python", "java", "worker"), 0.0)
    core_seconds: dict[int, float] = {}
    with psutil.Popen([sys.executable, *arguments], cwd=folder, env=env) as command:
        while command.poll() is None:
            for process in _family(command):
                with suppress(psutil.NoSuchProcess):
                    kind = _kind(process)
                    peak_mb[kind] = max(peak_mb[kind], process.memory_info().rss / 1e6)
                    core_seconds[process.pid] = sum(process.cpu_times()[:2])
            time.sleep(0.2)
    if command.returncode:
        raise subprocess.CalledProcessError(command.returncode, arguments)
    return Run(time.monotonic() - started, *peak_mb.values(), sum(core_seconds.values()))


def _family(command: psutil.Process) -> list[psutil.Process]:
    try:
        return [command, *command.children(recursive=True)]
    except psutil.NoSuchProcess:
        return []


def _kind(process: psutil.Process) -> str:
    if process.name() == "java":
        return "java"
    # "python" includes a copy that has been forked to start a program.
    return "worker" if "pyspark.daemon" in process.cmdline() else "python"


def manifests(folder: Path, ds: str) -> dict[str, dict[str, Any]]:
    return {file.stem: json.loads(file.read_text()) for file in folder.glob(f"warehouse/manifests/ds={ds}/*.json")}


def write_project(folder: Path, size: Size) -> None:
    """The demo's ad server at another size, logging to parquet."""
    server, settings = AdServer(LAST_DAY, size), YAML(typ="safe").load(SETTINGS)
    (folder / "logs").mkdir(parents=True)
    server.ads.to_csv(folder / "ads.csv", index=False)
    server.users.to_csv(folder / "users.csv", index=False)
    for day, log in server.days():
        log.to_parquet(folder / f"logs/{day}.parquet", index=False)
    settings["impressions"]["path"] = "logs/{ds}.parquet"
    (folder / "gme.yml").write_text(json.dumps(settings))


def made_log(folder: Path, rows: int, days: int, features: int = 3, files: int = 1, titled: bool = False) -> None:
    """Of 200 ads, with settings. Each file is named after its first day."""
    random, end = np.random.default_rng(0), np.datetime64(LAST_DAY, "s") + 86_399
    fields = {f"feature{at}": random.integers(20, size=rows) for at in range(features)}
    times, ads = end - np.linspace(days * 86_400 - 1, 0, rows).astype(int), random.integers(200, size=rows)
    log = pd.DataFrame({"ts": times, "ad": ads, "click": random.random(rows) < 0.05 + ads / 2000} | fields)
    (folder / "logs").mkdir(parents=True)
    for part in np.array_split(log.index, files):
        day = log.ts[part[0]].date()
        (folder / f"logs/{day}.csv").write_text(f"Report of {day}\n" * titled + log.loc[part].to_csv(index=False))
    mapping = {"ad_id": "ad", "time": "ts", "label": "click", "features": dict.fromkeys(fields, "category")}
    (folder / "gme.yml").write_text(json.dumps({"impressions": {"path": "logs"} | mapping}))


def skewed_ads(old: int, new: int) -> pd.DataFrame:
    """Values follow Zipf's law, and one format is on 40% of the ads. The old ads come first."""
    random, count = np.random.default_rng(0), old + new

    def zipf(values: int) -> np.ndarray:
        weights = 1 / np.arange(5, values + 5)
        return random.choice(values, count, p=weights / weights.sum())

    columns = {
        "ad_id": np.arange(count),
        "format": np.where(random.random(count) < 0.4, 0, random.integers(1, 50, count)),
        "category": zipf(2000),
        "brand": zipf(count // 10),
        "advertiser": zipf(count // 5),
        "campaign": zipf(count // 2),
    }
    return pd.DataFrame(columns).astype(str)
