"""The limits on one day of the log, drawn from other days of it."""

import math
from dataclasses import dataclass
from statistics import median

from scipy.special import expit

from gme_pipeline.jobs.days import shift_day
from gme_pipeline.jobs.gates.limit import Limit
from gme_pipeline.jobs.gates.usual import FEWEST_CASES, LOOK_BACK, spread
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
    """A day, and the parts of it that can go wrong while the whole looks right."""

    new: Count = Count()  # of the ads under the threshold
    better: Count = Count()  # of the ads that were clicked more than the average before this day
    worse: Count = Count()  # and less


def day_limits(days: dict[str, Traffic], day: str, gates: Gates) -> list[Limit]:
    def among(offsets: range) -> list[Traffic]:
        return [days[other] for offset in offsets if (other := shift_day(day, offset)) in days]

    today, earlier = days.get(day, Traffic()), among(range(-LOOK_BACK, 0))
    if len(earlier) >= FEWEST_DAYS or not today.impressions:
        return traffic_limits(today, earlier, gates)
    # A log's first days are often partial, so the later ones speak for their click rate only.
    return _rate_limits("click rate", today, [*earlier, *among(range(1, LOOK_BACK))], gates)


def traffic_limits(today: Traffic, earlier: list[Traffic], gates: Gates) -> list[Limit]:
    if len(earlier) < FEWEST_DAYS or not today.impressions:
        return []
    return [
        _volume_limit(today.impressions, [day.impressions for day in earlier], gates),
        *_rate_limits("click rate", today, [*earlier], gates),
        *_rate_limits("click rate of new ads", today.new, [day.new for day in earlier], gates),
        *_order_limits(today, earlier, gates),
    ]


def fixed_floor(expected: float, ratio: float) -> float:
    from scipy.stats import poisson  # which loads with Great Expectations, while Spark starts

    return min(expected * ratio, float(poisson.ppf(CHANCE, expected))) if expected else 0.0


def _volume_limit(seen: int, earlier: list[int], gates: Gates) -> Limit:
    usual = median(earlier)
    varies = math.exp(gates.max_deviations * spread([math.log(each / usual) for each in earlier]))
    factor = max(varies, gates.max_volume_ratio)
    fewest = fixed_floor(usual, gates.min_volume_ratio)
    # Quiet weekends widen the spread, but say nothing of how busy a day can be.
    most = max(usual * gates.max_volume_ratio, min(usual * varies, max(earlier) * gates.max_volume_ratio))
    if "min_volume_ratio" not in gates.model_fields_set:
        # A log that comes in bursts has days far under the default ratio.
        fewest = min(fewest, fixed_floor(usual, 1 / varies))
        fewest = max(fewest, min(fixed_floor(usual, 1 / factor), usual - FEWEST_CASES, min(earlier)))
    elif gates.min_volume_ratio < Gates().min_volume_ratio and "max_volume_ratio" not in gates.model_fields_set:
        # Whoever lowered the floor has a log that comes in bursts.
        most = max(most, usual / max(gates.min_volume_ratio, 1e-9))
    return Limit(VOLUME, seen, fewest, max(most, usual + 5 * FEWEST_CASES), usual)


def _rate_limits(name: str, today: Count, earlier: list[Count], gates: Gates) -> list[Limit]:
    """In odds, so that a rate near one half or near 1 has a ceiling that means something."""
    from scipy.stats import binom

    rows, earlier = today.impressions, [day for day in earlier if day.impressions]
    if len(earlier) < FEWEST_DAYS or not rows:
        return []
    rate = sum(day.clicks for day in earlier) / sum(day.impressions for day in earlier)
    center = median(day.log_odds for day in earlier)
    noise = Count(rows, round(rows * expit(center))).noise
    deviation = _deviation([(day.log_odds - center, day.noise) for day in earlier], noise)
    width = max(gates.max_deviations * deviation, math.log(gates.max_click_odds_ratio))
    low, high = binom.ppf([CHANCE, 1 - CHANCE], rows, expit(center)) / rows
    fewest = fixed_floor(rate * rows, gates.min_click_rate_ratio) / rows
    if "min_click_rate_ratio" not in gates.model_fields_set:
        fewest = max(fewest, min(low, expit(center - width), rate))
    return [Limit(name, today.clicks / rows, float(fewest), float(max(high, expit(center + width), rate)), rate)]


def _order_limits(today: Traffic, earlier: list[Traffic], gates: Gates) -> list[Limit]:
    """Labels that are inverted or shuffled may keep the day's rate, but not which ads do well."""

    def lead(day: Traffic) -> tuple[float, float]:
        return day.better.log_odds - day.worse.log_odds, math.hypot(day.better.noise, day.worse.noise)

    def is_telling(day: Traffic) -> bool:
        return min(day.better.impressions, day.worse.impressions, day.clicks) >= FEWEST_CASES

    leads = [lead(day) for day in earlier if is_telling(day)]
    if len(leads) < FEWEST_DAYS or not is_telling(today):
        return []
    (seen, noise), center = lead(today), median(value for value, _ in leads)
    deviation = _deviation([(value - center, noise) for value, noise in leads], noise)
    width = max(gates.max_deviations * deviation, math.log(gates.max_click_odds_ratio), center / 2)
    name = "click odds of the better ads over the worse"
    return [Limit(name, math.exp(seen), math.exp(center - width), usual=math.exp(center))]


def _deviation(earlier: list[tuple[float, float]], noise: float) -> float:
    """From each earlier day's deviation and its chance noise. Rows come in clumps, so small days stray further."""
    clumping = spread([deviation / own_noise for deviation, own_noise in earlier])
    return max(spread([deviation for deviation, _ in earlier]), noise * max(1, clumping))
