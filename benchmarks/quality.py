"""Prints the quality table on the public logs: `quality.py [CASE ...] [--seeds 3] [--without PART]`.

`GME_DATA` names the folder of the logs. docs/results.md has the method.
"""

import argparse
import json
import os
import shutil
import tempfile
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from ruamel.yaml import YAML
from vowpal import vowpal_predictions

from gme_core import Recipe, scores
from gme_pipeline.jobs.backtest.comparison import Comparison, Period
from gme_pipeline.jobs.backtest.log import Log
from gme_pipeline.jobs.backtest.movielens.experiment import NEIGHBORS, Trial
from gme_pipeline.jobs.backtest.movielens.runs import experiment_of
from gme_pipeline.jobs.backtest.replay import OURS, BacktestSpec, Replay
from gme_pipeline.jobs.runtime.threads import share_cores
from gme_pipeline.schemas import Settings, load_settings

ENCODED = {"type": "text", "encoder": "sentence-transformers/all-MiniLM-L6-v2"}
PARTS: dict[str, dict[str, Any]] = {
    "ad-keys": {"levels": False},
    "context-keys": {"all_rows": False},
    "generator": {"generator": "rnd-emb"},
    "graph": {"neighbors": 0},
}
RATES = ["click_rate", "click_rate_sd"]
Figures = Iterator[dict[str, Any]]


@dataclass(frozen=True)
class Backtest:
    """The days from `first` to `last` of an example's log, served with hourly refreshes or from one night."""

    log: str
    first: str
    last: str
    hourly: bool = True
    history_from: str | None = None  # earlier rows are left out of the log
    judged_from: str | None = None
    most_impressions: int | None = None  # only the ads with no more before `first` are judged
    encoder: bool = False
    has_totals: bool = False  # against which the intervals are judged

    def figures(self, folder: Path, model: dict[str, Any], baselines: bool) -> Figures:
        settings = self.settings(folder, model)
        if not (folder / "ingested").exists():  # which every seed shares
            Log(settings, folder / "ingested", self.last)
        scratch = Path(tempfile.mkdtemp(dir=folder))
        shutil.copytree(folder / "ingested", scratch / OURS)
        every_minutes = 60 if self.hourly else None
        replay = Replay(BacktestSpec(settings, self.first, self.last, every_minutes, frozen=not self.hourly), scratch)
        periods = []
        for period in Comparison(replay, scratch / "earlier").periods() if baselines else ours_alone(replay):
            rows = period.rows.select(["ad_id", "event_time", "label"]).to_pandas().assign(**period.probabilities)
            if self.has_totals:
                state = replay.pipelines[OURS].state
                ad = state.rows_of(period.rows["ad_id"])
                rows[RATES] = np.column_stack([np.where(ad < 0, np.nan, state.column(name, ad)) for name in RATES])
            periods.append(rows)
        rows = pd.concat(periods)
        yield from self._judge(settings, rows.drop(columns=RATES, errors="ignore"))
        if self.has_totals:
            is_covered = intervals_cover(rows)
            yield {"method": "gme, 90% intervals", "rows": len(is_covered), "covered": is_covered.mean()}
        if baselines:
            yield from self._judge(settings, vowpal_predictions(settings, self.first, self.hourly, scratch))

    def _judge(self, settings: Settings, rows: pd.DataFrame) -> Figures:
        rows = rows[rows.event_time >= (self.judged_from or self.first)]
        if self.most_impressions:
            log = pd.read_parquet(settings.impressions.path)
            counts = log[settings.impressions.ad_id][log.time < self.first].astype(str).value_counts()
            rows = rows[~rows.ad_id.isin(counts.index[counts > self.most_impressions])]
        for method in rows.columns.drop(["ad_id", "event_time", "label"]):
            yield {"method": method, "rows": len(rows), **asdict(scores(rows.label, rows[method]))}
        if self.hourly and settings.ads.created:
            log = pd.read_parquet(settings.impressions.path)
            first_shown = log.groupby(log[settings.impressions.ad_id].astype(str)).time.min()
            first_hour = pd.to_datetime(rows.ad_id.map(first_shown), utc=True).dt.floor("h")
            young = rows[rows.event_time.dt.floor("h") == first_hour]
            for method in rows.columns.drop(["ad_id", "event_time", "label"]):
                figures = asdict(scores(young.label, young[method]))
                yield {"method": f"{method}, an ad's first hour", "rows": len(young), **figures}

    def settings(self, folder: Path, model: dict[str, Any]) -> Settings:
        given = YAML(typ="safe").load(Path(__file__).parent.parent / f"examples/{self.log}.yml")
        if self.encoder:
            given["ads"]["attributes"]["headline"] = ENCODED
        if not (folder / "log.parquet").exists():
            log = pd.read_parquet(os.path.expandvars(given["impressions"]["path"]))
            day = log.time.dt.floor("D")
            log[day.between(self.history_from or day.min(), self.last)].to_parquet(folder / "log.parquet")
        given["impressions"]["path"] = "log.parquet"
        if not self.hourly:  # one night must know the whole catalog
            given["ads"].pop("created", None)
        model = dict(model)
        graph = {"neighbors": model.pop("neighbors", NEIGHBORS)}
        (folder / "gme.yml").write_text(json.dumps(given | {"model": model, "graph": graph}))
        return load_settings(folder / "gme.yml")


def ours_alone(replay: Replay) -> Iterator[Period]:
    for rows, _ in replay.served_periods():
        unknown = np.zeros(len(rows))
        yield Period(rows, unknown, unknown, {OURS: replay.pipelines[OURS].predict(rows)})


def intervals_cover(rows: pd.DataFrame) -> pd.Series:
    """Return for each ad and hour of Upworthy whether the 90% interval held the true click rate.

    The truth is the archive's total less the impressions seen so far. Its own noise is allowed for.
    """
    totals = pd.read_parquet(Path(os.environ["GME_DATA"], "upworthy/totals.parquet")).astype({"ad_id": str})
    hourly = rows.groupby(["ad_id", rows.event_time.dt.floor("h")]).agg(
        rate=("click_rate", "first"), sd=("click_rate_sd", "first"), shown=("label", "size"), clicked=("label", "sum")
    )
    total = totals.set_index("ad_id").loc[hourly.index.get_level_values(0), ["impressions", "clicks"]]
    rest = total.to_numpy() - (hourly.groupby("ad_id").cumsum() - hourly)[["shown", "clicked"]]
    noise = hourly.rate * (1 - hourly.rate) / rest.shown
    misses = (rest.clicked / rest.shown - hourly.rate).abs() / np.sqrt(hourly.sd**2 + noise)
    return misses.dropna() < 1.645


@dataclass(frozen=True)
class MovieLens:
    """A published split, cold and after each round of warm-up."""

    protocol: str

    def figures(self, folder: Path, model: dict[str, Any], baselines: bool) -> Figures:
        model = dict(model)
        neighbors = model.pop("neighbors", NEIGHBORS)
        recipe = replace(Recipe(), **model)
        experiment = experiment_of(Path(os.environ["GME_DATA"], "ml-1m"), self.protocol, 1, False, folder)
        outcomes = {
            f"gme, {outcome.key['warm_rows']} rows": outcome
            for outcome in experiment.outcomes([Trial("default", recipe, recipe, neighbors)], seeds=[recipe.seed])
        }
        if baselines:
            outcomes["logistic"] = experiment.logistic_regression()
        for method, outcome in outcomes.items():
            label = outcome.fold.test.label.numpy()
            yield {"method": method, "rows": len(label), **asdict(scores(label, outcome.probability))}


CASES: dict[str, Backtest | MovieLens] = {
    "kuairand-hourly": Backtest("kuairand", "2022-05-04", "2022-05-08"),
    "kuairand-older-model": Backtest("kuairand", "2022-04-29", "2022-05-08", judged_from="2022-05-04"),
    "kuairand-small-videos": Backtest("kuairand", "2022-05-04", "2022-05-08", hourly=False, most_impressions=50),
    "kuairand-seven-days": Backtest("kuairand", "2022-04-29", "2022-04-30"),
    "upworthy-hourly": Backtest("upworthy", "2014-10-18", "2014-10-31", has_totals=True),
    "upworthy-encoder": Backtest("upworthy", "2014-10-18", "2014-10-31", encoder=True),
    "upworthy-cold": Backtest("upworthy", "2014-10-18", "2014-10-31", hourly=False, encoder=True),
    "upworthy-cold-words": Backtest("upworthy", "2014-10-18", "2014-10-31", hourly=False),
    "upworthy-six-days": Backtest("upworthy", "2014-08-05", "2014-08-06"),
    "movielens-gme": MovieLens("gme"),
    "movielens-emerg": MovieLens("emerg"),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"Of: {', '.join(CASES)}. Default: all.")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--without", choices=PARTS, help="Leave out this part of the model.")
    arguments = parser.parse_args()
    if unknown := set(arguments.cases) - CASES.keys():
        parser.error(f"there is no case {min(unknown)}")
    share_cores()
    found = []
    for name in arguments.cases or CASES:
        with tempfile.TemporaryDirectory() as folder:
            for seed in range(arguments.seeds):
                model = {"seed": seed} | PARTS.get(arguments.without, {})
                # The baselines hardly depend on the seed, and take longer than the pipeline.
                for figures in CASES[name].figures(Path(folder), model, baselines=seed == 0):
                    found.append({"case": name, "seed": seed, **figures})
                    print("==", *found[-1].values(), flush=True)  # since the whole table takes hours
    columns = ["auc", "logloss", "calibration", "covered"]
    runs = pd.DataFrame(found, columns=["case", "rows", "method", *columns]).groupby(
        ["case", "rows", "method"], sort=False
    )
    table = runs[columns].mean().assign(seeds=runs.size()).reset_index()
    print(table.to_markdown(index=False, floatfmt=("", "", "", ".4f", ".5f", ".3f", ".3f")))


if __name__ == "__main__":
    main()
