"""`gme backtest`."""

import tempfile
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from gme_pipeline.jobs.backtest.comparison import Comparison
from gme_pipeline.jobs.backtest.page import render_page
from gme_pipeline.jobs.backtest.replay import BacktestSpec, Replay
from gme_pipeline.jobs.backtest.results import Sample
from gme_pipeline.jobs.backtest.verdict import advice_of, verdict_of
from gme_pipeline.jobs.cli.printing import print_table
from gme_pipeline.jobs.errors import PipelineError
from gme_pipeline.schemas.tables import IMPRESSIONS

EVENT = IMPRESSIONS.only("ad_id", "event_time", "label").arrow_schema
PREDICTIONS = pa.schema([*EVENT, ("method", pa.string()), ("probability", pa.float32())])


def run_backtest(question: BacktestSpec, out: Path) -> None:
    settings = question.settings
    question.check()
    out.mkdir(parents=True, exist_ok=True)
    sample = Sample([*settings.ads.coded, *settings.context_features])
    with tempfile.TemporaryDirectory(dir=out.absolute(), prefix=".gme-") as name:
        replay = Replay(question, scratch := Path(name))
        with pq.ParquetWriter(scratch / "predictions.parquet", PREDICTIONS) as writer:
            for period in Comparison(replay, scratch / "earlier").periods():
                sample.add(period)
                events = period.rows.select(EVENT.names).columns
                parts = ([*events, pa.repeat(method, len(p)), p] for method, p in period.probabilities.items())
                writer.write_table(pa.concat_tables(pa.table(each, schema=PREDICTIONS) for each in parts))
        if not sample.count:
            raise PipelineError(f"No impression from {question.first} to {question.last} has a score.")
        results = sample.results()
        results.to_parquet(scratch / "results.parquet", index=False)
        (scratch / "index.html").write_text(render_page(replay, results, sample), encoding="utf-8")
        for file in ("predictions.parquet", "results.parquet", "index.html"):
            (scratch / file).replace(out / file)

    overall = results[results.by == "all"]
    table = overall.pivot(index="method", columns="metric", values="value").sort_values("logloss")
    rows = [(row.Index, f"{row.auc:.4f}", f"{row.logloss:.5f}", f"{row.calibration:.3f}") for row in table.itertuples()]
    print_table(["method", "AUC", "log loss", "calibration"], rows)
    if sample.unscored:
        print(f"{sample.unscored:,} impressions have no score, and were not judged.")
    print_refusals(replay)
    print("Our ranker in place of yours: {1}. {2}".format(*verdict_of(overall)))
    print("Your ranker with our help: {1}. {2}".format(*advice_of(overall)), f"See {out / 'index.html'}.")


def print_refusals(replay: Replay) -> None:
    for method, pipeline in replay.pipelines.items():
        if pipeline.refusals:
            print(f"The last state of {method} served on after the refused nights {', '.join(pipeline.refusals)}.")
        if pipeline.refused_refreshes:
            print(f"Gates refused {pipeline.refused_refreshes:,} refreshes of {method}.")
