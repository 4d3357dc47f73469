"""The backtest's conclusions in plain words.

They say whether the user's ranker should take the pipeline's offset or its features, and whether the pipeline's own
ranker beats the baselines.

The results have a row for each method and metric. Its `difference` is its `value` less the pipeline's. Its `change` is
its value less that of the same method without the pipeline's help. `_low` and `_high` are the ends of a 95% interval.
`LOGGED` is the user's ranker, by the score that it logged.
"""

from typing import NamedTuple

import pandas as pd

from gme_pipeline.jobs.backtest.baselines.suite import WITH_FEATURES
from gme_pipeline.jobs.backtest.comparison import WITH_OFFSET
from gme_pipeline.jobs.backtest.replay import OTHER, OURS
from gme_pipeline.jobs.backtest.results import BASELINE_OF
from gme_pipeline.schemas.sources import LOGGED

FEWEST_CLICKS = 100
FEWEST_ADS = 10
MOST_MISCALIBRATION = 0.1
# The methods in which a ranker takes the pipeline's help, and what it takes in each.
INTEGRATIONS = {WITH_OFFSET: "the offset", WITH_FEATURES: "the features"}


class BacktestVerdict(NamedTuple):
    state: str  # good, warn or bad, which sets its color on the page
    word: str  # the conclusion in a few words
    reason: str


def advice_of(results: pd.DataFrame) -> BacktestVerdict:
    """Recommend the offset or the features for one slice: of those that clearly help, the one with lower log loss."""
    if too_few := _too_few_rows(results):
        return too_few
    losses = results[results.metric == "logloss"].set_index("method")
    aucs = results[results.metric == "auc"].set_index("method").value
    measured = [method for method in INTEGRATIONS if method in losses.index]
    reasons = [
        f"With {INTEGRATIONS[method]}, the log loss of {BASELINE_OF[method]} changes by {losses.change[method]:+.5f} "
        f"({losses.change_low[method]:+.5f} to {losses.change_high[method]:+.5f}), "
        f"and its AUC from {aucs[BASELINE_OF[method]]:.3f} to {aucs[method]:.3f}."
        for method in measured
    ]
    helping = [method for method in measured if losses.change_high[method] < 0]
    if LOGGED not in losses.index:
        reasons.append("To judge the offset, log your ranker's score and set impressions.score.")
    elif WITH_FEATURES in helping and losses.value[WITH_FEATURES] >= losses.value[LOGGED]:
        helping.remove(WITH_FEATURES)
        reasons.append("Your ranker is better than those trees even so, and may gain nothing from the features.")
    if not helping:
        return BacktestVerdict("warn", "Neither way in clearly helps", " ".join(reasons))
    return BacktestVerdict("good", f"Use {INTEGRATIONS[losses.value[helping].idxmin()]}", " ".join(reasons))


def _too_few_rows(results: pd.DataFrame) -> BacktestVerdict | None:
    size = results.iloc[0]
    if min(size.clicks, size.impressions - size.clicks) < FEWEST_CLICKS or size.ads < FEWEST_ADS:
        return BacktestVerdict("warn", "Too few rows", f"{size.clicks:,} clicks on {size.ads:,} ads decide nothing.")
    return None


def verdict_of(results: pd.DataFrame) -> BacktestVerdict:
    """Compare the built-in ranker with each baseline in one slice, by the paired interval of the log loss."""
    metrics = results.set_index(["metric", "method"])
    not_baselines = [OURS, OTHER, *BASELINE_OF]
    losses = metrics.loc["logloss"].drop(not_baselines, errors="ignore")
    our_loss = metrics.loc[("logloss", OURS)]
    if too_few := _too_few_rows(results):
        return too_few
    best = losses.value.idxmin()
    calibration = metrics.value["calibration", OURS]
    auc = metrics.value["auc"]
    reason = (
        f"Its log loss is {our_loss.value:.5f} and its AUC {auc[OURS]:.3f}, against {losses.value[best]:.5f} and "
        f"{auc[best]:.3f} for the best baseline, {best}. It predicts {calibration:.2f} times the clicks seen."
    )
    better_baselines = losses[losses.difference_high < 0]
    if better_baselines.size:
        return BacktestVerdict("bad", f"gme loses to {', '.join(better_baselines.sort_values('value').index)}", reason)
    if not (losses.difference_low > 0).all():
        return BacktestVerdict("warn", "Too close to tell", reason)
    if abs(calibration - 1) > MOST_MISCALIBRATION:
        return BacktestVerdict("warn", "gme is ahead, but miscalibrated", reason)
    return BacktestVerdict("good", "gme wins", reason)
