"""Ridge regression of ads' vectors on their attribute values."""

from collections.abc import Sequence

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from gme_core.data import PADDING, UNSEEN, Field, column_offsets

STRENGTHS = (1.0, 3.0, 10.0, 30.0, 100.0, 1000.0)
FOLDS = 3
MOST_ADS_TO_CHOOSE_ON = 20_000


def indicators(codes: Tensor, fields: Sequence[Field]) -> sparse.csr_array:
    """Return a sparse matrix [n, values] that marks the values in `codes` [n, W]. MISSING counts as a value."""
    held = (codes != PADDING) & (codes != UNSEEN)
    rows = held.nonzero()[:, 0].numpy().astype(np.int32)
    columns = (codes + column_offsets(fields))[held].numpy().astype(np.int32)
    shape = len(codes), sum(field.size for field in fields)
    return sparse.csr_array((np.ones(len(rows)), (rows, columns)), shape=shape)


def ridge(x: sparse.csr_array, vectors: Tensor) -> tuple[Tensor, Tensor]:
    """Return the intercept [k] and the effects [values, k], at the penalty strength that cross-validates best."""
    y = vectors.double().numpy()
    if x.nnz == 0 or len(y) < 2 * FOLDS or not np.isfinite(y).all():
        return vectors.mean(0), torch.zeros(x.shape[1], y.shape[1])
    sample = np.arange(min(len(y), MOST_ADS_TO_CHOOSE_ON))

    def fold_error(strength: float, fold: int) -> float:
        train = sample[sample % FOLDS != fold]
        test = sample[fold::FOLDS]
        mean, effect = _fit(x[train], y[train], strength)
        return np.square(y[test] - mean - x[test] @ effect).sum()

    def error(strength: float) -> float:
        return sum(fold_error(strength, fold) for fold in range(FOLDS))

    mean, effect = _fit(x, y, min(STRENGTHS, key=error))
    return torch.tensor(mean, dtype=torch.float32), torch.tensor(effect, dtype=torch.float32)


def _fit(x: sparse.csr_array, y: np.ndarray, strength: float) -> tuple[np.ndarray, np.ndarray]:
    from sklearn.linear_model import Ridge  # here, so that whoever only scores ads never loads it

    fitted = Ridge(strength, solver="sparse_cg", tol=1e-3).fit(x, y)
    return np.reshape(fitted.intercept_, -1), fitted.coef_.reshape(y.shape[1], -1).T
