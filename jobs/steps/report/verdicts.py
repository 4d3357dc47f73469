"""The conclusions that the live metrics support. Each function takes rows of the `metrics` table.

A row has one `metric` of one method, which the column `vectors` names: "published" is ours. Its `bucket` is the ads
with a certain number of earlier impressions. `low` and `high` bound its 95% interval, and a result is called clear if
that whole interval agrees. Calibration is the ratio of predicted to observed clicks.
"""

from typing import Any

from gme_pipeline.schemas.sources import LOGGED

Row = dict[str, Any]
BASELINES = {
    "mean-vector": "the old ads' mean vector",
    "random": "a random vector",
    "counters": "smoothed click counters",
    LOGGED: "your own ranker",
}
FEWEST_ADS = 10  # resampling fewer gives intervals that are too narrow
FEWEST_CLICKS = 30
SOUND_RATIO = 1.25  # predicted clicks may be this many times too many, or too few
DOUBTFUL_RATIO = 1.5  # beyond this, even a ratio that chance could explain is not called sound


def has_enough(row: Row) -> bool:
    """Tell whether a row of metrics rests on enough ads, clicks and non-clicks to conclude anything from."""
    return row["ads"] >= FEWEST_ADS and FEWEST_CLICKS <= row["clicks"] <= row["impressions"] - FEWEST_CLICKS


def faults(rows: list[Row]) -> list[str]:
    """Return a message for each thing that one day's metrics clearly show to be wrong."""
    messages = []
    for row in _published_rows(rows, "calibration"):
        low = row["low"] or 0
        high = row["high"] or float("inf")
        if row["ads"] >= FEWEST_ADS and _is_miscalibrated(row, SOUND_RATIO) and not low <= 1 <= high:
            messages.append(
                f"Clicks on {_describe_bucket(row)} were predicted at {row['value']:.2f} times their number."
            )
    for row in _published_rows(rows, "logloss"):
        # With no click there is no ratio, but the summed loss is then about the number predicted.
        if not row["clicks"] and row["value"] * row["impressions"] >= FEWEST_CLICKS:
            messages.append(f"None of {row['impressions']:,} impressions of {_describe_bucket(row)} was clicked.")
    for row in _published_rows(rows, "auc"):
        if row["bucket"] == "all" and has_enough(row) and (row["high"] or 1) < 0.5:
            messages.append(f"New ads' clicks were ranked worse than by chance: the AUC is {row['value']:.3f}.")
    messages += [
        f"The vectors clearly did worse than {BASELINES[row['vectors']]}."
        for row in gains([row for row in rows if row["vectors"] != LOGGED])  # a better ranker is no fault of ours
        if has_enough(row) and (row["high"] or 0) < 0
    ]
    return messages


def reason_for_doubt(rows: list[Row], earlier: list[Row]) -> str | None:
    """Return why one day's metrics do not show the vectors to be healthy, if they do not.

    A bucket has no interval if its ads fall into a few groups whose errors go together, such as new campaigns. It is
    then evaluated together with the `earlier` days.
    """
    ratios = _published_rows(rows, "calibration")
    if not any(row["bucket"] == "all" and has_enough(row) for row in ratios):
        return "too few clicks to judge" if ratios else "not yet measured"
    ratios = [row if row["low"] is not None else _pool_ratio(row, earlier) for row in ratios]
    is_sound = not any(
        _is_miscalibrated(row, SOUND_RATIO if row["bucket"] == "all" else DOUBTFUL_RATIO) for row in ratios
    )
    return None if is_sound and not faults(rows) else "predictions in doubt"


def _pool_ratio(ratio: Row, earlier: list[Row]) -> Row:
    """Return a bucket's calibration ratio over its own day and the earlier days together."""
    days = [row for row in (ratio, *_published_rows(earlier, "calibration")) if row["bucket"] == ratio["bucket"]]
    clicks = sum(row["clicks"] for row in days)
    predicted = sum(row["value"] * row["clicks"] for row in days if row["clicks"])
    return ratio | {"clicks": clicks, "value": predicted / clicks if clicks else None}


def answer(rows: list[Row]) -> dict[str, Any]:
    """Return whether the vectors helped over the recent days, and the counts behind that. Rows need their `ds`."""
    daily_gains = gains(rows)
    measurable = [row for row in daily_gains if has_enough(row)]
    better = sum(row["value"] > 0 for row in measurable)
    clearly_better = sum((row["low"] or 0) > 0 for row in measurable)
    clearly_worse = sum((row["high"] or 0) < 0 for row in measurable)
    if not measurable:
        verdict = "Too few clicks to tell."
    elif clearly_worse > clearly_better:
        verdict = "No."
    elif not clearly_better or better < len(measurable):
        verdict = "Not on every day." if clearly_better else "Too close to tell."
    else:
        last_day = max(row["ds"] for row in measurable)
        last_days_rows = [row for row in rows if row["ds"] == last_day]
        earlier_rows = [row for row in rows if row["ds"] < last_day]
        is_in_doubt = reason_for_doubt(last_days_rows, earlier_rows)
        verdict = "In doubt: see the calibration." if is_in_doubt else "Yes."
    counts = {"better": better, "clearly_better": clearly_better, "clearly_worse": clearly_worse}
    baselines = [name for method, name in BASELINES.items() if any(row["vectors"] == method for row in rows)]
    return {
        "word": verdict,
        "baselines": baselines,
        "days": len(measurable),
        "small_days": len(daily_gains) - len(measurable),
        **counts,
    }


def gains(rows: list[Row]) -> list[Row]:
    """Return each day's gain in log loss over the baseline that did best on that day."""
    overall = [
        row for row in rows if row["vectors"] in BASELINES and (row["bucket"], row["metric"]) == ("all", "logloss_gain")
    ]
    # The last row of each day wins, and has the smallest gain.
    by_day = {row.get("ds"): row for row in sorted(overall, key=lambda row: -row["value"])}
    return list(by_day.values())


def _published_rows(rows: list[Row], metric: str) -> list[Row]:
    return [row for row in rows if (row["vectors"], row["metric"]) == ("published", metric)]


def _is_miscalibrated(ratio: Row, factor: float) -> bool:
    """Tell whether a calibration ratio is off by more than `factor`, on enough observed or predicted clicks."""
    if ratio["value"] is None or ratio["clicks"] * max(1, ratio["value"]) < FEWEST_CLICKS:
        return False
    return not 1 / factor <= ratio["value"] <= factor


def _describe_bucket(row: Row) -> str:
    names = {"all": "new ads", "0": "never-shown ads", "no-vector": "ads without a vector"}
    return names.get(row["bucket"], f"ads with {row['bucket']} impressions")
