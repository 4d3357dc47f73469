"""What one night serves on the days after it, by seed and with each part left out: `one_night.py kuairand|upworthy`.

`GME_DATA` names the folder of the logs. docs/results.md has the method.
"""

import json
import os
import sys
import tempfile
from pathlib import Path

import pandas as pd
import pyarrow.parquet as pq
from ruamel.yaml import YAML

from gme_core import scores
from gme_pipeline.jobs.cli.predict import predict_file
from gme_pipeline.jobs.runtime.night import Night
from gme_pipeline.jobs.runtime.runner import run_step
from gme_pipeline.jobs.runtime.step_list import STEPS, Flags
from gme_pipeline.jobs.runtime.threads import share_cores
from gme_pipeline.schemas import load_settings

NIGHTS = {"kuairand": "2022-05-03", "upworthy": "2014-10-17"}
ENCODED = {"type": "text", "encoder": "sentence-transformers/all-MiniLM-L6-v2"}
VARIANTS = {
    **{f"seed {seed}": {"seed": seed} for seed in range(3)},
    "no levels": {"levels": False},
    "no linear half": {"all_rows": False},
    "no generator": {"generator": "rnd-emb"},
}


def judged_rows(name: str) -> pd.DataFrame:
    log = pq.read_table(Path(os.environ["GME_DATA"], name, "log.parquet")).to_pandas()
    day = log.time.dt.strftime("%F")
    if name == "upworthy":
        return log[day.between("2014-10-18", "2014-10-31")]
    counts = log.video_id[day <= NIGHTS[name]].value_counts()
    return log[(day > NIGHTS[name]) & ~log.video_id.isin(counts.index[counts > 50])]


def measure(name: str, given: dict, folder: Path) -> str:
    (folder / "gme.yml").write_text(json.dumps(given))
    night = Night(load_settings(folder / "gme.yml"), NIGHTS[name])
    stored = night.manifests.get(night.ds, "ingest")
    is_current = stored and stored.settings["ads"] == night.settings.without_secrets()["ads"]
    night.warehouse.storage.delete(night.warehouse.path("models"))  # so that no other variant's can serve
    for step in STEPS[bool(is_current) : -1]:
        run_step(night, step, Flags(accept_unusual=True))
    predict_file(night, folder / "judged.parquet", folder / "scored.parquet")
    rows = pd.read_parquet(folder / "scored.parquet")
    found = scores(rows[given["impressions"]["label"]].to_numpy(), rows.probability.to_numpy())
    return f"{len(rows):,} rows, AUC {found.auc:.4f}, log loss {found.logloss:.5f}, calibration {found.calibration:.3f}"


def main(name: str, folder: Path) -> None:
    given = YAML(typ="safe").load(Path(__file__).parent.parent / f"examples/{name}.yml")
    judged_rows(name).to_parquet(folder / "judged.parquet")
    if name == "upworthy":  # the catalog is known in advance
        del given["ads"]["created"]
        given["ads"]["attributes"]["headline"] = ENCODED
    for variant, model in VARIANTS.items():
        print(f"{variant}: {measure(name, given | {'model': model}, folder)}", flush=True)
    if name == "upworthy":
        given["ads"]["attributes"]["headline"] = "text"
        print(f"no encoder: {measure(name, given, folder)}")


if __name__ == "__main__":
    share_cores()
    with tempfile.TemporaryDirectory() as scratch:
        main(sys.argv[1], Path(scratch))
