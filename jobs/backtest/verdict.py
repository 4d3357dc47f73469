"""Whether the pipeline wins, in plain words."""

from typing import NamedTuple

import pandas as pd

from gme_pipeline.jobs.backtest.replay import OTHER, OURS

FEWEST_CLICKS, FEWEST_ADS = 100, 10
MOST_MISCALIBRATION = 0.1


class Verdict(NamedTuple):
    state: str  # good, warn or bad
    word: str
    reason: str


def verdict_of(results: pd.DataFrame) -> Verdict:
    """Of one slice's results. Against its best rival by log loss, where the paired 95% interval decides."""
    figures = results.set_index(["metric", "method"])
    losses, ours = figures.loc["logloss"].drop([OURS, OTHER], errors="ignore"), figures.loc[("logloss", OURS)]
    if min(ours.clicks, ours.impressions - ours.clicks) < FEWEST_CLICKS or ours.ads < FEWEST_ADS:
        return Verdict("warn", "Too few rows", f"{ours.clicks:,} clicks on {ours.ads:,} ads decide nothing.")
    best, calibration = losses.value.idxmin(), figures.value["calibration", OURS]
    auc = figures.value["auc"]
    reason = (
        f"Its log loss is {ours.value:.5f} and its AUC {auc[OURS]:.3f}, against {losses.value[best]:.5f} and "
        f"{auc[best]:.3f} for the best rival, {best}. It predicts {calibration:.2f} times the clicks seen."
    )
    if (better := losses[losses.difference_high < 0]).size:
        return Verdict("bad", f"gme loses to {', '.join(better.sort_values('value').index)}", reason)
    if not (losses.difference_low > 0).all():
        return Verdict("warn", "Too close to tell", reason)
    if abs(calibration - 1) > MOST_MISCALIBRATION:
        return Verdict("warn", "gme is ahead, but miscalibrated", reason)
    return Verdict("good", "gme wins", reason)
