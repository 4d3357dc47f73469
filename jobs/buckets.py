"""Names for the buckets of a number."""

import math
from itertools import pairwise


def bucket_labels(edges: list[float]) -> list[str]:
    return [f"[{lower:.15g}, {upper:.15g})" for lower, upper in pairwise([*edges, math.inf])]
