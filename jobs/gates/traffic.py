"""The limits on one day of the log, drawn from other days of it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import median

from scipy.special import expit

from gme_pipeline.jobs.gates.limit import Limit
from gme_pipeline.jobs.gates.usual import BASELINE_DAYS, FEWEST_CASES, nearby_days, noise_inflation, robust_deviation
from gme_pipeline.schemas.settings import Gates

FEWEST_DAYS = 3  # before anything counts as usual
CHANCE = 1e-3  # a count that chance makes more likely than this is never unusual
VOLUME = "impressions"


@dataclass(frozen=True)
class Count:
    impressions: int = 0
    clicks: int = 0

    @property
    def log_odds(self) -> float:
        return math.log((self.clicks + 0.5) / (self.impressions - self.clicks + 0.5))

    @property
    def noise(self) -> float:
        """The standard deviation that chance alone gives `log_odds`."""
        return math.sqrt(1 / (self.clicks + 0.5) + 1 / (self.impressions - self.clicks + 0.5))


@dataclass(frozen=True)
class Traffic(Count):
    """A day's impressions and clicks, with the parts of it that can go wrong while the whole looks right."""

    new: Count = Count()  # of the ads under the threshold
    better: Count = Count()  # of the ads that were clicked more than the average before this day
    worse: Count = Count()  # of the ads that were clicked less than that average


def day_limits(days: dict[str, Traffic], day: str, gates: Gates) -> list[Limit]:
    """Return the limits on one of `days`, drawn from the days before it, or from later ones too if those are few."""
    today = days.get(day, Traffic())
    earlier = nearby_days(days, day)
    if len(earlier) >= FEWEST_DAYS or not today.impressions:
        return traffic_limits(today, earlier, gates)
    # A log's first days are often partial, so the later ones speak for their click rate only.
    return _rate_limits("click rate", today, [*earlier, *nearby_days(days, day, range(1, BASELINE_DAYS))], gates)


def traffic_limits(today: Traffic, earlier: list[Traffic], gates: Gates) -> list[Limit]:
    """Return the limits on a day's volume, its click rates and its order of ads, if there are enough earlier days."""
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
    from scipy.stats import poisson  # which loads with Great Expectations, while Spark starts

    return min(expected * ratio, float(poisson.ppf(CHANCE, expected))) if expected else 0.0


def _volume_limit(seen: int, earlier: list[int], gates: Gates) -> Limit:
    usual = median(earlier)
    variation = math.exp(gates.max_deviations * robust_deviation([math.log(volume / usual) for volume in earlier]))
    factor = max(variation, gates.max_volume_ratio)
    fewest = fixed_floor(usual, gates.min_volume_ratio)
    # Quiet weekends widen the spread, but say nothing of how busy a day can be.
    most = max(usual * gates.max_volume_ratio, min(usual * variation, max(earlier) * gates.max_volume_ratio))
    if "min_volume_ratio" not in gates.model_fields_set:
        # A log that comes in bursts has days far under the default ratio.
        fewest = min(fewest, fixed_floor(usual, 1 / variation))
        fewest = max(fewest, min(fixed_floor(usual, 1 / factor), usual - FEWEST_CASES, min(earlier)))
    elif gates.min_volume_ratio < Gates().min_volume_ratio and "max_volume_ratio" not in gates.model_fields_set:
        # Whoever lowered the floor has a log that comes in bursts.
        most = max(most, usual / max(gates.min_volume_ratio, 1e-9))
    return Limit(VOLUME, seen, fewest, max(most, usual + 5 * FEWEST_CASES), usual)


def _rate_limits(name: str, today: Count, earlier: Sequence[Count], gates: Gates) -> list[Limit]:
    """Return the limit on a click rate. It is set in odds, so that a high rate too has a meaningful ceiling."""
    from scipy.stats import binom

    rows = today.impressions
    earlier = [day for day in earlier if day.impressions]
    if len(earlier) < FEWEST_DAYS or not rows:
        return []
    rate = sum(day.clicks for day in earlier) / sum(day.impressions for day in earlier)
    center = median(day.log_odds for day in earlier)
    noise = Count(rows, round(rows * expit(center))).noise
    deviation = _expected_deviation([(day.log_odds - center, day.noise) for day in earlier], noise)
    width = max(gates.max_deviations * deviation, math.log(gates.max_click_odds_ratio))
    low, high = binom.ppf([CHANCE, 1 - CHANCE], rows, expit(center)) / rows
    minimum = fixed_floor(rate * rows, gates.min_click_rate_ratio) / rows
    if "min_click_rate_ratio" not in gates.model_fields_set:
        minimum = max(minimum, min(low, expit(center - width), rate))
    maximum = max(high, expit(center + width), rate)
    return [Limit(name, today.clicks / rows, float(minimum), float(maximum), rate)]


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
    width = max(gates.max_deviations * deviation, math.log(gates.max_click_odds_ratio), center / 2)
    name = "click odds of the better ads over the worse"
    return [Limit(name, math.exp(seen), math.exp(center - width), usual=math.exp(center))]


def _expected_deviation(earlier: list[tuple[float, float]], noise: float) -> float:
    """Return the standard deviation to expect of a day whose sampling noise is `noise`.

    `earlier` has each earlier day's deviation and sampling noise.
    """
    return max(robust_deviation([deviation for deviation, _ in earlier]), noise * noise_inflation(earlier))
