"""Limits drawn from earlier days and nights."""

from dataclasses import dataclass
from statistics import median

from scipy.stats import poisson

from gme_pipeline.jobs.gates.limit import Limit
from gme_pipeline.jobs.warehouse.manifests import Findings, Manifest
from gme_pipeline.schemas.settings import Gates

LOOK_BACK = 14  # days, or nights
FEWEST_DAYS = 3  # before anything counts as usual
FEWEST_CASES = 20  # fewer than this many odd rows or ads are never a jump
CHANCE = 1e-3  # a count that chance makes more likely than this is never a collapse


@dataclass(frozen=True)
class Traffic:
    impressions: int
    clicks: int


def traffic_limits(today: Traffic, earlier: list[Traffic], gates: Gates) -> list[Limit]:
    if len(earlier) < FEWEST_DAYS or not today.impressions:
        return []
    volume = median(day.impressions for day in earlier)
    rate = sum(day.clicks for day in earlier) / sum(day.impressions for day in earlier)
    fewest_clicks = _floor(rate * today.impressions, gates.min_click_rate_ratio)
    return [
        Limit("impressions", today.impressions, _floor(volume, gates.min_volume_ratio), usual=volume),
        Limit("click rate", today.clicks / today.impressions, fewest_clicks / today.impressions, usual=rate),
    ]


def share_limits(
    findings: Findings, earlier: list[Manifest], name: str, cases: int, total: int, jump: float
) -> list[Limit]:
    """Records the share in `findings`, and holds it to its usual value plus `jump`."""
    if not total:
        return []
    findings.shares[name] = cases / total
    past = [each.shares[name] for each in earlier if name in each.shares]
    if not past:
        return []
    usual = median(past)
    return [Limit(name, cases / total, maximum=usual + max(jump, FEWEST_CASES / total), usual=usual)]


def _floor(expected: float, ratio: float) -> float:
    return min(expected * ratio, float(poisson.ppf(CHANCE, expected))) if expected else 0.0
