"""The limits on one day of the log, drawn from other days of it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import median

from scipy.special import expit

from gme_pipeline.jobs.gates.limit import Limit
from gme_pipeline.jobs.gates.usual import BASELINE_DAYS, FEWEST_CASES, nearby_days, noise_inflation, robust_deviation
from gme_pipeline.schemas.sections import Gates

FEWEST_DAYS = 3  # it takes this many other days to say what is usual
CHANCE = 1e-3  # a count is never unusual if sampling noise gives one as extreme with a higher probability than this
VOLUME = "impressions"  # the name of the limit on their number


@dataclass(frozen=True)
class Count:
    impressions: int = 0
    clicks: int = 0

    @property
    def log_odds(self) -> float:
        return math.log((self.clicks + 0.5) / (self.impressions - self.clicks + 0.5))

    @property
    def noise(self) -> float:
        """The standard error of `log_odds`."""
        return math.sqrt(1 / (self.clicks + 0.5) + 1 / (self.impressions - self.clicks + 0.5))


@dataclass(frozen=True)
class Traffic(Count):
    """A day's impressions and clicks, and those of groups of ads, which can go wrong while the total looks right."""

    new: Count = Count()  # of the new ads
    better: Count = Count()  # of the ads that were clicked more than the average before this day
    worse: Count = Count()  # of the ads that were clicked less than that average


def day_limits(days: dict[str, Traffic], day: str, gates: Gates) -> list[Limit]:
    """Return the limits on one of `days`, drawn from the days before it, or from later ones too if those are few."""
    today = days.get(day, Traffic())
    earlier = nearby_days(days, day)
    if len(earlier) >= FEWEST_DAYS or not today.impressions:
        return traffic_limits(today, earlier, gates)
    # A log's first days are often partial, so only their click rate is compared with the later days, not their volume.
    return _rate_limits("click rate", today, [*earlier, *nearby_days(days, day, range(1, BASELINE_DAYS))], gates)


def traffic_limits(today: Traffic, earlier: list[Traffic], gates: Gates) -> list[Limit]:
    """Return the limits on a day's volume, its click rates and which ads do well, if there are enough earlier days."""
    if len(earlier) < FEWEST_DAYS or not today.impressions:
        return []
    return [
        _volume_limit(today.impressions, [day.impressions for day in earlier], gates),
        *_rate_limits("click rate", today, earlier, gates),
        *_rate_limits("click rate of new ads", today.new, [day.new for day in earlier], gates),
        *_order_limits(today, earlier, gates),
    ]


def fixed_floor(expected: float, ratio: float) -> float:
    """Return `ratio` times the expected count, or less if chance alone could well give a lower count."""
    from scipy.stats import poisson  # slow to import, so it is left to load with Great Expectations while Spark starts

    return min(expected * ratio, float(poisson.ppf(CHANCE, expected))) if expected else 0.0


def _volume_limit(seen: int, earlier: list[int], gates: Gates) -> Limit:
    """Return the limit on a day's impressions: the settings' ratios to the usual number, adapted to its spread."""
    usual = median(earlier)
    # The factor by which a day may differ from the usual one, going by the earlier days' spread.
    variation = math.exp(gates.max_deviations * robust_deviation([math.log(volume / usual) for volume in earlier]))
    factor = max(variation, gates.max_volume_ratio)
    fewest = fixed_floor(usual, gates.min_volume_ratio)
    # Quiet weekends widen the spread, but say nothing of how busy a day can be. So the busiest day caps its effect.
    most = max(usual * gates.max_volume_ratio, min(usual * variation, max(earlier) * gates.max_volume_ratio))
    if "min_volume_ratio" not in gates.model_fields_set:  # the user has not set it
        # A log that comes in bursts has days far under the default ratio.
        fewest = min(fewest, fixed_floor(usual, 1 / variation))
        # A steady log gets a higher floor, but never one that an earlier day would have broken.
        steady_floor = min(fixed_floor(usual, 1 / factor), usual - FEWEST_CASES, min(earlier))
        fewest = max(fewest, steady_floor)
    elif gates.min_volume_ratio < Gates().min_volume_ratio and "max_volume_ratio" not in gates.model_fields_set:
        # A user who has lowered the floor has a log that comes in bursts, so the ceiling is as far above the usual.
        most = max(most, usual / max(gates.min_volume_ratio, 1e-9))
    most = max(most, usual + 5 * FEWEST_CASES)  # a tiny log may grow by this many, whatever the ratio
    return Limit(VOLUME, seen, fewest, most, usual)


def _rate_limits(name: str, today: Count, earlier: Sequence[Count], gates: Gates) -> list[Limit]:
    """Return the limit on a click rate. It is set in odds, so that a high rate too has a meaningful ceiling."""
    from scipy.stats import binom

    impressions = today.impressions
    earlier = [day for day in earlier if day.impressions]
    if len(earlier) < FEWEST_DAYS or not impressions:
        return []
    usual_rate = sum(day.clicks for day in earlier) / sum(day.impressions for day in earlier)
    center = median(day.log_odds for day in earlier)
    noise = Count(impressions, round(impressions * expit(center))).noise
    deviation = _expected_deviation([(day.log_odds - center, day.noise) for day in earlier], noise)
    width = max(gates.max_deviations * deviation, math.log(gates.max_click_odds_ratio))
    lowest_by_chance, highest_by_chance = binom.ppf([CHANCE, 1 - CHANCE], impressions, expit(center)) / impressions
    minimum = fixed_floor(usual_rate * impressions, gates.min_click_rate_ratio) / impressions
    if "min_click_rate_ratio" not in gates.model_fields_set:  # a ratio that the user has set is the only floor
        minimum = max(minimum, min(lowest_by_chance, expit(center - width), usual_rate))
    maximum = max(highest_by_chance, expit(center + width), usual_rate)
    return [Limit(name, today.clicks / impressions, float(minimum), float(maximum), usual_rate)]


def _order_limits(today: Traffic, earlier: list[Traffic], gates: Gates) -> list[Limit]:
    """Return the limit on how far the ads that did better before still lead those that did worse.

    Labels that are inverted or shuffled may keep the day's rate, but not which ads do well.
    """

    def lead(day: Traffic) -> tuple[float, float]:
        """Return the log odds ratio of the better ads over the worse, and its standard error."""
        return day.better.log_odds - day.worse.log_odds, math.hypot(day.better.noise, day.worse.noise)

    def has_enough_data(day: Traffic) -> bool:
        return min(day.better.impressions, day.worse.impressions, day.clicks) >= FEWEST_CASES

    leads = [lead(day) for day in earlier if has_enough_data(day)]
    if len(leads) < FEWEST_DAYS or not has_enough_data(today):
        return []
    seen, noise = lead(today)
    center = median(value for value, _ in leads)
    deviation = _expected_deviation([(value - center, own_noise) for value, own_noise in leads], noise)
    # The lead may always shrink by half.
    width = max(gates.max_deviations * deviation, math.log(gates.max_click_odds_ratio), center / 2)
    name = "click odds of the better ads over the worse"
    return [Limit(name, math.exp(seen), math.exp(center - width), usual=math.exp(center))]


def _expected_deviation(earlier: list[tuple[float, float]], noise: float) -> float:
    """Return the standard deviation to expect of a day's figure whose standard error is `noise`.

    `earlier` has each earlier day's deviation from the median, and its standard error.
    """
    return max(robust_deviation([deviation for deviation, _ in earlier]), noise * noise_inflation(earlier))
