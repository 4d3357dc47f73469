"""How much sharing a value says of two ads' clicks."""

from collections.abc import Sequence

import numpy as np
from scipy import sparse

from gme_core.effects import Counts, Design, learned_variances

# Where a log cannot tell yet, ads differ by about 30%.
USUAL_VARIANCE = 0.1
FEWEST_CLICKS = 100
LEAST_OWN_VARIANCE, LEAST_VARIANCE = 0.01, 0.003
FIRST_VARIANCE = 0.03


def variances(fields: Sequence[sparse.csr_array], counts: Counts) -> np.ndarray:
    """Of an ad's own effect on its logit, and then of a value's in each field [ads, values]; 0 if it says nothing.

    `counts` has a row for each ad, with the logit that an average ad would have had in its place.
    """
    if min(counts.clicks.sum(), (counts.rows - counts.clicks).sum()) < FEWEST_CLICKS:
        return np.array([USUAL_VARIANCE, *np.zeros(len(fields))])
    ads = len(counts.rows)
    fields = [sparse.eye_array(ads, format="csr"), *fields]
    design = Design(np.arange(ads), sparse.hstack(fields, format="csr"), sparse.csr_array(np.ones((ads, 1))))
    field = np.arange(len(fields) + 1).repeat([*(each.shape[1] for each in fields), 1])
    own, *found, _ = learned_variances(design, counts, field, np.array([*[FIRST_VARIANCE] * len(fields), 1]), 0)
    return np.array([max(own, LEAST_OWN_VARIANCE), *(each * (each >= LEAST_VARIANCE) for each in found)])
