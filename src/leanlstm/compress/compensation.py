"""Rounding with error compensation (GPTQ; Frantar et al., 2023)."""

from collections.abc import Callable

import numpy as np

from leanlstm.core.arrays import Array

DAMPING = 0.01  # share of the mean input energy added to each input's, so that few samples cannot be overfitted
BLOCK = 64  # columns whose errors are passed on to the later ones in one matrix product

Rounder = Callable[[Array, int, Array | None], Array]
"""Rounds a column, given its number and, if that has been rounded already, the other column of its pair."""


def round_with_compensation(levels: Array, gram: Array, rounder: Rounder, kept: Array | None = None) -> Array:
    """Rounds (outputs, inputs) a column at a time. Weights that are not `kept` stay zero.

    Each column's rounding error is made up for by the columns still to come, as far as their inputs correlate
    with its own. The strongest inputs go first, while most columns are still free.
    """
    energy = np.diag(gram)
    order = np.argsort(-energy, kind="stable")
    damped = gram[np.ix_(order, order)].astype(np.float64) / (energy.mean() or 1) + DAMPING * np.eye(len(gram))
    # With damped = U Uᵀ and U upper triangular, column j is best moved by the errors of columns i < j times
    # U[i, j] / U[j, j]. This form needs no inverse.
    upper = np.linalg.cholesky(damped[::-1, ::-1])[::-1, ::-1]
    feedback = np.ascontiguousarray((upper / np.diag(upper)).T, np.float32)
    wanted = np.ascontiguousarray(levels.T[order], np.float32)
    rounded, errors, turns = np.empty_like(wanted), np.empty_like(wanted), np.argsort(order)
    for start in range(0, len(wanted), BLOCK):
        block = slice(start, start + BLOCK)
        targets = wanted[block] + feedback[block, :start] @ errors[:start]
        for turn, target in enumerate(targets, start):
            column, moved = order[turn], target + feedback[turn, start:turn] @ errors[start:turn]
            has_partner = column ^ 1 < len(turns) and turns[column ^ 1] < turn
            rounded[turn] = rounder(moved, column, rounded[turns[column ^ 1]] if has_partner else None)
            if kept is not None:
                rounded[turn] *= kept[:, column]
            errors[turn] = wanted[turn] - rounded[turn]
    return rounded[turns].T
