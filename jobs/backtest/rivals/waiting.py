"""Labels that come late, as teams deal with them: an impression teaches once nearly all such labels have come."""

import numpy as np
import pyarrow as pa

from gme_pipeline.jobs.backtest.log import with_label
from gme_pipeline.jobs.backtest.rivals.team import Rivals
from gme_pipeline.jobs.features.shown import hours

AWAITED_SHARE = 0.95


class WaitingRoom:
    def __init__(self, rivals: Rivals, wait_hours: float | None) -> None:
        """Without `wait_hours`, rows come with their labels."""
        self.rivals, self.wait_hours = rivals, wait_hours
        self.waiting: list[tuple[pa.Table, np.ndarray]] = []

    def observe(self, rows: pa.Table, features: np.ndarray) -> None:
        if self.wait_hours is None:
            self.rivals.observe(rows, features)
        else:
            self.waiting.append((rows, features))

    def release(self, now: float) -> None:
        waiting, self.waiting = self.waiting, []
        for rows, features in waiting:
            is_ripe = hours(rows) + (self.wait_hours or 0) <= now
            if is_ripe.any():
                ripe = rows.filter(is_ripe)
                label = pa.array(np.nan_to_num(hours(ripe, "known_at"), nan=np.inf) < now)
                self.rivals.observe(with_label(ripe, label), features[is_ripe])
            if not is_ripe.all():
                self.waiting.append((rows.filter(~is_ripe), features[~is_ripe]) if is_ripe.any() else (rows, features))
