"""The backbone's forward pass, backward pass and Adam updates, written by hand for Numba. `fused.py` calls them.

A field is one feature, and takes one column of integer codes, or several if it is a list. Column 0 is the ad's ID, the
ad's attributes follow, and the context comes last. An ad's vector is its row of the table plus its popularity times
`trend`, which is one learned vector.

`n` numbers the impressions of a batch, and `rows` holds the row of the table for each of their codes. `slopes` holds
the loss's gradient with respect to each logit, and `back` that with respect to the concatenated field embeddings.
Nothing here checks an index.
"""

import math
from typing import NamedTuple

import numba
import numpy as np

from gme_core.data import FIRST_KNOWN_CODE, PADDING
from gme_core.training.sparse_adam import DECAY, EPSILON

MOMENTUM = 0.9  # Adam's beta 1. DECAY is its beta 2.
unsigned = np.uint64  # an unsigned index spares Numba the test for a negative one
compiled = numba.njit(nogil=True, error_model="numpy", fastmath={"reassoc", "contract"})


class Network(NamedTuple):
    """The arrays and the settings of the ranker that the kernels read."""

    table: np.ndarray  # for each value of each field: its embedding, and then its linear weight
    offsets: np.ndarray  # where each column of codes starts in the table
    fields: np.ndarray  # the field of each column
    attributes: np.ndarray  # each ad's attribute codes
    popularity: np.ndarray  # the log of each ad's impressions, centered
    weight: np.ndarray  # the weight of each ad's rows in the loss
    bias: float  # a constant term of the logit
    has_linear: bool  # whether the logit has a linear term
    has_pairs: bool  # whether it has a factorization machine's pairwise term
    has_direct_path: bool  # whether a vector's first coordinate is added straight to the logit
    hides_first_coordinate: bool  # whether that coordinate is hidden from the backbone


@compiled
def embed(
    net: Network, trend: np.ndarray, ad: np.ndarray, context: np.ndarray, has_id: np.ndarray, rows: np.ndarray,
    inputs: np.ndarray, sums: np.ndarray, logits: np.ndarray,
) -> None:  # fmt: skip
    """Run the forward pass up to the MLP.

    `has_id` is False where ID dropout hides the ad's ID, so that the network learns to do without it.
    Fill `rows` with each code's row of the table, or -1 for padding,
    `inputs` with the field embeddings, and `logits` with the logits less the MLP's part. With a pairwise term, `sums`
    gets the sum of the fields' embeddings.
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
                code = ad[n] + FIRST_KNOWN_CODE if has_id[n] else PADDING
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
                    inputs[n, unsigned(start + k)] += table[row, k]
                if net.has_linear and column > 0:
                    logit += table[row, dim]
        if net.has_direct_path:
            logit += inputs[n, 0]
        if net.hides_first_coordinate:
            inputs[n, 0] = 0
        if net.has_pairs:
            # Multiplying each field by the sum of those before it counts every pair once.
            for start in range(0, inputs.shape[1], dim):
                for k in range(dim):
                    value = inputs[n, unsigned(start + k)]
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
    """Turn the gradients with respect to a ReLU's `activations` into those with respect to its inputs, in place."""
    for k in range(len(slopes)):
        slopes[k] *= np.float32(activations[k] > 0)


@compiled
def loss_gradient(
    net: Network, output: np.ndarray, ad: np.ndarray, label: np.ndarray, hidden: np.ndarray, logits: np.ndarray,
    gradient: np.ndarray,
) -> None:  # fmt: skip
    """Finish the forward pass, and compute the log loss's gradients at the output layer.

    `hidden` comes in as the last hidden layer before its ReLU, and `logits` as `embed` left them. Each is overwritten
    with the gradient with respect to it. `gradient` is filled with that of the output layer's weights, `output`.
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
                    back[n, unsigned(start + k)] += slope * (sums[n, k] - inputs[n, unsigned(start + k)])
        if net.hides_first_coordinate:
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
    """Update the rows of the table that the batch uses in these `columns`, as `SparseAdam` does.

    `moments`, `last_step` and `penalty` hold each table row's second moments, the step that last updated it, and its L2
    penalty per appearance. `place` is scratch space that maps a table row to its entry in `summed`. It is all -1 before
    and after.
    """
    table = net.table
    dim = net.table.shape[1] - 1
    distinct_count = 0
    distinct_rows = np.empty(len(rows) * len(columns), np.int64)
    # For each distinct row: the gradient of its embedding, that of its linear weight, and its number of appearances.
    summed = np.empty((len(distinct_rows), dim + 2), np.float32)
    for column in columns:
        start = net.fields[column] * dim
        has_linear = net.has_linear and column > 0
        for n in range(len(rows)):
            row = rows[n, column]
            if row < 0:
                continue
            if place[row] < 0:
                place[row] = distinct_count
                distinct_rows[distinct_count] = row
                for k in range(dim + 2):
                    summed[distinct_count, k] = 0
                distinct_count += 1
            entry = place[row]
            for k in range(dim):
                summed[entry, k] += back[n, unsigned(start + k)]
            summed[entry, dim] += slopes[n] * has_linear
            summed[entry, dim + 1] += 1
    one = np.float32(1)
    gradient_share = np.float32(1 - DECAY)
    bias_correction = np.float32(1 / (1 - DECAY**step))
    for entry in range(distinct_count):
        row = distinct_rows[entry]
        decay = np.float32(math.exp((step - last_step[row]) * math.log(DECAY)))
        row_penalty = penalty[row] * summed[entry, dim + 1]
        for k in range(dim + 1):
            moment = moments[row, k] * decay + gradient_share * summed[entry, k] * summed[entry, k]
            adaptive_rate = np.float32(rate) / (np.sqrt(moment * bias_correction) + np.float32(EPSILON))
            moments[row, k] = moment
            table[row, k] = (table[row, k] - adaptive_rate * summed[entry, k]) / (one + adaptive_rate * row_penalty)
        last_step[row] = step
        place[row] = -1


@compiled
def dense_adam(values: np.ndarray, parts: np.ndarray, moments: np.ndarray, step: int, rate: float) -> None:
    """Take one Adam step on `values`. `parts` has a gradient from each thread, and its first row gets their sum."""
    gradient = parts[0]
    first_moment = moments[0]
    second_moment = moments[1]
    for part in range(1, len(parts)):
        for k in range(len(values)):
            gradient[k] += parts[part, k]
    step_size = np.float32(rate / (1 - MOMENTUM**step))
    bias_correction = np.float32(1 / (1 - DECAY**step))
    for k in range(len(values)):
        first_moment[k] += np.float32(1 - MOMENTUM) * (gradient[k] - first_moment[k])
        second_moment[k] += np.float32(1 - DECAY) * (gradient[k] * gradient[k] - second_moment[k])
        values[k] -= step_size * first_moment[k] / (np.sqrt(second_moment[k] * bias_correction) + np.float32(EPSILON))
