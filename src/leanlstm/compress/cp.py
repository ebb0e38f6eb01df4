"""Canonical polyadic decomposition over the gate axis: W[g, j, k] = Σ_r a[g, r] b[j, r] c[k, r].

Alternating least squares, written out for a few gates. A general tensor library forms a Khatri-Rao product of
units x inputs x rank values in every sweep, gigabytes for a large layer; here a sweep is eight matrix products.
"""

import numpy as np

from leanlstm.compress.svd import input_root, row_weights
from leanlstm.core import Dense, Diagonal, LinearMap
from leanlstm.core.arrays import Array

MOST_SWEEPS = 200
SETTLED = 2e-3  # a sweep that removes less than this share of the squared error is the last
# Components that grow large and cancel each other fit a little better, and cannot be rounded. This keeps them small.
# It follows the error down, so that a matrix that really has the rank is still found.
PENALTY = 0.02


def fit_cp(
    matrix: Array, rank: int, gram: Array | None = None, importance: Array | None = None, *, gates: int
) -> LinearMap:
    """`matrix` is (gates x units, inputs). `gram` and `importance` weigh its errors, as for `Spectrum`."""
    root, of_rows = input_root(gram), row_weights(importance, len(matrix)).reshape(gates, -1)
    # The factors can take up only a weight for each gate times one for each unit.
    of_gates, of_units = of_rows.mean(axis=1)[:, None], of_rows.mean(axis=0)[:, None]
    seen = ((matrix if root is None else matrix @ root) * np.kron(of_gates, of_units)).astype(np.float32)
    size = float(np.linalg.norm(seen)) or 1.0
    target = (seen / size).reshape(gates, -1, seen.shape[1])
    a, b, c = _first_guess(target, rank)
    error = 1.0
    for _ in range(MOST_SWEEPS):
        ridge = (PENALTY * error + 1e-7) * np.eye(rank)
        b = _unit(_solve(np.einsum("gjr,gr->jr", target @ c, a), a, c, ridge))
        through_b = target.transpose(0, 2, 1) @ b
        c = _unit(_solve(np.einsum("gkr,gr->kr", through_b, a), a, b, ridge))
        overlap = np.einsum("gkr,kr->gr", through_b, c)
        weights = _solve(overlap, b, c, ridge)
        a = _unit(weights)
        fitted = np.sum((weights.T @ weights) * (b.T @ b) * (c.T @ c), dtype=np.float64)
        earlier, error = error, max(1 - 2 * float(np.sum(overlap * weights, dtype=np.float64)) + float(fitted), 0.0)
        if earlier - error < SETTLED * error or error < 1e-7:
            break
    a, b = weights / of_gates, b / of_units
    share = np.sqrt(size * np.linalg.norm(a, axis=0) * np.linalg.norm(b, axis=0))
    first = (c if root is None else np.linalg.solve(root.T, c)) * share
    last = Dense((_unit(b) * share).astype(np.float32), each_gate=gates)
    return LinearMap((Dense(first.T.astype(np.float32)), Diagonal(_unit(a).astype(np.float32)), last))


def _first_guess(target: Array, rank: int) -> tuple[Array, Array, Array]:
    """Random mixtures of the target's own rows, which already lie where its energy is."""
    random = np.random.default_rng(0)
    gates, units, inputs = target.shape
    a, b = (_unit(random.standard_normal((count, rank), np.float32)) for count in (gates, units))
    c = np.einsum("gkr,gr->kr", target.transpose(0, 2, 1) @ b, a)
    return a, b, _unit(_unit(c) + 1e-3 * random.standard_normal((inputs, rank), np.float32))


def _solve(overlap: Array, first: Array, second: Array, ridge: Array) -> Array:
    """The least-squares factor, given the other two and the target's products with them."""
    return np.linalg.solve((first.T @ first) * (second.T @ second) + ridge, overlap.T).T.astype(np.float32)


def _unit(columns: Array) -> Array:
    return columns / np.maximum(np.linalg.norm(columns, axis=0), np.float32(1e-30))
