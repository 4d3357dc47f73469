"""`gme backtest`: replay past days, and write each method's predictions, its metrics and a page about them."""

from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from gme_pipeline.jobs.backtest.comparison import Comparison, Period
from gme_pipeline.jobs.backtest.page import render_page
from gme_pipeline.jobs.backtest.replay import BacktestSpec, Replay
from gme_pipeline.jobs.backtest.results import Sample
from gme_pipeline.jobs.backtest.verdict import advice_of, verdict_of
from gme_pipeline.jobs.cli.output_file import scratch_folder_in
from gme_pipeline.jobs.cli.printing import print_table
from gme_pipeline.jobs.errors import PipelineError
from gme_pipeline.schemas.tables import IMPRESSIONS

EVENT_SCHEMA = IMPRESSIONS.only("ad_id", "event_time", "label").arrow_schema
PREDICTIONS_SCHEMA = pa.schema([*EVENT_SCHEMA, ("method", pa.string()), ("probability", pa.float32())])


def run_backtest(spec: BacktestSpec, out: Path) -> None:
    settings = spec.settings
    spec.check()
    slicing_features = [*settings.ads.embedded_attributes, *settings.context_features]
    sample = Sample(slicing_features)
    with scratch_folder_in(out) as scratch:
        replay = Replay(spec, scratch)
        with pq.ParquetWriter(scratch / "predictions.parquet", PREDICTIONS_SCHEMA) as writer:
            for period in Comparison(replay, scratch / "earlier").periods():
                sample.add(period)
                writer.write_table(_predictions_of(period))
        if not sample.count and sample.unscored:
            raise PipelineError(f"No impression from {spec.first} to {spec.last} has a score.")
        if not sample.count:
            raise PipelineError(
                f"The first {spec.lag_minutes:,} minutes of --lag are not judged, and no impression is left by "
                f"{spec.last}. Choose an earlier --from or a later --until."
            )
        results = sample.results()
        results.to_parquet(scratch / "results.parquet", index=False)
        (scratch / "index.html").write_text(render_page(replay, results, sample), encoding="utf-8")
        for file in ("predictions.parquet", "results.parquet", "index.html"):
            (scratch / file).replace(out / file)

    overall = results[results.by == "all"]  # the other rows are of slices, such as by the ad's age
    table = overall.pivot(index="method", columns="metric", values="value").sort_values("logloss")
    rows = [(row.Index, f"{row.auc:.4f}", f"{row.logloss:.5f}", f"{row.calibration:.3f}") for row in table.itertuples()]
    print_table(["method", "AUC", "log loss", "calibration"], rows)
    if sample.unscored:
        print(f"{sample.unscored:,} impressions have no score, and were not judged.")
    print_refusals(replay)
    verdict = verdict_of(overall)
    print(f"Our ranker in place of yours: {verdict.word}. {verdict.reason}")
    advice = advice_of(overall)
    print(f"Your ranker with our help: {advice.word}. {advice.reason} See {out / 'index.html'}.")


def _predictions_of(period: Period) -> pa.Table:
    """Return one row for each impression and method."""
    events = period.rows.select(EVENT_SCHEMA.names).columns
    return pa.concat_tables(
        pa.table([*events, pa.repeat(method, len(probability)), probability], schema=PREDICTIONS_SCHEMA)
        for method, probability in period.probabilities.items()
    )


def print_refusals(replay: Replay) -> None:
    """Print which nights of the replay failed on their gates or their input, and how many refreshes did."""
    for method, pipeline in replay.pipelines.items():
        if pipeline.refusals:
            print(f"The last state of {method} served on after the refused nights {', '.join(pipeline.refusals)}.")
        if pipeline.refused_refreshes:
            print(f"Gates refused {pipeline.refused_refreshes:,} refreshes of {method}.")
