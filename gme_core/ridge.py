"""Ridge regression of ads' vectors on their attribute values. In the shapes, k is the length of a vector."""

from collections.abc import Sequence

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from gme_core.data import PADDING, UNSEEN, Field, column_offsets, total_size

STRENGTHS = (1.0, 3.0, 10.0, 30.0, 100.0, 1000.0)
FOLDS = 3
MOST_ADS_TO_CHOOSE_ON = 20_000


def indicators(codes: Tensor, fields: Sequence[Field]) -> sparse.csr_array:
    """Return the multi-hot matrix [ads, values] of the attribute `codes` [ads, columns]. MISSING counts as a value."""
    is_value = (codes != PADDING) & (codes != UNSEEN)
    rows = is_value.nonzero()[:, 0].numpy().astype(np.int32)
    columns = (codes + column_offsets(fields))[is_value].numpy().astype(np.int32)
    shape = len(codes), total_size(fields)
    return sparse.csr_array((np.ones(len(rows)), (rows, columns)), shape=shape)


def ridge(x: sparse.csr_array, vectors: Tensor) -> tuple[Tensor, Tensor]:
    """Regress `vectors` [ads, k] on `x` [ads, values], at the penalty strength that cross-validates best.

    Return the intercept [k] and the coefficients [values, k].
    """
    y = vectors.double().numpy()
    if x.nnz == 0 or len(y) < 2 * FOLDS or not np.isfinite(y).all():
        return vectors.mean(0), torch.zeros(x.shape[1], y.shape[1])
    sample = np.arange(min(len(y), MOST_ADS_TO_CHOOSE_ON))

    def fold_error(strength: float, fold: int) -> float:
        train = sample[sample % FOLDS != fold]
        test = sample[fold::FOLDS]
        intercept, coefficients = _fit(x[train], y[train], strength)
        return np.square(y[test] - intercept - x[test] @ coefficients).sum()

    def error(strength: float) -> float:
        return sum(fold_error(strength, fold) for fold in range(FOLDS))

    best_strength = min(STRENGTHS, key=error)
    intercept, coefficients = _fit(x, y, best_strength)
    return torch.tensor(intercept, dtype=torch.float32), torch.tensor(coefficients, dtype=torch.float32)


def _fit(x: sparse.csr_array, y: np.ndarray, strength: float) -> tuple[np.ndarray, np.ndarray]:
    from sklearn.linear_model import Ridge  # imported here, so that inference never loads it

    fitted = Ridge(strength, solver="sparse_cg", tol=1e-3).fit(x, y)
    # The reshapes restore the axis that scikit-learn may drop when k is 1.
    return np.reshape(fitted.intercept_, -1), fitted.coef_.reshape(y.shape[1], -1).T
