"""The arithmetic of `FusedSteps`, which Numba compiles. Nothing here checks an index."""

import math
from typing import NamedTuple

import numba
import numpy as np

from gme_core.data import FIRST_CODE, PADDING
from gme_core.training.sparse_adam import DECAY, EPSILON

MOMENTUM = 0.9
index = np.uint64  # an unsigned index spares Numba the test for a negative one
compiled = numba.njit(nogil=True, error_model="numpy", fastmath={"reassoc", "contract"})


class Network(NamedTuple):
    """The arrays and the settings of the ranker that the kernels read."""

    table: np.ndarray
    offsets: np.ndarray  # where each column of codes starts in the table
    fields: np.ndarray  # the field of each column
    attributes: np.ndarray  # indexed by ad, as are the next two
    popularity: np.ndarray
    weight: np.ndarray
    bias: float
    has_linear: bool
    has_pairs: bool
    has_direct_path: bool  # whether a vector's first number is added straight to the logit
    hides_first: bool  # whether that number is hidden from the backbone


@compiled
def embed(
    net: Network, trend: np.ndarray, ad: np.ndarray, context: np.ndarray, shown: np.ndarray, rows: np.ndarray,
    inputs: np.ndarray, sums: np.ndarray, logits: np.ndarray,
) -> None:  # fmt: skip
    """Run the forward pass up to the MLP.

    Fill `rows` with each code's row of the table, or -1 for padding, `inputs` with the field embeddings, `sums` with
    their sums, and `logits` with the logits less the MLP's part.
    """
    table = net.table
    dim = len(trend)
    first_context_column = 1 + net.attributes.shape[1]
    for n in range(len(ad)):
        for column in range(rows.shape[1]):
            if column >= first_context_column:
                code = context[n, column - first_context_column]
            elif column > 0:
                code = net.attributes[ad[n], column - 1]
            else:
                code = ad[n] + FIRST_CODE if shown[n] else PADDING
            rows[n, column] = -1 if code == PADDING else code + net.offsets[column]
        logit = net.bias
        popularity = net.popularity[ad[n]]
        for position in range(inputs.shape[1]):
            inputs[n, position] = 0
        for k in range(dim):
            inputs[n, k] = popularity * trend[k]
            sums[n, k] = 0
        for column in range(rows.shape[1]):
            row = rows[n, column]
            start = net.fields[column] * dim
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
def relu(values: np.ndarray) -> None:
    """Apply ReLU in place."""
    for k in range(len(values)):
        values[k] = np.maximum(values[k], np.float32(0))


@compiled
def relu_backward(slopes: np.ndarray, activations: np.ndarray) -> None:
    for k in range(len(slopes)):
        slopes[k] *= np.float32(activations[k] > 0)


@compiled
def loss_gradient(
    net: Network, output: np.ndarray, ad: np.ndarray, label: np.ndarray, hidden: np.ndarray, logits: np.ndarray,
    gradient: np.ndarray,
) -> None:  # fmt: skip
    """Compute the loss's gradients at the output layer.

    `logits`, and `hidden` as it is before its ReLU, are overwritten with the gradients with respect to them. `gradient`
    is filled with that of the `output` weights.
    """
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
def embed_backward(
    net: Network, ad: np.ndarray, inputs: np.ndarray, sums: np.ndarray, slopes: np.ndarray, back: np.ndarray,
    trend: np.ndarray,
) -> None:  # fmt: skip
    """Complete the backward pass.

    `back` holds the fields' gradient through the MLP, and the gradient through the other terms is added to it. `trend`
    is filled with the gradient of the popularity trend.
    """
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
    """Update the table's rows for some `columns`, as `SparseAdam` does. `place` is all -1 before and after."""
    table = net.table
    dim = net.table.shape[1] - 1
    count = 0
    distinct_rows = np.empty(len(rows) * len(columns), np.int64)
    summed = np.empty((len(distinct_rows), dim + 2), np.float32)  # the last column counts the appearances
    for column in columns:
        start = net.fields[column] * dim
        has_linear = net.has_linear and column > 0
        for n in range(len(rows)):
            row = rows[n, column]
            if row < 0:
                continue
            if place[row] < 0:
                place[row] = count
                distinct_rows[count] = row
                for k in range(dim + 2):
                    summed[count, k] = 0
                count += 1
            entry = place[row]
            for k in range(dim):
                summed[entry, k] += back[n, index(start + k)]
            summed[entry, dim] += slopes[n] * has_linear
            summed[entry, dim + 1] += 1
    one = np.float32(1)
    gradient_share = np.float32(1 - DECAY)
    bias_correction = np.float32(1 / (1 - DECAY**step))
    for entry in range(count):
        row = distinct_rows[entry]
        decay = np.float32(math.exp((step - last_step[row]) * math.log(DECAY)))
        pull = penalty[row] * summed[entry, dim + 1]
        for k in range(dim + 1):
            moment = moments[row, k] * decay + gradient_share * summed[entry, k] * summed[entry, k]
            own_rate = np.float32(rate) / (np.sqrt(moment * bias_correction) + np.float32(EPSILON))
            moments[row, k] = moment
            table[row, k] = (table[row, k] - own_rate * summed[entry, k]) / (one + own_rate * pull)
        last_step[row] = step
        place[row] = -1


@compiled
def dense_adam(values: np.ndarray, parts: np.ndarray, moments: np.ndarray, step: int, rate: float) -> None:
    """Take one Adam step on `values`. The gradient is the sum of the `parts`, which this overwrites."""
    gradient = parts[0]
    mean = moments[0]
    square = moments[1]
    for part in range(1, len(parts)):
        for k in range(len(values)):
            gradient[k] += parts[part, k]
    step_size = np.float32(rate / (1 - MOMENTUM**step))
    bias_correction = np.float32(1 / (1 - DECAY**step))
    for k in range(len(values)):
        mean[k] += np.float32(1 - MOMENTUM) * (gradient[k] - mean[k])
        square[k] += np.float32(1 - DECAY) * (gradient[k] * gradient[k] - square[k])
        values[k] -= step_size * mean[k] / (np.sqrt(square[k] * bias_correction) + np.float32(EPSILON))
