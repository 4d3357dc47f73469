"""The click spikes in the days that a night learns from.

A click spike is a day on which one ad was clicked implausibly more often than the others, as by a bot.
"""

import pyarrow as pa

from gme_pipeline.jobs.gates.daily import ClickSpike, click_spikes_in, counts_of
from gme_pipeline.jobs.runtime.night import Night
from gme_pipeline.schemas.tables import DAILY_COUNTS


def click_spikes_of(night: Night) -> list[ClickSpike]:
    counts = counts_of(night.warehouse, night.day_files_in_window(DAILY_COUNTS))
    return click_spikes_in(counts, night.settings)


def spiked_ad_ids(night: Night) -> pa.Array:
    """Return the ID of each click spike's ad."""
    return pa.array([spike.ad_id for spike in click_spikes_of(night)], pa.string())
