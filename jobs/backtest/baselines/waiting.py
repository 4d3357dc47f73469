"""Delayed feedback as teams usually handle it: an impression is trained on once nearly all late labels are in."""

import numpy as np
import pyarrow as pa

from gme_pipeline.jobs.backtest.baselines.suite import Baselines
from gme_pipeline.jobs.backtest.log import with_label
from gme_pipeline.jobs.features.shown import hours

CLICK_DELAY_QUANTILE = 0.95  # an impression waits for as long as this share of the clicks takes to arrive


class WaitingRoom:
    """A queue that holds impressions back from the baselines until their labels can be trusted."""

    def __init__(self, baselines: Baselines, wait_hours: float, lag_hours: float) -> None:
        """Hold rows for `wait_hours`, for labels that arrive separately.

        Every event also takes `lag_hours` to land, that is, to become readable in the log.
        """
        self.baselines = baselines
        self.wait_hours = wait_hours
        self.lag_hours = lag_hours
        self.waiting: list[tuple[pa.Table, np.ndarray]] = []

    def observe(self, rows: pa.Table, features: np.ndarray) -> None:
        if not (self.wait_hours or self.lag_hours):
            self.baselines.observe(rows, features)
        else:
            self.waiting.append((rows, features))

    def release(self, now: float) -> None:
        """Pass on the rows that have waited long enough, with the labels that are known by the hour `now`."""
        landed_until = now - self.lag_hours
        waiting = self.waiting
        self.waiting = []
        for rows, features in waiting:
            is_ready = hours(rows) + self.wait_hours <= landed_until
            if is_ready.any():
                ready = rows.filter(is_ready)
                if self.wait_hours:
                    # `known_at` is when a row's click became known, and is null if it has none.
                    click_hours = np.nan_to_num(hours(ready, "known_at"), nan=np.inf)
                    ready = with_label(ready, pa.array(click_hours < landed_until))
                self.baselines.observe(ready, features[is_ready])
                if not is_ready.all():
                    self.waiting.append((rows.filter(~is_ready), features[~is_ready]))
            elif len(rows):
                self.waiting.append((rows, features))
