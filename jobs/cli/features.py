"""`gme features`: write past impressions with the features that the pipeline would have served for them."""

import math
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from gme_pipeline.jobs.backtest.replay import OURS, BacktestSpec, Replay
from gme_pipeline.jobs.cli.backtest import print_refusals
from gme_pipeline.jobs.cli.output_file import scratch_folder_in
from gme_pipeline.jobs.days import shift_day
from gme_pipeline.jobs.errors import PipelineError
from gme_pipeline.jobs.warehouse.published import feature_names
from gme_pipeline.schemas.sources import SCORE
from gme_pipeline.schemas.tables import HISTORY, IMPRESSIONS, with_effects

FILE = "features.parquet"
ROWS_PER_GROUP = 200_000


def write_features(spec: BacktestSpec, out: Path) -> None:
    settings = spec.settings
    spec.check()
    attributes = [*settings.ads.embedded_attributes]
    event_fields = [IMPRESSIONS.arrow_schema.field(name) for name in ("event_id", "ad_id", "event_time", "label")]
    feature_fields = with_effects(HISTORY, attributes).without("ad_id", "embedding").arrow_schema
    schema = pa.schema([*event_fields, *feature_fields])
    # With --lag, a night is published only once its day's events have arrived. The replay starts so much earlier that
    # one has been published by the first impression that is written.
    lag_days = math.ceil(spec.lag_minutes / (24 * 60))
    earlier_spec = replace(spec, first=shift_day(spec.first, -lag_days))
    count = 0
    with scratch_folder_in(out) as scratch:
        replay = Replay(earlier_spec, scratch)
        with pq.ParquetWriter(scratch / FILE, schema) as writer:
            for rows in _row_groups(replay, spec.first, schema):
                writer.write_table(rows)
                count += len(rows)
        if not count:
            raise PipelineError(f"The log has no impressions from {spec.first} to {spec.last}.")
        (scratch / FILE).replace(out / FILE)
    print_refusals(replay)
    if settings.clicks:
        first_open_day = shift_day(f"{settings.today()}", -settings.clicks.window_days)
        if first_open_day <= spec.last:
            print(
                f"WARNING: Impressions from {first_open_day} on may still get clicks, "
                "so some of their labels of 0 are not final."
            )
    has_score = SCORE in settings.log_fields  # the offset corrects the logged score of the user's ranker
    features = [name for name in feature_names(attributes) if name != "logit_offset" or has_score]
    print(f"Wrote {count:,} impressions to {out / FILE}, with the features {', '.join(features)}.")


def _row_groups(replay: Replay, first: str, schema: pa.Schema) -> Iterator[pa.Table]:
    """Yield the impressions from the day `first` on, with their features, in batches that suit a parquet file."""
    start = replay.spec.settings.start_of_day(first)
    group = schema.empty_table()
    for impressions, _ in replay.served_periods():
        impressions = impressions.filter(pc.field("event_time") >= start)
        features = replay.pipelines[OURS].features(impressions)
        columns = [(features if name in features.column_names else impressions)[name] for name in schema.names]
        group = pa.concat_tables([group, pa.table(columns, schema.names).cast(schema)])
        if len(group) >= ROWS_PER_GROUP:
            yield group
            group = schema.empty_table()
    yield group
