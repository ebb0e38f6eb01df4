"""Drops whole blocks of a matrix's weights."""

import math

import numpy as np

from leanlstm.compress.svd import RIDGE, row_weights
from leanlstm.core import LSTM, Dense, Sparse
from leanlstm.core.arrays import Array
from leanlstm.core.maps.blocks import block_sums, padded_rows, per_weight

MOST_DENSITY = 0.5  # with more of its blocks, a matrix runs about as fast dense
REGROWTH = 0.1  # of the kept blocks, exchanged at first in each turn of gradual pruning


def largest(scores: Array, count: int) -> Array:
    """A mask of the `count` largest. Of equal ones, the first count as larger."""
    mask = np.zeros(scores.size, bool)
    mask[np.argsort(-scores, axis=None, kind="stable")[:count]] = True
    return mask.reshape(scores.shape)


def blocks_at(density: float, blocks: int) -> int:
    return max(1, math.ceil(round(density * blocks, 6)))


def prune(
    factor: Dense, density: float, *, gates: int, gram: Array | None = None, importance: Array | None = None
) -> Sparse:
    """Keeps the share `density` of the blocks: the largest or, with `gram`, those that add the most on such inputs.

    With `gram`, the weights that stay also take over what they can from those that go. See `Spectrum` for the rest.
    """
    matrix = factor.matrix()
    energy = 0.0 if gram is None else np.trace(gram) / len(gram)
    damped = gram / energy + RIDGE * np.eye(len(gram)) if gram is not None and energy > 0 else None
    squares = np.square(matrix * row_weights(importance, len(matrix))) * (1 if damped is None else np.diag(damped))
    scores = block_sums(squares, gates)
    kept = per_weight(largest(scores, blocks_at(density, scores.size)) & (scores > 0), matrix.shape, gates)
    values = np.where(kept, matrix, np.float32(0))
    if damped is not None:
        _make_up(values, (matrix - values) @ damped, kept, damped, gates)
    return Sparse(values, gates=gates)


def _make_up(values: Array, missing: Array, kept: Array, gram: Array, gates: int) -> None:
    """Least squares, for each row of blocks, on the inputs that it still reads."""
    for numbers in padded_rows(np.arange(1, len(values) + 1), gates):
        rows = numbers[numbers > 0] - 1
        columns = np.flatnonzero(kept[rows[0]])
        values[np.ix_(rows, columns)] += np.linalg.solve(gram[np.ix_(columns, columns)], missing[rows][:, columns].T).T


def cubic(first: float, last: float, done: float) -> float:
    """The density when the share `done` of gradual pruning is over: most blocks go early, while many are spare."""
    return last + (first - last) * (1 - done) ** 3


def rewire(sizes: Array, pulls: Array, count: int, done: float) -> Array:
    """`count` blocks: the largest and, ever fewer of them, those on which the gradient pulls the hardest."""
    stay = largest(sizes, count - int(REGROWTH * (1 - done) * count)) & (sizes > 0)
    return largest(np.where(stay, np.inf, pulls), count)


def sparse_if_mostly_zero(factor: Dense, *, gates: int) -> Dense:
    """The same numbers, in whichever form is faster."""
    sparse = Sparse(factor.values, factor.scales, gates=gates)
    return sparse if 0 < sparse.density <= MOST_DENSITY else factor


def block_diagonal(stacked: Array) -> Sparse:
    """An H-LSTM's (4 x units, width) as (4 x units, 4 x width), in which each gate reads its own quarter."""
    gates = LSTM.gate_count
    values = np.zeros((gates, len(stacked) // gates, gates, stacked.shape[1]), stacked.dtype)
    for gate, own in enumerate(np.split(stacked, gates)):
        values[gate, :, gate] = own
    return Sparse(values.reshape(len(stacked), -1), gates=gates)


def diagonal_blocks(matrix: Array) -> Array:
    """The reverse of `block_diagonal`."""
    gates = LSTM.gate_count
    return np.concatenate([np.split(rows, gates, axis=1)[gate] for gate, rows in enumerate(np.split(matrix, gates))])
