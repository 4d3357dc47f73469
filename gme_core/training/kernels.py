"""The arithmetic of `FusedSteps`, which Numba compiles. Nothing here checks an index."""

import math
from typing import NamedTuple

import numba
import numpy as np

from gme_core.data import FIRST_CODE, PADDING
from gme_core.training.sparse_adam import DECAY, EPSILON

MOMENTUM = 0.9
index = np.uint64  # which spares the test for a negative one
compiled = numba.njit(nogil=True, error_model="numpy", fastmath={"reassoc", "contract"})


class Network(NamedTuple):
    table: np.ndarray
    offsets: np.ndarray  # of each column of codes, in the table
    fields: np.ndarray  # of each column
    attributes: np.ndarray  # by ad, as are the next two
    popularity: np.ndarray
    weight: np.ndarray
    bias: float
    has_linear: bool
    has_pairs: bool
    has_direct_path: bool  # from a vector's first number to the logit
    hides_first: bool  # that number from the backbone


@compiled
def embed(
    net: Network, trend: np.ndarray, ad: np.ndarray, context: np.ndarray, shown: np.ndarray, rows: np.ndarray,
    inputs: np.ndarray, sums: np.ndarray, logits: np.ndarray,
) -> None:  # fmt: skip
    """Fills in each code's row of the table, or -1; the fields; their sums; and the logits less the MLP's part."""
    table, dim, described = net.table, len(trend), 1 + net.attributes.shape[1]
    for n in range(len(ad)):
        for column in range(rows.shape[1]):
            if column >= described:
                code = context[n, column - described]
            elif column > 0:
                code = net.attributes[ad[n], column - 1]
            else:
                code = ad[n] + FIRST_CODE if shown[n] else PADDING
            rows[n, column] = -1 if code == PADDING else code + net.offsets[column]
        logit, lift = net.bias, net.popularity[ad[n]]
        for at in range(inputs.shape[1]):
            inputs[n, at] = 0
        for k in range(dim):
            inputs[n, k], sums[n, k] = lift * trend[k], 0
        for column in range(rows.shape[1]):
            row, start = rows[n, column], net.fields[column] * dim
            if row >= 0:
                for k in range(dim):
                    inputs[n, index(start + k)] += table[row, k]
                if net.has_linear and column > 0:
                    logit += table[row, dim]
        if net.has_direct_path:
            logit += inputs[n, 0]
        if net.hides_first:
            inputs[n, 0] = 0
        if net.has_pairs:
            for start in range(0, inputs.shape[1], dim):
                for k in range(dim):
                    value = inputs[n, index(start + k)]
                    logit += sums[n, k] * value
                    sums[n, k] += value
        logits[n] = logit


@compiled
def rectify(values: np.ndarray) -> None:
    for k in range(len(values)):
        values[k] = np.maximum(values[k], np.float32(0))


@compiled
def relu_backward(slopes: np.ndarray, rectified: np.ndarray) -> None:
    for k in range(len(slopes)):
        slopes[k] *= np.float32(rectified[k] > 0)


@compiled
def loss_gradient(
    net: Network, output: np.ndarray, ad: np.ndarray, label: np.ndarray, hidden: np.ndarray, logits: np.ndarray,
    gradient: np.ndarray,
) -> None:  # fmt: skip
    """Turns `logits`, and `hidden` before its ReLU, into the loss's slopes in them. `gradient` is the output's."""
    zero = np.float32(0)
    for k in range(len(output)):
        gradient[k] = 0
    for n in range(len(ad)):
        logit = logits[n]
        for k in range(len(output)):
            logit += (zero if hidden[n, k] <= 0 else hidden[n, k]) * output[k]
        logits[n] = net.weight[ad[n]] * (1 / (1 + math.exp(-logit)) - label[n])
        slope = logits[n]
        for k in range(len(output)):
            value = hidden[n, k]
            gradient[k] += zero if value <= 0 else slope * value
            hidden[n, k] = zero if value <= 0 else slope * output[k]


@compiled
def finish(
    net: Network, ad: np.ndarray, inputs: np.ndarray, sums: np.ndarray, slopes: np.ndarray, back: np.ndarray,
    trend: np.ndarray,
) -> None:  # fmt: skip
    """Adds to `back`, the fields' gradient through the MLP, that through the other terms. Fills in the trend's."""
    dim = len(trend)
    for k in range(dim):
        trend[k] = 0
    for n in range(len(ad)):
        slope = slopes[n]
        if net.has_pairs:
            for start in range(0, inputs.shape[1], dim):
                for k in range(dim):
                    back[n, index(start + k)] += slope * (sums[n, k] - inputs[n, index(start + k)])
        if net.hides_first:
            back[n, 0] = 0
        if net.has_direct_path:
            back[n, 0] += slope
        for k in range(dim):
            trend[k] += net.popularity[ad[n]] * back[n, k]


@compiled
def sparse_adam(
    net: Network, columns: np.ndarray, rows: np.ndarray, back: np.ndarray, slopes: np.ndarray, moments: np.ndarray,
    last_step: np.ndarray, place: np.ndarray, penalty: np.ndarray, step: int, rate: float,
) -> None:  # fmt: skip
    """As `SparseAdam`, for the rows of some `columns`. `place` is -1 before and after."""
    table, dim, count = net.table, net.table.shape[1] - 1, 0
    found = np.empty(len(rows) * len(columns), np.int64)
    summed = np.empty((len(found), dim + 2), np.float32)  # the last counts the appearances
    for column in columns:
        start, has_linear = net.fields[column] * dim, net.has_linear and column > 0
        for n in range(len(rows)):
            row = rows[n, column]
            if row < 0:
                continue
            if place[row] < 0:
                place[row], found[count] = count, row
                for k in range(dim + 2):
                    summed[count, k] = 0
                count += 1
            at = place[row]
            for k in range(dim):
                summed[at, k] += back[n, index(start + k)]
            summed[at, dim] += slopes[n] * has_linear
            summed[at, dim + 1] += 1
    one, fresh, unbiased = np.float32(1), np.float32(1 - DECAY), np.float32(1 / (1 - DECAY**step))
    for at in range(count):
        row = found[at]
        decay = np.float32(math.exp((step - last_step[row]) * math.log(DECAY)))
        pull = penalty[row] * summed[at, dim + 1]
        for k in range(dim + 1):
            moment = moments[row, k] * decay + fresh * summed[at, k] * summed[at, k]
            own = np.float32(rate) / (np.sqrt(moment * unbiased) + np.float32(EPSILON))
            moments[row, k], table[row, k] = moment, (table[row, k] - own * summed[at, k]) / (one + own * pull)
        last_step[row], place[row] = step, -1


@compiled
def dense_adam(values: np.ndarray, parts: np.ndarray, moments: np.ndarray, step: int, rate: float) -> None:
    """The gradient is the sum of the `parts`, which this overwrites."""
    gradient, mean, square = parts[0], moments[0], moments[1]
    for part in range(1, len(parts)):
        for k in range(len(values)):
            gradient[k] += parts[part, k]
    size, unbiased = np.float32(rate / (1 - MOMENTUM**step)), np.float32(1 / (1 - DECAY**step))
    for k in range(len(values)):
        mean[k] += np.float32(1 - MOMENTUM) * (gradient[k] - mean[k])
        square[k] += np.float32(1 - DECAY) * (gradient[k] * gradient[k] - square[k])
        values[k] -= size * mean[k] / (np.sqrt(square[k] * unbiased) + np.float32(EPSILON))
