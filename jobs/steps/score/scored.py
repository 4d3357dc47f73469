"""What scoring leaves for the step to write and judge."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

import pyarrow as pa

from gme_pipeline.jobs.warehouse.states import Snapshot


@dataclass(frozen=True)
class Scored:
    # Batches of the new ads' `ad_id`, `embedding`, `start`, `impressions`, `used` and `neighbor_count`.
    new_ads: Callable[[], Iterable[pa.Table]]
    expected: int
    snapshot: Snapshot | None  # None if a vector is not finite, as the gate will say
    not_finite: int  # numbers of the state
    shown: pa.Array  # at least the ads that were shown lately
