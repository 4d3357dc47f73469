"""Labels that come late, as teams deal with them: an impression teaches once nearly all such labels have come."""

import numpy as np
import pyarrow as pa

from gme_pipeline.jobs.backtest.baselines.suite import Baselines
from gme_pipeline.jobs.backtest.log import with_label
from gme_pipeline.jobs.features.shown import hours

AWAITED_SHARE = 0.95


class WaitingRoom:
    def __init__(self, rivals: Baselines, wait_hours: float, lag_hours: float) -> None:
        """Rows wait `wait_hours` for labels that come apart from them. Every event takes `lag_hours` to land."""
        self.rivals = rivals
        self.wait_hours = wait_hours
        self.lag_hours = lag_hours
        self.waiting: list[tuple[pa.Table, np.ndarray]] = []

    def observe(self, rows: pa.Table, features: np.ndarray) -> None:
        if not (self.wait_hours or self.lag_hours):
            self.rivals.observe(rows, features)
        else:
            self.waiting.append((rows, features))

    def release(self, now: float) -> None:
        landed = now - self.lag_hours
        waiting, self.waiting = self.waiting, []
        for rows, features in waiting:
            is_ripe = hours(rows) + self.wait_hours <= landed
            if is_ripe.any():
                ripe = rows.filter(is_ripe)
                if self.wait_hours:
                    ripe = with_label(ripe, pa.array(np.nan_to_num(hours(ripe, "known_at"), nan=np.inf) < landed))
                self.rivals.observe(ripe, features[is_ripe])
            if not is_ripe.all():
                self.waiting.append((rows.filter(~is_ripe), features[~is_ripe]) if is_ripe.any() else (rows, features))
