"""The limits on a change to a day that is stored already. An operator may accept them."""

from statistics import median

from gme_pipeline.jobs.gates.limit import Limit
from gme_pipeline.jobs.gates.usual import BASELINE_DAYS, FEWEST_CASES, nearby_days
from gme_pipeline.jobs.warehouse.ledger import StoredDay
from gme_pipeline.schemas.sections import Gates

MOST_GROWTH = 1.5  # the factor by which a day may grow; one whose log is stored twice has doubled
USUAL_MARGIN = 1.25  # a day that was incomplete may grow further, to this multiple of the nearby days' median


def change_limits(
    stream: str, day: str, before: dict[str, StoredDay], now: StoredDay | None, gates: Gates, same_labels: bool = True
) -> list[Limit]:
    """Return the limits on how far a stored day's impressions and clicks may change.

    `before` has the stream's days before the change, and `now` is this day after it, or None if it has no rows left.
    Only impressions have a ceiling, since a click that is read twice is still one click. `same_labels` is false if the
    settings for parsing the log have changed, and then the impressions' clicks may change freely.
    """
    was = before[day]
    now = now or StoredDay()

    def fewest(count: int) -> float:
        return max(count - max(gates.max_removed_share * count, FEWEST_CASES), 0)

    clicks = Limit(f"clicks stored for {day}", now.clicks, fewest(was.clicks), usual=was.clicks)
    if stream == "clicks":
        return [clicks]
    nearby = nearby_days(before, day, range(-BASELINE_DAYS // 2, BASELINE_DAYS // 2 + 1))
    usual = median(other.impressions for other in nearby)
    most = max(MOST_GROWTH * was.impressions, USUAL_MARGIN * usual) + FEWEST_CASES
    # A day may lose all its impressions only if the settings allow all of them to be removed.
    must_remain = 1 if gates.max_removed_share < 1 else 0
    least = max(fewest(was.impressions), min(was.impressions, must_remain))
    impressions = Limit(f"impressions stored for {day}", now.impressions, least, most, usual=was.impressions)
    return [impressions, clicks] if same_labels else [impressions]
