"""Rounds a factor to a lower precision."""

import numpy as np

from leanlstm.core import GATES, Dense
from leanlstm.core.arrays import Array
from leanlstm.core.factors import INT8_LIMIT

DAMPING = 0.01  # share of the mean input energy added to each input's, so that few samples cannot be overfitted
BLOCK = 64  # columns whose errors are passed on to the later ones in one matrix product


def quantise(factor: Dense, precision: str, gram: Array | None = None) -> Dense:
    """Rounds to nearest or, for int8 with the Gram matrix of the factor's inputs, with error compensation."""
    if precision == factor.precision:
        return factor
    matrix = factor.matrix()
    if gram is not None and factor.each_gate:
        gram = np.einsum("gigj->ij", gram.reshape(GATES, matrix.shape[1], GATES, -1))
    if precision == "int8":
        peaks = np.abs(matrix).max(axis=1)
        scales = np.maximum(peaks / np.float32(INT8_LIMIT), np.finfo(np.float32).tiny)
        levels = matrix / scales[:, None]
        rounded = np.rint(levels) if gram is None else round_with_compensation(levels, gram, INT8_LIMIT)
        return Dense(rounded.astype(np.int8), scales, factor.each_gate)
    peak = float(np.abs(matrix).max())
    if peak > float(np.finfo(precision).max):
        raise ValueError(f"a weight of {peak:.3g} is beyond the range of {precision}")
    return Dense(matrix.astype(precision), each_gate=factor.each_gate)


def round_with_compensation(levels: Array, gram: Array, limit: int) -> Array:
    """Rounds (outputs, inputs) to whole numbers within ±limit, a column at a time (GPTQ; Frantar et al., 2023).

    Each column's rounding error is made up for by the columns still to come, as far as their inputs correlate
    with its own. The strongest inputs go first, while most columns are still free.
    """
    energy = np.diag(gram)
    if not energy.mean() > 0:
        return np.rint(levels)
    order = np.argsort(-energy, kind="stable")
    damped = gram[np.ix_(order, order)].astype(np.float64) / energy.mean() + DAMPING * np.eye(len(gram))
    # With damped = U Uᵀ and U upper triangular, column j is best moved by the errors of columns i < j times
    # U[i, j] / U[j, j]. This form needs no inverse.
    upper = np.linalg.cholesky(damped[::-1, ::-1])[::-1, ::-1]
    feedback = np.ascontiguousarray((upper / np.diag(upper)).T, np.float32)
    wanted = np.ascontiguousarray(levels.T[order], np.float32)
    rounded, errors = np.empty_like(wanted), np.empty_like(wanted)
    for start in range(0, len(wanted), BLOCK):
        block = slice(start, start + BLOCK)
        targets = wanted[block] + feedback[block, :start] @ errors[:start]
        for column, target in enumerate(targets, start):
            moved = target + feedback[column, start:column] @ errors[start:column]
            rounded[column] = np.clip(np.rint(moved), -limit, limit)
            errors[column] = wanted[column] - rounded[column]
    return rounded[np.argsort(order)].T
