"""Impressions whose labels may still come. They count for more as they age, and each label counts when it comes."""

from dataclasses import dataclass, replace

import numpy as np

from gme_core.state.cells import Cells
from gme_pipeline.jobs.features.delay_curve import Delay, step_of

RIPE = 0.999


@dataclass(frozen=True)
class Ripening:
    delay: Delay
    waiting: Cells  # with all their rows, and no clicks
    night: float  # its hour
    since: float  # the night looked at impressions from this hour on
    sampled: float  # and at this share of them

    def advanced(self, before: float, now: float, shown: Cells, labels: Cells) -> tuple["Ripening", Cells]:
        """With what the hours from `before` to `now` add to the evidence. `shown` and `labels` came in them."""
        waiting, exposure = Cells.joined(self.waiting, shown), self.delay.exposure
        counted = np.append(exposure(before - self.waiting.hour), np.zeros(len(shown.ad)))
        aged = waiting._replace(rows=waiting.rows * (exposure(now - waiting.hour) - counted))
        weight = np.where(labels.hour < self.night, self.sampled * (labels.hour >= self.since), 1)
        added = Cells.joined(aged, labels._replace(rows=weight * labels.rows, clicks=weight * labels.clicks))
        return self.awaiting(waiting, now), added.where(added.rows > 0)

    def awaiting(self, cells: Cells, now: float) -> "Ripening":
        cells = cells.where(self.delay.share(now - cells.hour) < RIPE)
        cells = cells.merged(np.floor(step_of(now - cells.hour) / 2), np.inf)
        return replace(self, waiting=cells._replace(clicks=np.zeros(len(cells.ad))))
