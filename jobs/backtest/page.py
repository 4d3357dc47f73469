"""The backtest's HTML page."""

import pandas as pd

from gme_pipeline.jobs.backtest.replay import OURS, Replay
from gme_pipeline.jobs.backtest.results import AGE, BASELINE_OF, Sample
from gme_pipeline.jobs.backtest.verdict import INTEGRATIONS, advice_of, verdict_of
from gme_pipeline.jobs.steps.report.templating import load_template


def render_page(replay: Replay, results: pd.DataFrame, sample: Sample) -> str:
    """Return the page for the `results`, which have a row for each slice of the impressions, method and metric.

    `sample` holds the impressions that were evaluated. `replay.pipelines` has ours, and any that `--compare` adds.
    An integration is a way to help the user's ranker: with the offset, or with the features.
    """
    slices: dict[str, list] = {}  # by what they are cut by, such as the ad's age
    for (by, name), rows in results.groupby(["by", "slice"], sort=False):
        metrics_by_method = {
            method: method_rows.set_index("metric").to_dict("index")
            for method, method_rows in rows.groupby("method", sort=False)
        }
        slices.setdefault(by, []).append({"name": name, "verdict": verdict_of(rows), "methods": metrics_by_method})
    [overall] = slices.pop("all")
    # The page draws each method's log loss less the pipeline's as a bar, on a scale that the widest gap sets.
    gaps = results.query("by == 'all' and metric == 'logloss'")[["difference", "difference_low", "difference_high"]]
    return load_template("backtest.html", "gme_pipeline.jobs.backtest").render(
        spec=replay.spec,
        overall=overall,
        advice=advice_of(results[results.by == "all"]),
        integrations=[
            (method, name, BASELINE_OF[method]) for method, name in INTEGRATIONS.items() if method in overall["methods"]
        ],
        by_age=[overall, *slices[AGE]],
        slices=slices,
        ours=OURS,
        widest=gaps.abs().max().max() or 1,
        refusals={name: pipeline.refusals for name, pipeline in replay.pipelines.items()},
        refused_refreshes={name: pipeline.refused_refreshes for name, pipeline in replay.pipelines.items()},
        sample=sample,
    )
