"""The limits on each hour of the log. A night and a refresh check the same hours against them.

An hour is numbered from its day's midnight. Its calm counts leave out the few ads that were clicked furthest above the
hour's average, so that a click spike on one ad does not break the limit for all.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from datetime import UTC, datetime
from itertools import groupby
from statistics import median

import pyarrow as pa
import pyarrow.dataset as pads
from scipy.special import expit

from gme_pipeline.jobs.days import WHOLE_DAY_HOURS
from gme_pipeline.jobs.gates.limit import Limit
from gme_pipeline.jobs.gates.traffic import FEWEST_DAYS, VOLUME, Count
from gme_pipeline.jobs.gates.usual import FEWEST_CASES, nearby_days, noise_inflation, robust_deviation
from gme_pipeline.jobs.warehouse import duck
from gme_pipeline.jobs.warehouse.ledger import Hour, Hours, StoredDay
from gme_pipeline.schemas import Settings

FALSE_ALARM_RATE = 1e-6  # the chance of a false alarm is this low because every refresh checks each hour again
STEADY_SPREAD = 0.5  # in a steady log, the logarithm of an hour's rows has a lower standard deviation from day to day
MOST_SPIKES = 5  # an hour's calm counts leave out this many ads, or half of its ads if that is fewer
# The fields of `Hour`, by hours since 1970. An ad's `excess` is its clicks beyond those that the hour's rate predicts.
BY_HOUR = f"""
WITH ads AS (
    SELECT (epoch_ms(time) // 1000 - $offset) // 3600 AS hour, ad, count(*) AS n,
        sum(shown) AS shown, sum(clicked) AS clicked
    FROM events GROUP BY ALL
), marked AS (
    SELECT *,
        row_number() OVER (PARTITION BY hour ORDER BY excess DESC, ad) > least({MOST_SPIKES}, ceil(ads / 2)) AS is_calm
    FROM (
        SELECT *, clicked - shown * sum(clicked) OVER whole / sum(shown) OVER whole AS excess,
            count(*) OVER whole AS ads
        FROM ads WINDOW whole AS (PARTITION BY hour)
    )
)
SELECT hour, sum(n), sum(shown), sum(clicked), sum(shown * is_calm::INT), sum(clicked * is_calm::INT)
FROM marked GROUP BY hour ORDER BY hour
"""


def count_hours(rows: pads.Dataset | pa.Table, settings: Settings) -> dict[str, Hours]:
    """Sum impressions, or the rows of `clicks`, by day and hour."""
    if "click_time" in rows.schema.names:
        columns = "click_time AS time, '' AS ad, 1 AS shown, 1 AS clicked"
    elif "_impressions" in rows.schema.names:
        columns = (
            "event_time AS time, ad_id AS ad, coalesce(_impressions, 1) AS shown, coalesce(_clicks, label) AS clicked"
        )
    else:
        columns = "event_time AS time, ad_id AS ad, 1 AS shown, label AS clicked"
    # In some zones the hours begin some minutes after UTC's. The midnight of any day shows by how many seconds.
    offset = round(settings.end_of_day("2024-01-01").timestamp()) % 3600
    with duck.connect() as connection:
        connection.from_arrow(rows).select(columns).create_view("events")
        hour_totals = connection.execute(BY_HOUR, {"offset": offset}).fetchall()
    days = defaultdict[str, Hours](dict)
    for hour, *counts in hour_totals:
        day, hour_of_day = settings.day_and_hour(datetime.fromtimestamp(hour * 3600 + offset, UTC))
        days[day][hour_of_day] = Hour(*counts)
    return dict(days)


def hours_by_day(
    impressions: Mapping[str, StoredDay], clicks: Mapping[str, StoredDay] | None = None
) -> dict[str, Hours]:
    """Return the impressions and clicks of each day and hour.

    Clicks that come in files of their own count in the hour in which they happened. Their hours get no calm counts, so
    their click rate has only a lower limit.
    """
    if clicks is None:
        return {day: stored.hours for day, stored in impressions.items() if stored.hours}
    days = defaultdict[str, Hours](dict)
    for day, stored in impressions.items():
        click_hours = clicks[day].hours if day in clicks else {}
        for hour, shown in stored.hours.items():
            click_count = min(click_hours.get(hour, Hour()).rows, shown.rows)
            days[day][hour] = Hour(shown.rows, shown.impressions, click_count)
    return dict(days)


def click_limits(days: dict[str, Hours], day: str, settings: Settings, until: int = WHOLE_DAY_HOURS) -> list[Limit]:
    """Return the broken limits on the click rate of each hour before `until`. A run of hours without a click is one.

    A rate breaks its limit only if its log odds are far from those of the earlier days, and chance cannot explain it.
    """
    from scipy.stats import binom

    earlier = nearby_days(days, day)
    hours = {hour: counts for hour, counts in days.get(day, {}).items() if hour < until}
    if not earlier or not hours:
        return []
    center = median(_count_of(_sum_hours(other.values())).log_odds for other in earlier)  # the usual rate's log odds
    usual = float(expit(center))
    # Only hours that should have several clicks say how much the rate varies.
    busy_hours = [_count_of(hour) for other in earlier for hour in other.values() if hour.impressions * usual >= 5]
    deviation = robust_deviation([hour.log_odds - center for hour in busy_hours])
    overdispersion = noise_inflation((hour.log_odds - center, hour.noise) for hour in busy_hours) ** 2
    gates = settings.gates
    width = max(math.log(gates.max_refresh_odds_ratio), gates.max_deviations * deviation)

    windows = [[hour] for hour in sorted(hours) if hours[hour].clicks]
    windows += _runs(sorted(hours), lambda hour: not hours[hour].clicks)
    limits = []
    for window in sorted(windows):
        total = _sum_hours(hours[hour] for hour in window)
        name = f"click rate from {window[0]:02}:00 of {day}"
        # A weighted row stands for many impressions, but is one independent trial.
        rows_per_impression = total.rows / total.impressions if settings.impressions.weight else 1
        trials_per_impression = rows_per_impression / overdispersion
        trials = math.ceil(total.impressions * trials_per_impression)
        if total.clicks < expit(center - width) * total.impressions:
            lowest = min(expit(center - width), binom.ppf(FALSE_ALARM_RATE, trials, usual) / trials)
            limits.append(Limit(name, total.clicks / total.impressions, minimum=float(lowest), usual=usual))
        if total.calm_impressions and total.calm_clicks > expit(center + width) * total.calm_impressions:
            trials = math.ceil(total.calm_impressions * trials_per_impression)
            highest = max(expit(center + width), binom.isf(FALSE_ALARM_RATE, trials, usual) / trials)
            limits.append(Limit(name, total.calm_clicks / total.calm_impressions, maximum=float(highest), usual=usual))
    return [limit for limit in limits if not limit.holds]


def missing_hours(days: dict[str, Hours], day: str, settings: Settings, until: int = WHOLE_DAY_HOURS) -> list[Limit]:
    """Return a broken limit for each run of hours without impressions, if every earlier day had many in them."""
    earlier = nearby_days(days, day)
    hours = days.get(day)
    if len(earlier) < FEWEST_DAYS or not hours:
        return []
    hours_in_day = round((settings.end_of_day(day) - settings.start_of_day(day)).total_seconds() / 3600)
    limits = []
    for run in _runs(list(range(min(until, hours_in_day))), lambda hour: hour not in hours):
        earlier_rows = [sum(other.get(hour, Hour()).rows for hour in run) for other in earlier]
        if min(earlier_rows) >= FEWEST_CASES:
            name = f"{VOLUME} from {run[0]:02}:00 to {run[-1] + 1:02}:00 of {day}"
            limits.append(Limit(name, observed=0, minimum=1, usual=median(earlier_rows)))
    return limits


def is_steady(days: dict[str, Hours], day: str) -> bool:
    """Tell whether each hour had about as many rows on every earlier day. In a log of bursts, a gap proves nothing."""
    earlier = nearby_days(days, day)
    deviations = []
    for hour in range(24):
        log_sizes = [math.log(other.get(hour, Hour()).rows + 1) for other in earlier]
        if any(log_sizes):
            deviations += [log_size - median(log_sizes) for log_size in log_sizes]
    return robust_deviation(deviations) < STEADY_SPREAD


def _runs(hours: list[int], belongs: Callable[[int], bool]) -> Iterator[list[int]]:
    """Yield each run of neighboring entries of `hours` for which `belongs` is true."""
    return (list(run) for is_in, run in groupby(hours, belongs) if is_in)


def _sum_hours(hours: Iterable[Hour]) -> Hour:
    return Hour(*map(sum, zip(*hours, strict=True)))


def _count_of(hour: Hour) -> Count:
    return Count(round(hour.impressions), round(min(hour.clicks, hour.impressions)))
