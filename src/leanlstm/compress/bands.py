"""Factorises an output layer at a rank for each band of its outputs, as adaptive softmax does (Grave et al., 2017)."""

from collections.abc import Sequence

import numpy as np

from leanlstm.compress.svd import input_root, row_weights
from leanlstm.core import Banded, Dense, LinearMap
from leanlstm.core.arrays import Array


def fit_bands(
    matrix: Array, rank: int, bands: Sequence[tuple[int, int]], gram: Array | None, importance: Array | None
) -> LinearMap:
    """`bands` are counts and falling ranks for the most important outputs, and the others get `rank`.

    All bands share the first factor. The lowest picks its directions first, and each other adds those it misses most.
    """
    outputs, inputs = matrix.shape
    root = np.eye(inputs) if (found := input_root(gram)) is None else found
    seen = matrix @ root
    order = np.argsort(-(np.linalg.norm(seen, axis=1) if importance is None else importance), kind="stable")
    counts = [count for count, _ in bands]
    ranks = np.empty(outputs, np.int32)
    ranks[order] = np.repeat([*(each for _, each in bands), rank], [*counts, outputs - sum(counts)])
    weighted = seen * row_weights(importance, outputs)
    chosen, left = np.empty((inputs, 0)), np.eye(inputs)
    for band_rank in np.unique(ranks):
        rows = weighted[ranks == band_rank] @ left
        directions = left @ np.linalg.eigh(rows.T @ rows)[1][:, ::-1]
        added, left = np.split(directions, [band_rank - chosen.shape[1]], axis=1)
        chosen = np.hstack([chosen, added])
    mask = np.arange(chosen.shape[1]) < ranks[:, None]
    second = seen @ chosen * mask
    # The two factors share each direction's size evenly, so that both round well.
    sizes = np.sqrt(np.square(second).sum(axis=0) / mask.sum(axis=0))
    share = np.sqrt(np.maximum(sizes / (sizes.max() or 1), 1e-6))
    first = np.linalg.solve(root.T, chosen).T * share[:, None]
    return LinearMap((Dense(first.astype(np.float32)), Banded((second / share).astype(np.float32), ranks=ranks)))
