"""A user's folder, for tests: source files, a settings file and a warehouse."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pyarrow.parquet as pq
from deltalake import DeltaTable
from typer.testing import CliRunner

from gme_pipeline.jobs.cli.app import app
from gme_pipeline.jobs.runtime.night import Night
from gme_pipeline.jobs.runtime.runner import run_step
from gme_pipeline.jobs.runtime.step_list import STEPS, Flags
from gme_pipeline.schemas import load_settings

ROOT = Path(__file__).parent.parent
PLAIN = {
    "impressions": {"path": "logs/{ds}.csv", "ad_id": "ad", "time": "ts", "label": "click"},
    "split": {"threshold": 3},
}
# The synthetic log of the fixture `finished`, and its nights. The first and the last train.
DAYS = [f"2024-03-0{day}" for day in range(1, 8)]
FIRST, SECOND, THIRD, UNRUN = DAYS[-4:]


def merged(base, changes):
    if not isinstance(base, dict) or not isinstance(changes, dict):
        return changes
    return base | {key: merged(base.get(key), value) for key, value in changes.items()}


def csv_of(*rows, header="ad,ts,click"):
    return "\n".join([header, *rows]) + "\n"


class Project:
    def __init__(self, folder, base=PLAIN, **changes):
        self.folder, self.given = Path(folder), base
        self.config, self.warehouse = self.folder / "gme.yml", self.folder / "warehouse"
        self.change(**changes)

    def change(self, **changes):
        self.given = merged(self.given, changes)
        self.write("gme.yml", json.dumps(self.given))
        return self

    def copy(self, folder, **changes):
        """With a warehouse of its own, and the same source files."""
        shutil.copytree(self.warehouse, Path(folder) / "warehouse")
        return Project(folder, self.given, **changes)

    def write(self, name, content):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    @property
    def settings(self):
        return load_settings(self.config)

    def night(self, ds):
        return Night(self.settings, ds)

    def run(self, ds, *steps, **flags):
        """Returns the last step's manifest."""
        night = self.night(ds)
        return [run_step(night, step, Flags(**flags)) for step in STEPS if step.name in steps or not steps][-1]

    def manifest(self, ds, step):
        return self.night(ds).manifests.get(ds, step)

    def rows(self, table, ds, *columns):
        """Sorted; tuples of `columns`, or whole rows as dicts. Read with no code of the pipeline's."""
        files = sorted((self.warehouse / table / f"ds={ds}").glob("*.parquet"))
        rows = [row for file in files for row in pq.ParquetFile(file).read().to_pylist()]
        return sorted((tuple(row[name] for name in columns) if columns else row for row in rows), key=repr)

    def published(self, ds=None):
        rows = DeltaTable(self.warehouse / "feature_store/ad_embeddings").to_pyarrow_dataset().to_table().to_pylist()
        return sorted((row for row in rows if ds in (None, row["ds"])), key=lambda row: (row["ds"], row["ad_id"]))

    def current(self):
        rows = DeltaTable(self.warehouse / "feature_store/current").to_pyarrow_dataset().to_table().to_pandas()
        assert rows.ad_id.is_unique and rows.model_version.nunique() <= 1
        return rows.set_index("ad_id").sort_index()

    def gme(self, *arguments):
        """The command's output. Its errors are raised."""
        result = CliRunner().invoke(app, [*map(str, arguments), "-c", str(self.config)], catch_exceptions=False)
        self.exit_code = result.exit_code
        return result.output

    def command(self, *arguments):
        return [sys.executable, "-m", "gme_pipeline.jobs", *arguments, "-c", self.config]

    def spawn(self, *arguments, **options):
        command = self.command(*arguments)
        return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, **options)
