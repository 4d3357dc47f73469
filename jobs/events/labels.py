"""The join of clicks to impressions, which labels them, and the limits on clicks that match badly.

A row's `arrived_ds` is the first night that may use it.
"""

from gme_pipeline.jobs.events.engines import Engine
from gme_pipeline.jobs.gates.limit import Limit
from gme_pipeline.jobs.gates.usual import FEWEST_CASES

DAY = 86_400_000_000  # microseconds
MOST_UNMATCHED, MOST_AMBIGUOUS = 0.99, 0.01  # as shares of the new clicks
UNMATCHED = "share of clicks without an impression"
ADVICE = (
    " Do clicks.event_id and impressions.event_id match? "
    "If one ID has several ads, build both from the ID and the ad, with `sql`."
)

# A click belongs to the latest impression with its ID. It may precede that by a day, since some logs have only dates.
# It is ambiguous if the impression before that one, with the same ID and under an hour earlier, was of another ad.
# The parameter is the attribution window, in microseconds.
PAIRS = f"""
SELECT * FROM (
    SELECT c.*, s.ad_id, s.event_time, s.label, s.arrived_ds AS _shown_ds,
        unix_micros(c.click_time) - unix_micros(s.event_time) <= %d AS _in_time,
        row_number() OVER click AS _place,
        lead(s.ad_id) OVER click <> s.ad_id
            AND unix_micros(s.event_time) - unix_micros(lead(s.event_time) OVER click) < {DAY // 24} AS _is_ambiguous
    FROM {{clicks}} c LEFT JOIN {{shown}} s
    ON c.event_id = s.event_id AND unix_micros(c.click_time) - unix_micros(s.event_time) >= -{DAY}
    WINDOW click AS (PARTITION BY c.event_id, c.click_time ORDER BY s.event_time DESC, s.ad_id)
) WHERE _place = 1
"""
# An impression has one label, however many clicks it gets.
LABELS = """
SELECT ad_id, event_id, event_time, min(greatest(arrived_ds, _shown_ds)) AS arrived_ds, min(click_time) AS click_time
FROM {pairs} WHERE _in_time AND label = 0 GROUP BY ad_id, event_id, event_time
"""
CLICK_COUNTS = """
SELECT count(*), count(CASE WHEN NOT _in_time THEN 1 END), count(*) - count(ad_id),
    count(CASE WHEN _is_ambiguous THEN 1 END)
FROM {pairs} WHERE _is_new
"""


def join_clicks(engine: Engine, window_days: int) -> None:
    """Define the views `pairs` and `labels` from the views `clicks` and `shown`, which holds the impressions."""
    engine.define("pairs", PAIRS % (window_days * DAY), cache=True)
    engine.define("labels", LABELS)


def count_new_clicks(engine: Engine) -> dict[str, int]:
    """Count the clicks for which the view `clicks` has `_is_new` true, and those of them that match badly."""
    [counts] = engine.fetch(CLICK_COUNTS)
    return dict(zip(("clicks", "clicks_late", "clicks_unmatched", "clicks_ambiguous"), counts, strict=True))


def ambiguity_limit(counts: dict[str, int]) -> Limit:
    """Return the limit on ambiguous clicks."""
    most = max(MOST_AMBIGUOUS * counts["clicks"], 1)
    return Limit("clicks whose event ID has several ads", counts["clicks_ambiguous"], maximum=most, is_overridable=True)


def unmatched_limit(counts: dict[str, int]) -> Limit:
    """Return the limit on clicks without an impression. Fewer than `FEWEST_CASES` clicks never break it."""
    share = counts["clicks_unmatched"] / max(counts["clicks"], FEWEST_CASES)
    return Limit(UNMATCHED, share, maximum=MOST_UNMATCHED, is_overridable=True)
