"""How unsure levels are, by Gaussian belief propagation between ads and the effects that they share."""

import numpy as np
from scipy import sparse

ROUNDS = 3


def posterior_variances(
    traits: sparse.csr_array, prior: np.ndarray, own: float, information: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Of each effect, and of each ad's level, which its clicks have measured with this `information`.

    Exact where no two ads share more than one effect and no ring of ads does.
    """
    ad, effect, square = np.arange(len(information)).repeat(np.diff(traits.indptr)), traits.indices, traits.data**2
    noise = 1 / np.maximum(information, 1e-12)
    told = np.zeros(len(ad))  # the precision that each ad gives each of its effects
    for done in range(ROUNDS + 1):
        precision = 1 / prior + np.bincount(effect, told, len(prior))
        part = square / (precision[effect] - told)  # of the ad's variance, by the other ads' word alone
        by_others = own + np.bincount(ad, part, len(information))
        if done < ROUNDS:
            told = square / ((noise + by_others)[ad] - part)
    return 1 / precision, 1 / (1 / by_others + information)
