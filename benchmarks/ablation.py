"""The defaults by seed, and with each part left out: `ablation.py kuairand|cold|hourly|movielens [VARIANT ...]`.

`cold` and `hourly` are Upworthy. `GME_DATA` names the folder of the logs. docs/results.md has the method.
"""

import json
import os
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow.parquet as pq
from ruamel.yaml import YAML

from gme_core import Recipe, scores
from gme_pipeline.jobs.backtest.movielens.experiment import Trial
from gme_pipeline.jobs.backtest.movielens.runs import experiment_of
from gme_pipeline.jobs.backtest.replay import Question, Replay
from gme_pipeline.jobs.cli.predict import predict_file
from gme_pipeline.jobs.runtime.night import Night
from gme_pipeline.jobs.runtime.runner import run_step
from gme_pipeline.jobs.runtime.step_list import STEPS, Flags
from gme_pipeline.jobs.runtime.threads import share_cores
from gme_pipeline.schemas import Settings, load_settings

NIGHTS = {"kuairand": "2022-05-03", "cold": "2014-10-17"}
UPWORTHY_DAYS = ("2014-10-18", "2014-10-31")
ENCODED = {"type": "text", "encoder": "sentence-transformers/all-MiniLM-L6-v2"}
VARIANTS = {
    **{f"seed-{seed}": {"seed": seed} for seed in range(3)},
    "no-levels": {"levels": False},
    "no-linear-half": {"all_rows": False},
    "no-generator": {"generator": "rnd-emb"},
    "other-text": {},  # `cold` without the encoder, `hourly` with it
}


def settings_of(log: str, variant: str, folder: Path) -> Settings:
    name = "kuairand" if log == "kuairand" else "upworthy"
    given = YAML(typ="safe").load(Path(__file__).parent.parent / f"examples/{name}.yml")
    if log == "cold":  # the catalog is known in advance
        del given["ads"]["created"]
    if name == "upworthy" and (log == "cold") != (variant == "other-text"):
        given["ads"]["attributes"]["headline"] = ENCODED
    (folder / "gme.yml").write_text(json.dumps(given | {"model": VARIANTS[variant]}))
    return load_settings(folder / "gme.yml")


def judged_rows(log: str, settings: Settings) -> pd.DataFrame:
    rows = pq.read_table(settings.impressions.path).to_pandas()
    day = rows.time.dt.strftime("%F")
    if log == "cold":
        return rows[day.between(*UPWORTHY_DAYS)]
    counts = rows.video_id[day <= NIGHTS[log]].value_counts()
    return rows[(day > NIGHTS[log]) & ~rows.video_id.isin(counts.index[counts > 50])]


def from_one_night(log: str, variant: str, folder: Path) -> None:
    night = Night(settings_of(log, variant, folder), NIGHTS[log])
    stored = night.manifests.get(night.ds, "ingest")
    is_current = stored and stored.settings["ads"] == night.settings.without_secrets()["ads"]
    night.warehouse.storage.delete(night.warehouse.path("models"))  # so that no other variant's can serve
    for step in STEPS[bool(is_current) : -1]:
        run_step(night, step, Flags(accept_unusual=True))
    judged_rows(log, night.settings).to_parquet(folder / "judged.parquet")
    predict_file(night, folder / "judged.parquet", folder / "scored.parquet")
    rows = pd.read_parquet(folder / "scored.parquet")
    show(variant, rows[night.settings.impressions.label.column].to_numpy(), rows.probability.to_numpy())


def hourly(log: str, variant: str, folder: Path) -> None:
    replay = Replay(Question(settings_of(log, variant, folder), *UPWORTHY_DAYS, 60), folder / variant)
    rows = pd.concat(pd.DataFrame(each.probabilities | {"label": each.rows["label"]}) for each in replay.periods())
    for method in rows.columns.drop("label"):
        show(f"{variant}, {method}", rows.label.to_numpy(), rows[method].to_numpy())


def movielens(_: str, variant: str, folder: Path) -> None:
    recipe = replace(Recipe(), **VARIANTS[variant])
    experiment = experiment_of(Path(os.environ["GME_DATA"], "ml-1m"), "gme", 1, False, folder)
    for outcome in experiment.outcomes([Trial(variant, recipe, recipe)]):
        show(f"{variant}, {outcome.key['warm_rows']} rows", outcome.fold.test.label.numpy(), outcome.probability)


def show(name: str, label: np.ndarray, probability: np.ndarray) -> None:
    found = scores(label, probability)
    figures = f"AUC {found.auc:.4f}, log loss {found.logloss:.5f}, calibration {found.calibration:.3f}"
    print(f"{name}: {len(label):,} rows, {figures}", flush=True)


MEASURES = {
    "kuairand": (from_one_night, [*VARIANTS][:-1]),
    "cold": (from_one_night, [*VARIANTS]),
    "hourly": (hourly, [*VARIANTS]),
    "movielens": (movielens, ["seed-0", "no-linear-half", "no-generator"]),  # `gme benchmark` has the seeds
}

if __name__ == "__main__":
    share_cores()
    measure, variants = MEASURES[sys.argv[1]]
    with tempfile.TemporaryDirectory() as scratch:
        for each in sys.argv[2:] or variants:
            measure(sys.argv[1], each, Path(scratch))
