"""Which ads share which values, and how much sharing a value says."""

from collections.abc import Sequence

import numpy as np
from scipy import sparse
from scipy.optimize import nnls

# Where a log cannot tell yet, ads differ by about 30%.
USUAL_VARIANCE = 0.1
FEWEST_CLICKS = 100
LEAST_OWN_VARIANCE = 0.01


def variances(fields: Sequence[sparse.csr_array], excess_clicks: np.ndarray, information: np.ndarray) -> np.ndarray:
    """Of an ad's own effect on its logit, and then of a value's in each field [ads, values].

    Each ad has so many more clicks than an average ad would have had, with a chance variance of `information`.
    By the method of moments: the product of two ads' surprises is regressed on what they share.
    """
    if information.sum() < FEWEST_CLICKS:
        return np.array([USUAL_VARIANCE, *np.zeros(len(fields))])
    information = np.maximum(information, 1e-9)
    weight = 1 / (1 / information + USUAL_VARIANCE)
    surprise = excess_clicks / information
    surprise -= weight @ surprise / weight.sum()
    fields = [sparse.eye_array(len(weight), format="csr"), *fields]
    weighted = [field * weight[:, None] for field in fields]
    excess = [np.square(each.T @ surprise).sum() - (each.power(2).T @ (1 / information)).sum() for each in weighted]
    overlap = np.array([[(one.T @ other).power(2).sum() for other in fields] for one in weighted])
    scale = np.sqrt(overlap.diagonal()) + 1e-9
    root = np.linalg.cholesky(overlap / scale / scale[:, None] + 1e-6 * np.eye(len(scale)))
    found = nnls(root.T, np.linalg.solve(root, excess / scale))[0] / scale
    found[0] = max(found[0], LEAST_OWN_VARIANCE)
    return found
