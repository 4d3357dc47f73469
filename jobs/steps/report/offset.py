"""The effect of `logit_offset` on the logged ranker over one day, with the values that were really served."""

import numpy as np
import pyarrow as pa

from gme_core.metrics import mean_interval, row_losses
from gme_pipeline.jobs.features.shown import ads_of_own_day, files_of_own_day, sample_as_table
from gme_pipeline.jobs.runtime.night import Night
from gme_pipeline.jobs.state.offset import apply_offset, scores_in
from gme_pipeline.jobs.steps.report.live import MOST_ROWS
from gme_pipeline.jobs.warehouse import duck
from gme_pipeline.jobs.warehouse.history import History
from gme_pipeline.jobs.warehouse.manifests import Change
from gme_pipeline.schemas.sources import SCORE
from gme_pipeline.schemas.tables import HISTORY

# Each impression that has the user's score, with the offset that its ad had at that moment.
AS_SERVED = f"""
SELECT r.ad_id, label, {SCORE}, logit_offset FROM shown r ASOF JOIN history h
ON r.ad_id = h.ad_id AND r.event_time >= h.as_of WHERE {SCORE} IS NOT NULL AND logit_offset IS NOT NULL
"""


def measure_offset(night: Night) -> Change | None:
    """Return by how much the offset changed the ranker's log loss, unless no scored impression had one."""
    start = night.settings.start_of_day(night.ds)
    files = History(night.warehouse).files_between(start, night.end_of_day)
    ads = ads_of_own_day(night)
    shown = sample_as_table(night, files_of_own_day(night), pa.table({"ad_id": ads}), MOST_ROWS)
    if shown is None:
        return None
    with duck.connect() as connection:
        connection.register("shown", shown)
        connection.register("history", night.warehouse.dataset(HISTORY.only("ad_id", "as_of", "logit_offset"), files))
        rows = connection.sql(AS_SERVED).to_arrow_table()
    if not len(rows):
        return None
    label = rows["label"].to_numpy()
    scores = scores_in(rows)
    with_offset = apply_offset(scores, rows["logit_offset"].to_numpy())
    changes = row_losses(label, with_offset) - row_losses(label, scores)
    ad_numbers = np.asarray(rows["ad_id"].combine_chunks().dictionary_encode().indices)
    low, high = mean_interval(changes, ad_numbers) or (None, None)
    return Change(value=changes.mean(), low=low, high=high, impressions=len(rows))
