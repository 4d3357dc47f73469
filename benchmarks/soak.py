"""Random histories through the rule for events, and kills through real nights: `soak.py [HISTORIES [KILLS]]`."""

import os
import signal
import sys
import tempfile
import time
from contextlib import suppress
from datetime import date
from pathlib import Path
from random import Random

sys.path += [str(Path(__file__).parent.parent / folder) for folder in ("tests", "tests/events")]

from conftest import SMALL_DATA
from histories import History
from hypothesis import HealthCheck, settings
from hypothesis.stateful import run_state_machine_as_test
from keyed_histories import Keyed
from processes import finish
from project import DAYS, Project
from ruamel.yaml import YAML

from gme_pipeline.jobs.cli.demo.run import write_demo
from gme_pipeline.jobs.cli.demo.synthetic import Size
from gme_pipeline.jobs.runtime.step_list import STEPS
from gme_pipeline.schemas.tables import TABLES

NIGHTS = DAYS[-2:]
# Most kills go where most is written. Spark's other steps commit as `score` does, and are slower to start.
WEIGHTS = {"ingest": 3, "split": 1, "graph": 1, "samples": 1, "train": 3, "score": 4, "publish": 4, "report": 3}


def histories(wanted: int, machine: type) -> None:
    started = []

    def history() -> object:
        if started and len(started) % 250 == 0:
            print(f"{len(started):,} histories of {machine.__name__} so far", flush=True)
        started.append(None)
        return machine()

    how = settings(max_examples=wanted, stateful_step_count=20, deadline=None, suppress_health_check=HealthCheck)
    run_state_machine_as_test(history, settings=how)
    print(f"{len(started):,} histories of {machine.__name__}: nothing lost or doubled", flush=True)


def contents(project: Project) -> dict:
    found = {(table.name, day): project.rows(table.name, day) for table in TABLES[1:] for day in DAYS}
    found = {key: rows for key, rows in found.items() if not key[0].endswith("origins")}  # which names the load
    has_commit = any(project.warehouse.glob("feature_store/ad_embeddings/_delta_log/*.json"))
    return found | {("published", None): project.published() if has_commit else []}


def kill_during(project: Project, step: str, ds: str, seconds: float, random: Random) -> bool:
    """At a random moment of the step's work, or as soon as its commit has a journal. False if it finished first."""
    with project.spawn(step, "--date", ds, start_new_session=True) as process:
        process.stdout.readline()
        deadline = time.monotonic() + (random.uniform(0, seconds) if random.random() < 0.6 else 600)
        stale = {*project.warehouse.glob("_staging/*/journal.json")}
        while process.poll() is None and time.monotonic() < deadline:
            if not (journals := {*project.warehouse.glob("_staging/*/journal.json")}):
                stale = set()
            elif journals - stale:
                time.sleep(random.uniform(0, 0.005))
                break
            time.sleep(0.002)
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        assert process.wait() in (0, -signal.SIGKILL), process.stdout.read()
    return process.returncode != 0


def kills(wanted: int, folder: Path) -> None:
    write_demo(folder, date.fromisoformat(DAYS[-1]), Size(7, 1500, first_ads=50, daily_ads=5, users=100))
    given = YAML(typ="safe").load(folder / "gme.yml") | {"split": {"threshold": 80}, "spark": {"conf": SMALL_DATA}}
    for source in ("impressions", "ads", "users"):
        given[source]["path"] = str(folder / given[source]["path"])
    given["model"] = {"generator": "gme-r", "retrain_every_days": 1}
    calm, shaken = Project(folder / "calm", given), Project(folder / "shaken", given)
    finish(calm.spawn("run", "--date", NIGHTS[0], "--until", NIGHTS[-1]))
    whole, random, done = contents(calm), Random(0), 0
    for ds in NIGHTS:
        for step in (each.name for each in STEPS):
            before, seconds = contents(shaken), calm.manifest(ds, step).seconds + 2
            left = -(-wanted * WEIGHTS[step] // (sum(WEIGHTS.values()) * len(NIGHTS)))
            while left:
                if kill_during(shaken, step, ds, seconds, random):
                    left, done = left - 1, done + 1
                for key, rows in contents(shaken).items():
                    is_between_moves = not rows and not shaken.manifest(ds, step)
                    first_night = key[0] == "published" and rows == calm.published(NIGHTS[0])
                    assert rows in (before[key], whole[key]) or is_between_moves or first_night, f"{key} is torn"
            finish(shaken.spawn(step, "--date", ds))
            print(f"{ds} {step}: {done} kills so far", flush=True)
    assert contents(shaken) == whole
    print(f"{done} kills: no table torn, and every table as in the undisturbed nights")


if __name__ == "__main__":
    history_count, kill_count = (*map(int, sys.argv[1:]), *(5000, 100)[len(sys.argv) - 1 :])
    for kind in (Keyed, History) if history_count else ():
        histories(history_count // 2, kind)
    if kill_count:
        with tempfile.TemporaryDirectory() as scratch:
            kills(kill_count, Path(scratch))
