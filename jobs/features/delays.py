"""The delay from an impression to its click, as a night learns it. A label is the record of such a click."""

from dataclasses import replace

import numpy as np

from gme_pipeline.jobs.days import days_between
from gme_pipeline.jobs.features.delay_curve import Delay, step_sql
from gme_pipeline.jobs.gates.daily import counts_of, register_counts
from gme_pipeline.jobs.runtime.night import Night
from gme_pipeline.jobs.warehouse import duck
from gme_pipeline.jobs.warehouse.day_files import as_of, paths_of
from gme_pipeline.schemas.tables import DAILY_COUNTS, LABELS

MATURE_DAYS = 28  # the delay is learned from the click window plus this many days
HIGHEST_RATE = 0.9  # at a click rate of 1, impressions without a label would have no weight
# Counts the labels by their delay and by their impression's age. Both are in the logarithmic steps of
# `delay_curve.step_of`. A minute has 6e7 microseconds.
DELAYS = f"""
CREATE MACRO steps(micros) AS {step_sql("micros / 6e7")};
SELECT ceil(steps(epoch_us(known_at) - epoch_us(event_time))), floor(steps($now - epoch_us(event_time))), count(*)
FROM labels GROUP BY ALL ORDER BY ALL
"""


def delay_of(night: Night) -> Delay | None:
    """Return the delay of the log's labels as of the night, or None if labels come with their impressions."""
    clicks = night.settings.clicks
    if not clicks:
        return None
    days = clicks.window_days + MATURE_DAYS
    midnight = night.end_of_day
    with duck.connect() as connection:
        labels = night.warehouse.dataset(LABELS, paths_of(as_of(night.day_files(LABELS), night.ds, days)))
        connection.register("labels", labels)
        label_counts = connection.execute(DELAYS, {"now": midnight.timestamp() * 1e6}).fetchall()
    delay_steps, age_steps, counts = np.reshape(label_counts, (-1, 3)).T
    delay = Delay.learned(delay_steps, age_steps, counts)
    age_hours, impressions, daily_labels = _daily_totals(night, days)
    final_rate = daily_labels.sum() / max(impressions @ delay.share(age_hours), 1)
    return replace(delay, rate=min(final_rate, HIGHEST_RATE))


def labelled_share(night: Night) -> float:
    """Return the share that has arrived of all the labels that the night's impressions will get in the end."""
    delay = delay_of(night)
    if not delay:
        return 1
    age_hours, impressions, _ = _daily_totals(night, night.settings.split.window_days)
    return float(impressions @ delay.share(age_hours) / impressions.sum()) if len(age_hours) else 1


def _daily_totals(night: Night, most: int | None) -> np.ndarray:
    """Return three arrays over the last `most` days: each day's mean age in hours, its impressions and its labels."""
    with duck.connect() as connection:
        day_files = as_of(night.day_files(DAILY_COUNTS), night.ds, most)
        register_counts(connection, counts_of(night.warehouse, day_files))
        days = connection.sql(
            "SELECT day, sum(_impressions), sum(_clicks) FROM counts GROUP BY 1 ORDER BY 1"
        ).fetchall()
    # A day's mean age runs from its noon to the end of the night's day.
    rows = [(24 * days_between(day, night.ds) + 12, *counts) for day, *counts in days]
    return np.reshape(rows, (-1, 3)).T
