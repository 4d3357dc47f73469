"""What `logit_offset` adds to trees on nightly or hourly counters: `offset.py upworthy|kuairand nightly|hourly`.

The trees are refitted each night, and their scores are written into the log as a team would have logged them.
The pipeline then replays the judged days with hourly refreshes. `GME_DATA` names the folder of the logs.
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
from scipy.special import logit

from gme_core import scores
from gme_core.metrics import mean_interval, row_losses
from gme_pipeline.jobs.backtest.baselines.counters import Counters
from gme_pipeline.jobs.backtest.baselines.suite import MOST_ROWS
from gme_pipeline.jobs.backtest.baselines.trees import Trees
from gme_pipeline.jobs.backtest.log import Log
from gme_pipeline.jobs.backtest.replay import OURS, BacktestSpec, Replay
from gme_pipeline.jobs.columns import left_join
from gme_pipeline.jobs.features.shown import hours
from gme_pipeline.jobs.runtime.threads import share_cores
from gme_pipeline.jobs.state.offset import apply_offset, scores_in
from gme_pipeline.schemas import Settings, load_settings

# The first day that has scores, and the first and the last judged day.
DAYS = {"upworthy": ("2014-09-20", "2014-10-18", "2014-10-31"), "kuairand": ("2022-04-27", "2022-05-04", "2022-05-08")}


def scored_log(settings: Settings, first: str, last: str, period_hours: int, folder: Path) -> pd.DataFrame:
    """Return the log in its own columns, with the trees' `score` from the day `first` on."""
    log = Log(settings, folder, last)
    rows = log.with_users(left_join(log.rows(log.day_files), "ad_id", log.catalog(last), "ad_id"), last)
    counters = Counters(settings, period_hours)
    period = hours(rows) // period_hours
    starts = np.flatnonzero(np.diff(period, prepend=-1))
    parts = []
    for start, end in zip(starts, [*starts[1:], len(rows)], strict=True):
        parts.append(counters.features(rows[start:end], period[start] * period_hours))
        counters.observe(rows[start:end])
    features = np.concatenate(parts)

    label = rows["label"].to_numpy()
    ad = rows["ad_id"].to_numpy()
    day = hours(rows) // 24
    score = np.full(len(rows), np.nan)
    for today in np.unique(day[day >= pd.Timestamp(first).value // 86_400e9]):
        past = np.flatnonzero(day < today)[-MOST_ROWS:]
        start = logit(label[past].mean())
        trees = Trees(features[past], label[past], ad[past], np.full(len(past), start), seed=0)
        score[day == today] = trees.predict(features[day == today], start)
    own = settings.impressions
    names = {"ad_id": own.ad_id, "event_time": own.time.column, "label": own.label.column}
    return rows.select([*names, *own.features]).to_pandas().rename(columns=names).assign(score=score)


def main(name: str, freshness: str, folder: Path) -> None:
    settings = load_settings(Path(__file__).parent.parent / f"examples/{name}.yml")
    scored_from, first, last = DAYS[name]
    log = scored_log(settings, scored_from, last, {"nightly": 24, "hourly": 1}[freshness], folder / "plain")
    log.to_parquet(folder / "log.parquet")
    scored = settings.impressions.model_copy(update={"path": str(folder / "log.parquet"), "score": "score"})
    replay = Replay(BacktestSpec(settings.model_copy(update={"impressions": scored}), first, last, 60), folder)
    periods = []
    for rows, _ in replay.served_periods():
        offset = replay.pipelines[OURS].features(rows)["logit_offset"]
        periods.append(rows.select(["ad_id", "label", "_score"]).append_column("offset", offset))
    rows = pa.concat_tables(periods)

    label = rows["label"].to_numpy()
    methods = {"trees": scores_in(rows), "with the offset": apply_offset(scores_in(rows), rows["offset"].to_numpy())}
    for method, probability in methods.items():
        found = scores(label, probability)
        print(f"{method}: AUC {found.auc:.4f}, log loss {found.logloss:.5f}, calibration {found.calibration:.3f}")
    changes = row_losses(label, methods["with the offset"]) - row_losses(label, methods["trees"])
    low, high = mean_interval(changes, rows["ad_id"].to_numpy())
    print(f"On {len(rows):,} rows the log loss changes by {changes.mean():+.5f} ({low:+.5f} to {high:+.5f}).")


if __name__ == "__main__":
    share_cores()
    with tempfile.TemporaryDirectory() as scratch:
        main(*sys.argv[1:], Path(scratch))
