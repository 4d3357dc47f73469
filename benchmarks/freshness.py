"""What `click_rate` and `click_rate_sd` are worth, in an hourly replay: `freshness.py upworthy|kuairand`.

Trees learn nightly from the replayed days, with and without the two as `current` had them at each impression.
`GME_DATA` names the folder of the logs.
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd

from gme_core import scores
from gme_pipeline.jobs.backtest.replay import OURS, Question, Replay
from gme_pipeline.jobs.backtest.rivals.trees import Trees
from gme_pipeline.jobs.runtime.threads import share_cores
from gme_pipeline.schemas import load_settings

DAYS = {"upworthy": ("2014-10-11", "2014-10-18", "2014-10-31"), "kuairand": ("2022-04-29", "2022-05-04", "2022-05-08")}
OUR_FEATURES = ["click_rate", "click_rate_sd"]


def replayed(name: str, folder: Path) -> tuple[pd.DataFrame, np.ndarray]:
    """The rows, and their counters."""
    settings = load_settings(Path(__file__).parent.parent / f"examples/{name}.yml")
    replay, parts, counters = Replay(Question(settings, DAYS[name][0], DAYS[name][2], 60), folder), [], []
    for period in replay.periods():
        state, rows = replay.pipelines[OURS].state, period.rows.select(["ad_id", "event_time", "label"]).to_pandas()
        ad = state.places(period.rows["ad_id"])
        ours = {name: np.where(ad < 0, np.nan, state.column(name, ad)) for name in OUR_FEATURES}
        parts.append(rows.assign(**ours, **period.probabilities))
        counters.append(replay.rivals.counters.features(period.rows, rows.event_time[0].floor("h").timestamp() / 3600))
    print(f"refused refreshes: {replay.pipelines[OURS].refused_refreshes}")
    return pd.concat(parts, ignore_index=True), np.concatenate(counters)


def by_trees(rows: pd.DataFrame, features: np.ndarray, first: str, seed: int) -> np.ndarray:
    day, found = rows.event_time.dt.strftime("%F"), []
    for today in day[day >= first].unique():
        trees = Trees(seed)
        trees.fit(features[day < today], rows.label[day < today].to_numpy())
        found.append(trees.predict(features[day == today]))
    return np.concatenate(found)


def main(name: str, folder: Path) -> None:
    (rows, counters), first = replayed(name, folder), DAYS[name][1]
    judged = rows[rows.event_time >= first]
    methods = {each: [judged[each].to_numpy()] for each in (OURS, "trees", "logistic", "counters", "constant")}
    for method, features in {
        "replayed days' trees": counters,
        "with ours": np.c_[counters, rows[OUR_FEATURES]],
    }.items():
        methods[method] = [by_trees(rows, features, first, seed) for seed in range(3)]
    for method, runs in methods.items():
        found = [scores(judged.label.to_numpy(), each) for each in runs]
        auc, loss, calibration = np.mean([(each.auc, each.logloss, each.calibration) for each in found], 0)
        print(f"{method}: {len(judged):,} rows, AUC {auc:.4f}, log loss {loss:.5f}, calibration {calibration:.3f}")


if __name__ == "__main__":
    share_cores()
    with tempfile.TemporaryDirectory() as scratch:
        main(sys.argv[1], Path(scratch))
