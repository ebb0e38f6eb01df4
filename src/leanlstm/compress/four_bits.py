"""Rounds a factor to int4: a level from -8 to 7 for each weight, a whole step for each group, a scale for each row."""

from dataclasses import replace

import numpy as np

from leanlstm.compress.compensation import round_with_compensation
from leanlstm.core import Dense, Dynamic, Sparse
from leanlstm.core.arrays import Array
from leanlstm.core.maps.blocks import per_weight
from leanlstm.core.maps.detector import Detector
from leanlstm.core.maps.factors import INT4_GROUP, INT4_LEVELS, INT4_MOST_STEP, per_input, steps_shape

CLIPPINGS = (1.0, 0.9, 0.8)  # a finer step, at the cost of the few largest weights, often loses less
TINY = np.finfo(np.float32).tiny


def to_two_planes(matrix: Array, gram: Array | None) -> Dynamic:
    """The first is just what int4 would be, so the second can only help. That one is too small to need groups."""
    base = to_int4(Dense(matrix), matrix, gram)
    return Dynamic.of_planes(base, to_int4(base, matrix - base.matrix(), gram, groups=False), Detector())


def to_int4(factor: Dense, matrix: Array, gram: Array | None, *, groups: bool = True) -> Dense:
    """`matrix` in the form of `factor`. See `quantise` for `gram`. A row of a sparse matrix is always one group."""
    scales, steps = _grid_of_groups(matrix) if groups and not isinstance(factor, Sparse) else _grid_of_rows(matrix)
    levels, sizes = matrix / scales[:, None], per_input(steps, matrix.shape[1]).astype(np.float32)
    if gram is None:
        rounded = nearest(levels, sizes)
    else:
        kept = per_weight(factor.kept, matrix.shape, factor.gates) if isinstance(factor, Sparse) else None
        rounded = round_with_compensation(levels, gram, lambda column, at, _: nearest(column, sizes[:, at]), kept)
    return replace(factor, values=rounded.astype(np.int8), scales=scales, steps=steps)


def nearest(levels: Array, steps: Array) -> Array:
    return np.clip(np.rint(levels / steps), *INT4_LEVELS) * steps


def _grid_of_rows(matrix: Array) -> tuple[Array, Array]:
    widest = np.abs(matrix).max(axis=1) / INT4_LEVELS[1]
    scales = _best(matrix, [np.maximum(widest * np.float32(share), TINY) for share in CLIPPINGS])
    return scales, np.ones(steps_shape(*matrix.shape), np.int8)


def _grid_of_groups(matrix: Array) -> tuple[Array, Array]:
    """The scales and steps."""
    groups = np.pad(matrix, ((0, 0), (0, -matrix.shape[1] % INT4_GROUP))).reshape(len(matrix), -1, INT4_GROUP)
    scales = np.maximum(np.abs(matrix).max(axis=1) / np.float32(-INT4_LEVELS[0] * INT4_MOST_STEP), TINY)
    groups = groups / scales[:, None, None]
    # The levels reach further below zero than above, so a step has the sign that puts the largest weight there.
    least, most = groups.min(axis=2), groups.max(axis=2)
    signs, widest = np.where(most > -least, np.float32(-1), np.float32(1)), np.maximum(most, -least) / -INT4_LEVELS[0]
    steps = [signs * np.clip(np.ceil(widest * np.float32(share)), 1, INT4_MOST_STEP) for share in CLIPPINGS]
    return scales, _best(groups, steps).astype(np.int8)


def _best(groups: Array, steps: list[Array]) -> Array:
    """For each group along the last axis, the step that loses the least."""
    errors = [np.square(nearest(groups, step[..., None]) - groups).sum(axis=-1) for step in steps]
    return np.choose(np.argmin(errors, axis=0), steps)
