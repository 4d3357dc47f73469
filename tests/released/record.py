"""Records what a release stores and offers: `python record.py format-N`, with that release installed.

The archive holds two warehouses on a synthetic log, and in `expected/` what the release then made of them.
"""

import json
import os
import re
import shutil
import subprocess
import sys
import tarfile
from datetime import date
from pathlib import Path

import numpy as np
import pandas as pd

import gme_core
from gme_pipeline.jobs.api import read_current
from gme_pipeline.jobs.cli.demo.run import write_demo
from gme_pipeline.jobs.cli.demo.synthetic import Size

DAYS = [f"2024-03-0{day}" for day in range(1, 8)]
CORRECTED = DAYS[1]
EARLIER_NIGHT, LAST_NIGHT, TODAY = DAYS[-3:]
REFRESHES = f"{TODAY}T04:00", f"{TODAY}T08:00"
NEXT_REFRESH = f"{TODAY}T12:00"
DAILY_ROWS, CUT_ROWS = 4000, 5
HERE = Path(__file__).parent.absolute()
FOLDER = Path("/tmp/gme-released")  # a warehouse holds absolute paths, so it is written at a known one
LOG = {"ad_id": "ad_id", "time": "ts"}
ADS = {"path": "ads.csv", "created": "created_at"}
ATTRIBUTES = {"brand": "category", "category": "category", "title": "text", "tags": "list", "price": "number"}
CONTEXT = {"user_id": "category", "position": "category"}
PROJECTS = {
    "ours": {
        "impressions": LOG | {"path": "logs/{ds}.csv", "event_id": "impression_id", "features": CONTEXT},
        "clicks": {"path": "clicks/{ds}.csv", "event_id": "impression_id", "time": "ts", "window_days": 1},
        "ads": ADS | {"attributes": ATTRIBUTES},
        "users": {"path": "users.csv", "id": "user_id", "features": {"age": "category"}},
        "refresh": {"every_minutes": 240},
        "feast": {},
    },
    "own-ranker": {
        "impressions": LOG | {"path": "logs/*.csv", "label": "click", "features": {"position": "category"}},
        "ads": ADS | {"attributes": {"brand": "category"}},
        "model": {"ranker": "frozen_ranker:FrozenRanker"},
    },
}


def gme(name, *arguments):
    subprocess.run(["gme", *arguments, "-c", f"{name}.yml"], cwd=FOLDER, check=True)


def write_sources():
    size = Size(len(DAYS), DAILY_ROWS, first_ads=120, daily_ads=12, users=1300)
    write_demo(FOLDER, date.fromisoformat(TODAY), size)
    log = pd.concat(pd.read_csv(FOLDER / f"logs/{day}.csv", parse_dates=["ts"]) for day in DAYS)
    clicks = log.loc[log.click == 1, ["impression_id", "ts"]]
    clicks["ts"] += pd.to_timedelta(np.random.default_rng(0).exponential(1800, len(clicks)).round(), "s")
    (FOLDER / "clicks").mkdir()
    for day, rows in clicks.groupby(clicks.ts.dt.date):
        rows.to_csv(FOLDER / f"clicks/{day}.csv", index=False)
    shutil.copy(HERE / "frozen_ranker.py", FOLDER)
    for name, settings in PROJECTS.items():
        (FOLDER / f"{name}.yml").write_text(json.dumps(settings | {"warehouse": name, "split": {"threshold": 150}}))


def write_warehouses():
    for name in PROJECTS:
        gme(name, "run", "--date", EARLIER_NIGHT)
    file = FOLDER / f"logs/{CORRECTED}.csv"
    shutil.copy(file, FOLDER / "expected/uncorrected.csv")
    file.write_text("".join(file.read_text().splitlines(keepends=True)[:-CUT_ROWS]))
    for name in PROJECTS:
        gme(name, "run", "--date", LAST_NIGHT)
        for time in REFRESHES:
            gme(name, "refresh", "--as-of", time)


def write_expectations(name):
    """The warehouse is put back afterwards, so that the tests can take the same steps."""
    expected = FOLDER / "expected"
    warehouse = FOLDER / name
    rows = "--input", f"logs/{TODAY}.csv"
    gme(name, "predict", "--date", LAST_NIGHT, *rows, "--output", expected / f"{name}-by-night.parquet")
    gme(name, "predict", "--current", *rows, "--output", expected / f"{name}-by-current.parquet")
    aside = shutil.copytree(warehouse, FOLDER / "aside")
    gme(name, "refresh", "--as-of", NEXT_REFRESH)
    refreshed = read_current(warehouse).drop_columns("covariance")
    refreshed.to_pandas().to_parquet(expected / f"{name}-refreshed.parquet")
    shutil.rmtree(warehouse)
    aside.rename(warehouse)


def documented_surface():
    """A member of a class counts only if the release's manual names it."""
    env = os.environ | {"GME_CONFIG": str(FOLDER / "ours.yml"), "AIRFLOW_HOME": str(FOLDER / "airflow")}
    facts = subprocess.check_output([sys.executable, HERE / "surface.py"], env=env, text=True).splitlines()
    pages = Path(gme_core.__file__).resolve().parent.parent.glob("docs/*.md")
    words = {"__init__", *re.findall(r"\w+", "".join(page.read_text() for page in pages))}
    matches = (re.match(r"gme_core\.\w+\.(\w+)", fact) for fact in facts)
    return [fact for fact, member in zip(facts, matches, strict=True) if not member or member[1] in words]


def record(target):
    write_sources()
    (FOLDER / "expected").mkdir()
    write_warehouses()
    for name in PROJECTS:
        write_expectations(name)
    for manifest in FOLDER.glob("*/manifests/*/*.json"):
        manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"host": "worker"}))
    with tarfile.open(HERE / f"{target}.tar.xz", "w:xz") as archive:
        archive.add(FOLDER, ".", filter=lambda entry: None if "__pycache__" in entry.name else entry)
    (HERE / f"{target}.txt").write_text("\n".join(documented_surface()) + "\n")
    shutil.rmtree(FOLDER)


if __name__ == "__main__":
    record(sys.argv[1])
