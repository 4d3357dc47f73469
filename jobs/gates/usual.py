"""Limits drawn from earlier nights, and from how much they varied."""

import math
from collections.abc import Iterable, Mapping, Sequence
from itertools import pairwise
from statistics import median
from typing import TypeVar

from gme_pipeline.jobs.days import shift_day
from gme_pipeline.jobs.gates.limit import Limit
from gme_pipeline.jobs.warehouse.manifests import Findings, Manifest
from gme_pipeline.schemas.sections import Gates

BASELINE_DAYS = 14  # a gate compares a figure with those of this many earlier days, or nights
FEWEST_CASES = 20  # a change of fewer rows or ads than this is too small to break a limit
# A jump is how far a share may rise above its usual value. No setting's default allows a larger one than this.
LOOSEST_DEFAULT_JUMP = 0.25
T = TypeVar("T")


def robust_deviation(deviations: Sequence[float]) -> float:
    """Estimate a standard deviation from some figures' deviations from their center.

    One outlier among four figures does not inflate it. It is widened when the figures are few.
    """
    sizes = sorted(map(abs, deviations))
    if not sizes:
        return 0.0
    # Three quarters of a normal variable's values are within 1.15 standard deviations.
    third_quartile = sizes[(3 * len(sizes) - 1) // 4]
    return third_quartile / 1.15 * (1 + 1 / len(sizes))


def noise_inflation(deviations: Iterable[tuple[float, float]]) -> float:
    """Return how many times more some figures vary than sampling explains, from their deviations and standard errors.

    This is the square root of the overdispersion, and at least 1. Rows come in clumps, such as one user's session, so
    they hold fewer independent trials than their number.
    """
    return max(robust_deviation([deviation / noise for deviation, noise in deviations]), 1)


def nearby_days(days: Mapping[str, T], day: str, offsets: range = range(-BASELINE_DAYS, 0)) -> list[T]:
    """Return the entries that `days` has at these offsets from `day`, by default those of the days before it."""
    others = (shift_day(day, offset) for offset in offsets)
    return [days[other] for other in others if other in days]


def share_limit(name: str, cases: int, total: int, usual: float, jump: float) -> Limit:
    """Return the limit that holds the share `cases / total` to its `usual` value plus `jump`."""
    # No share can break a limit of 1. Unless the user has loosened the setting, go only halfway there.
    if usual + jump >= 1 and jump <= LOOSEST_DEFAULT_JUMP:
        jump = (1 - usual) / 2
    return Limit(name, cases / total, maximum=min(1, usual + max(jump, FEWEST_CASES / total)), usual=usual)


def share_limits(
    findings: Findings, earlier: list[Manifest], name: str, cases: int, total: int, jump: float
) -> list[Limit]:
    """Record the share in `findings`, and return the limit of its usual value plus `jump`, if it has a history."""
    if not total:
        return []
    findings.shares[name] = cases / total
    past = [manifest.shares[name] for manifest in earlier if name in manifest.shares]
    return [share_limit(name, cases, total, median(past), jump)] if past else []


def size_limits(name: str, size: int, earlier: list[int], gates: Gates) -> list[Limit]:
    """Return the limit on a catalog's size, given its `earlier` sizes from the oldest on.

    A catalog grows, so it is held to its last size and not to the median. Each bound is the loosest of three: the
    settings' ratio, the usual change from night to night, and a change of `FEWEST_CASES`.
    """
    if not earlier or not earlier[-1]:
        return []
    last = earlier[-1]
    changes = [math.log(after / before) for before, after in pairwise(earlier) if before and after]
    factor = math.exp(gates.max_deviations * robust_deviation(changes))
    fewest = min(last * gates.min_catalog_ratio, last / factor, max(last - FEWEST_CASES, 1))
    most = max(last * gates.max_catalog_ratio, last * factor, last + FEWEST_CASES)
    return [Limit(name, size, fewest, most, usual=last)]
