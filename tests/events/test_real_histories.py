"""A few random histories through the real step, which whose Spark must also agree with DuckDB."""

import gzip
import shutil
from collections import Counter
from contextlib import suppress
from random import Random
from unittest.mock import patch

import pandas as pd
import pytest
from histories import DAYS, History
from project import csv_of
from small_store import LATENESS, Event, SmallStore

from gme_pipeline.jobs.warehouse.staging import Staging

PICKS, FLAGS = range(7), (False, True)
CHANGES = {
    "add": (DAYS, range(4), (5, 30, 50)),
    "append": (PICKS, FLAGS),
    "correct_a_label": (PICKS, PICKS),
    "cut": (PICKS, (0, 3, 25)),
    "copy_rename_or_compress": (PICKS, FLAGS, ("", ".gz")),
    "merge": (PICKS, PICKS, FLAGS),
    "split": (PICKS,),
    "archive": (PICKS,),
    "operate": (("move", "add_feature", "lose_ledger"),),
    "delete_a_partition": (DAYS,),
}


class RealStore:
    def __init__(self, project, dated, with_ids):
        log = {"path": "logs/{ds}" if dated else "logs", "lateness_days": LATENESS, "allow_empty_days": True}
        self.project = project.change(impressions=log | ({"event_id": "id"} if with_ids else {}))
        self.small, self.with_ids = SmallStore(), with_ids

    def events(self):
        files = list(self.project.warehouse.glob("impressions/*/*.parquet"))
        rows = [row for file in files for row in pd.read_parquet(file).itertuples()]
        return Counter(Event(str(r.event_time.date()), int(r.ad_id), r.label, int(r.event_id or 0)) for r in rows)

    def night(self, files, ds, reload, crash, overlap=None):
        self.project.change(impressions={"overlap": overlap})
        shutil.rmtree(self.project.folder / "logs", ignore_errors=True)
        for name, file in files.items():
            text = csv_of(
                *(f"{e.second},{e.time},{e.label},{e.id},x" for e in file.events), header="ad,ts,click,id,slot"
            )
            self.project.write(f"logs/{name}", gzip.compress(text.encode()) if name.endswith(".gz") else text)
        if crash:
            with patch.object(Staging, "commit", side_effect=KeyboardInterrupt), suppress(KeyboardInterrupt):
                self.project.run(ds, "ingest", reload=reload, accept_unusual=True)
            return False
        self.project.run(ds, "ingest", reload=reload, accept_unusual=True)
        self.small.night(files, ds, reload, overlap=overlap)
        assert self.with_ids or self.events() == self.small.events()  # with IDs, the files' times order them
        totals = [sum(n for (n,) in self.project.rows("daily_counts", day, "_impressions")) for day in DAYS]
        assert totals == [len(self.project.rows("impressions", day)) for day in DAYS]
        return True

    def move(self):
        folder = self.project.folder.rename(f"{self.project.folder}+")
        self.project = type(self.project)(folder, self.project.given)

    def add_feature(self):
        features = self.project.given["impressions"].get("features", {})
        self.project.change(impressions={"features": {f"f{len(features)}": {"type": "category", "column": "slot"}}})
        self.small.add_feature()

    def lose_ledger(self):
        self.project.write("warehouse/ledger.json", "")
        self.small.lose_ledger()

    def delete_day(self, day):
        shutil.rmtree(self.project.warehouse / f"impressions/ds={day}", ignore_errors=True)
        self.small.delete_day(day)


def run_history(project, seed):
    draw, history, dated, with_ids = Random(seed), History(), seed % 2 == 0, seed % 4 == 3
    history.new_store = lambda: RealStore(project, dated, with_ids)
    history.start(dated, with_ids)
    for ds in DAYS:
        history.add(ds, 2)
        history.night(draw.choice([ds, ds, draw.choice(DAYS)]), draw.random() < 0.25, draw.random() < 0.1)
        history.nothing_is_doubled_invented_or_lost()
        for name in draw.sample([*CHANGES], 3) if history.newest else ():
            getattr(history, name)(*map(draw.choice, CHANGES[name]))
    history.night(DAYS[-1], False, False)
    history.nothing_is_doubled_invented_or_lost()


@pytest.mark.slow
@pytest.mark.parametrize("seed", [1, pytest.param(0, marks=pytest.mark.long), pytest.param(3, marks=pytest.mark.long)])
def test_a_random_history(project, seed):
    run_history(project, seed)
