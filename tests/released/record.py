"""Records what the installed release stores and offers: `python record.py format-N`. All its data is synthetic."""

import json
import os
import shutil
import subprocess
import sys
import tarfile
from datetime import date
from pathlib import Path

DAYS = [f"2024-03-0{day}" for day in range(1, 8)]
SECOND, THIRD = DAYS[-3:-1]
HERE = Path(__file__).parent.absolute()
FOLDER = Path("/tmp/gme-released")  # a warehouse holds absolute paths, so it is written at a known one
LOG = {"path": "logs/{ds}.csv", "ad_id": "ad_id", "time": "ts", "label": "click"}
ADS = {"path": "ads.csv", "created": "created_at"}
PROJECTS = {
    "ours": {
        "impressions": LOG | {"event_id": "impression_id", "features": {"user_id": "category", "position": "category"}},
        "ads": ADS | {"attributes": {"brand": "category", "title": "text", "tags": "list", "price": "number"}},
        "users": {"path": "users.csv", "id": "user_id", "features": {"interest": "category"}},
        "feast": {},
    },
    "own-ranker": {
        "impressions": LOG | {"path": "logs/*.csv", "features": {"position": "category"}},
        "ads": ADS | {"attributes": {"brand": "category"}},
        "model": {"ranker": "frozen_ranker:FrozenRanker"},
    },
}


def gme(name, *arguments):
    subprocess.run(["gme", *arguments, "-c", f"{name}.yml"], cwd=FOLDER, check=True)


def record(target):
    from gme_pipeline.jobs.cli.demo.run import write_demo
    from gme_pipeline.jobs.cli.demo.synthetic import Size

    write_demo(FOLDER, date.fromisoformat(DAYS[-1]), Size(7, 1500, first_ads=50, daily_ads=5, users=100))
    shutil.copy(HERE / "frozen_ranker.py", FOLDER)
    for name, settings in PROJECTS.items():
        (FOLDER / f"{name}.yml").write_text(json.dumps(settings | {"warehouse": name, "split": {"threshold": 80}}))
        gme(name, "run", "--date", SECOND, "--until", THIRD)
        gme(
            name, "predict", "--date", THIRD, "--input", f"logs/{DAYS[-1]}.csv", "--output", f"{name}-predicted.parquet"
        )
        if name == "ours":
            gme(name, "rollback", "--date", SECOND)
        shutil.copytree(FOLDER / name, aside := FOLDER / "aside")
        gme(name, "run", "--date", DAYS[-1])
        shutil.copy(FOLDER / name / f"vectors/ds={DAYS[-1]}/part-00000.parquet", FOLDER / f"{name}-next.parquet")
        shutil.rmtree(FOLDER / name)
        aside.rename(FOLDER / name)
    for manifest in FOLDER.glob("*/manifests/*/*.json"):
        manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"host": "worker"}))
    with tarfile.open(HERE / f"{target}.tar.xz", "w:xz") as archive:
        archive.add(FOLDER, ".", filter=lambda each: None if "__pycache__" in each.name else each)
    env = os.environ | {"GME_CONFIG": str(FOLDER / "ours.yml"), "AIRFLOW_HOME": str(FOLDER / "airflow")}
    (HERE / f"{target}.txt").write_bytes(subprocess.check_output([sys.executable, HERE / "surface.py"], env=env))
    shutil.rmtree(FOLDER)


if __name__ == "__main__":
    record(sys.argv[1])
