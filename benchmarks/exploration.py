"""Clicks earned by ways of sharing each Upworthy test's impressions among its ads. The clicks are simulated.

Each test of 2014-10-18 to 10-31 has its real number of impressions, in six hourly rounds. A click is drawn at the ad's
rate in the full totals. Our state starts from night 10-17, and refreshes hourly. `GME_DATA` names the logs' folder.
"""

import os
import tempfile
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
from scipy.special import logit

from gme_pipeline.jobs.backtest.log import Log
from gme_pipeline.jobs.backtest.ours import Pipeline
from gme_pipeline.jobs.runtime.threads import share_cores
from gme_pipeline.schemas import load_settings

NIGHT, LAST, ROUNDS, DRAWS, SEEDS = "2014-10-17", "2014-10-31", 6, 1000, 3
Draw = Callable[[pd.DataFrame], np.ndarray]  # [DRAWS, ads]: each draw's best ad gets a share of the impressions


def simulate(ads: pd.DataFrame, draw: Draw, random: np.random.Generator, ours: Pipeline | None = None) -> int:
    ads = ads.assign(shown=0, clicked=0)
    for now in pd.date_range(ads.start.min(), ads.start.max() + timedelta(hours=ROUNDS), freq="h"):
        if ours:
            ours.refresh(now.to_pydatetime())
        for _, test in ads[(ads.start <= now) & (now < ads.start + timedelta(hours=ROUNDS))].groupby("test_id"):
            shares = np.bincount(draw(test).argmax(1), minlength=len(test)) / DRAWS
            shown = random.multinomial(test.impressions.sum() // ROUNDS, shares)
            clicked = random.binomial(shown, test.clicks / test.impressions)
            ads.loc[test.index, ["shown", "clicked"]] += np.c_[shown, clicked]
            if ours:
                label = np.concatenate([np.arange(n) < c for n, c in zip(shown, clicked, strict=True)]).astype(np.int32)
                times = pa.repeat(now.to_pydatetime(), len(label))
                ours.observe(
                    pa.table({"ad_id": test.ad_id.to_numpy().repeat(shown), "event_time": times, "label": label})
                )
    return int(ads.clicked.sum())


def compare(ads: pd.DataFrame, earlier: pd.DataFrame, ours: Pipeline, seed: int) -> dict[str, int]:
    random, rates = np.random.default_rng(seed), earlier.clicks / earlier.impressions
    weight = rates.mean() * (1 - rates.mean()) / rates.var() - 1

    def beta(clicks: float, others: float) -> Draw:
        return lambda x: random.beta(clicks + x.clicked, others + x.shown - x.clicked, (DRAWS, len(x)))

    def greedy(x: pd.DataFrame) -> np.ndarray:
        return ((x.clicked + weight * rates.mean()) / (x.shown + weight)).to_numpy() + random.random(
            (DRAWS, len(x))
        ) / 1e12

    def from_state(x: pd.DataFrame) -> np.ndarray:
        place = ours.state.places(pa.array(x.ad_id))
        rate, sd = (ours.state.column(name, place) for name in ("click_rate", "click_rate_sd"))
        return random.normal(logit(rate), sd / (rate * (1 - rate)), (DRAWS, len(x)))

    rivals = {
        "even split": lambda x: random.random((DRAWS, len(x))),
        "greedy counters": greedy,
        "Thompson, flat prior": beta(1, 1),
        "Thompson, earlier ads' prior": beta(weight * rates.mean(), weight * (1 - rates.mean())),
    }
    found = {name: simulate(ads, draw, random) for name, draw in rivals.items()}
    return found | {"Thompson, our state": simulate(ads, from_state, random, ours)}


def main(folder: Path) -> None:
    data = Path(os.environ["GME_DATA"], "upworthy")
    totals = pd.read_parquet(data / "totals.parquet", columns=["ad_id", "impressions", "clicks"])
    ads = pd.read_parquet(data / "ads.parquet").merge(totals).astype({"ad_id": str})
    ads["start"] = pd.to_datetime(ads.groupby("test_id").created.transform("max"), utc=True).dt.ceil("h")
    settings = load_settings(Path(__file__).parent.parent / "examples/upworthy.yml")
    ours, is_later = Pipeline(Log(settings, folder, NIGHT), NIGHT, True, {}), ads.start > settings.end_of_day(NIGHT)
    ours.morning(LAST)
    runs = []
    for seed in range(SEEDS):
        ours.serve(NIGHT)
        runs.append(compare(ads[is_later], ads[~is_later], ours, seed))
    clicks = pd.DataFrame(runs)
    print(f"{ads.test_id[is_later].nunique()} tests; refused refreshes: {ours.refused_refreshes}")
    print(clicks.agg(["mean", "min", "max"]).T.assign(over_even=clicks.mean() / clicks["even split"].mean()))


if __name__ == "__main__":
    share_cores()
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
