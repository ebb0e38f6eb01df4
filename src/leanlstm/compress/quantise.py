"""Rounds a factor to a lower precision."""

from dataclasses import replace

import numpy as np

from leanlstm.core import GATES, Dense, Sparse
from leanlstm.core.arrays import Array
from leanlstm.core.blocks import per_weight
from leanlstm.core.factors import INT8_LIMIT, INT8_PAIR_LIMIT, pair_sums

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
        scales = int8_scales(matrix)
        levels = matrix / scales[:, None]
        kept = per_weight(factor.kept, matrix.shape, factor.gates) if isinstance(factor, Sparse) else None
        rounded = round_to_nearest(levels) if gram is None else round_with_compensation(levels, gram, kept)
        return replace(factor, values=rounded.astype(np.int8), scales=scales)
    peak = float(np.abs(matrix).max())
    if peak > float(np.finfo(precision).max):
        raise ValueError(f"a weight of {peak:.3g} is beyond the range of {precision}")
    return replace(factor, values=matrix.astype(precision), scales=None)


def int8_scales(matrix: Array) -> Array:
    """Per row, the smallest that keeps each weight and each pair within its limit."""
    single = np.abs(matrix).max(axis=1) / np.float32(INT8_LIMIT)
    paired = pair_sums(matrix / np.float32(INT8_PAIR_LIMIT)).max(axis=1, initial=0)
    return np.maximum(np.maximum(single, paired), np.finfo(np.float32).tiny)


def round_to_nearest(levels: Array) -> Array:
    rounded = np.rint(levels)
    rounded[:, 1::2] = _beside(rounded[:, 1::2], rounded[:, :-1:2])  # two halves can both round up
    return rounded


def _beside(levels: Array, partners: Array) -> Array:
    return np.minimum(np.maximum(levels, -INT8_PAIR_LIMIT - partners), INT8_PAIR_LIMIT - partners)


def round_with_compensation(levels: Array, gram: Array, kept: Array | None = None) -> Array:
    """Rounds (outputs, inputs) to int8's levels, a column at a time (GPTQ; Frantar et al., 2023).

    Each column's rounding error is made up for by the columns still to come, as far as their inputs correlate
    with its own. The strongest inputs go first, while most columns are still free. Weights not `kept` stay zero.
    """
    energy = np.diag(gram)
    if not energy.mean() > 0:
        return round_to_nearest(levels)
    order = np.argsort(-energy, kind="stable")
    damped = gram[np.ix_(order, order)].astype(np.float64) / energy.mean() + DAMPING * np.eye(len(gram))
    # With damped = U Uᵀ and U upper triangular, column j is best moved by the errors of columns i < j times
    # U[i, j] / U[j, j]. This form needs no inverse.
    upper = np.linalg.cholesky(damped[::-1, ::-1])[::-1, ::-1]
    feedback = np.ascontiguousarray((upper / np.diag(upper)).T, np.float32)
    wanted = np.ascontiguousarray(levels.T[order], np.float32)
    rounded, errors, turns = np.empty_like(wanted), np.empty_like(wanted), np.argsort(order)
    for start in range(0, len(wanted), BLOCK):
        block = slice(start, start + BLOCK)
        targets = wanted[block] + feedback[block, :start] @ errors[:start]
        for column, target in enumerate(targets, start):
            moved = target + feedback[column, start:column] @ errors[start:column]
            rounded[column] = np.clip(np.rint(moved), -INT8_LIMIT, INT8_LIMIT)
            if kept is not None:
                rounded[column] *= kept[:, order[column]]
            if (partner := order[column] ^ 1) < len(turns) and turns[partner] < column:
                rounded[column] = _beside(rounded[column], rounded[turns[partner]])
            errors[column] = wanted[column] - rounded[column]
    return rounded[turns].T
