"""The click spikes in the days that a night learns from.

A click spike is a day on which one ad was clicked implausibly more often than the others, as by a bot.
"""

import pyarrow as pa

from gme_pipeline.jobs.gates.daily import ClickSpike, click_spikes_in, counts_of
from gme_pipeline.jobs.runtime.night import Night
from gme_pipeline.jobs.warehouse.day_files import as_of
from gme_pipeline.schemas.tables import DAILY_COUNTS


def click_spikes_of(night: Night) -> list[ClickSpike]:
    day_files = as_of(night.day_files(DAILY_COUNTS), night.ds, night.settings.split.window_days)
    counts = counts_of(night.warehouse, day_files)
    return click_spikes_in(
        counts, night.settings.gates.max_ad_odds_ratio, is_sampled=bool(night.settings.impressions.weight)
    )


def spiked_ad_ids(night: Night) -> pa.Array:
    """Return the ID of each click spike's ad."""
    return pa.array([spike.ad_id for spike in click_spikes_of(night)], pa.string())
