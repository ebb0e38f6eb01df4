"""Rounds a factor to a lower precision."""

from dataclasses import replace

import numpy as np

from leanlstm.compress.compensation import round_with_compensation
from leanlstm.compress.four_bits import to_int4, to_two_planes
from leanlstm.core import Banded, Dense, Dynamic, Sparse
from leanlstm.core.arrays import Array
from leanlstm.core.maps.blocks import per_weight
from leanlstm.core.maps.factors import INT8_LIMIT, INT8_PAIR_LIMIT, INT16_SUM_LIMIT, pair_sums


def quantise(factor: Dense, precision: str, gram: Array | None = None) -> Dense:
    """Rounds to nearest or, for integers with the Gram matrix of the factor's inputs, with error compensation.

    The factor that the gates share in CP has no kernel for int4, and takes int8. So does one with bands. Those
    two and a sparse one have none for int16, and take float16.
    """
    precision = "float16" if precision == "int16" and not factor.is_plain else precision
    precision = "int8" if precision == "int4" and (factor.each_gate or isinstance(factor, Banded)) else precision
    if precision == factor.precision:
        return factor
    matrix = factor.matrix()
    factor = factor.holding(matrix) if isinstance(factor, Dynamic) else factor
    if gram is not None and factor.each_gate:
        gram = np.einsum("gigj->ij", gram.reshape(factor.each_gate, matrix.shape[1], factor.each_gate, -1))
    if precision == "int4":
        return to_int4(factor, matrix, gram)
    if precision == "dynamic":
        return to_two_planes(matrix, gram)
    if precision == "int16":  # too fine for compensation to matter
        sizes, room = np.abs(matrix, dtype=np.float64), INT16_SUM_LIMIT - matrix.shape[1]  # each may round up
        scales = np.maximum(sizes.max(axis=1) / np.iinfo(np.int16).max, sizes.sum(axis=1) / room)
        scales = np.maximum(scales, np.finfo(np.float32).tiny).astype(np.float32)
        return Dense(np.rint(matrix / scales[:, None]).astype(np.int16), scales)
    if precision == "int8":
        scales = int8_scales(matrix)
        levels = matrix / scales[:, None]
        kept = per_weight(factor.kept, matrix.shape, factor.gates) if isinstance(factor, Sparse) else None
        kept = factor.mask if isinstance(factor, Banded) else kept
        rounded = (
            round_to_nearest(levels) if gram is None else round_with_compensation(levels, gram, _round_column, kept)
        )
        return replace(factor, values=rounded.astype(np.int8), scales=scales, steps=None)
    peak = float(np.abs(matrix).max())
    if peak > float(np.finfo(precision).max):
        raise ValueError(f"a weight of {peak:.3g} is beyond the range of {precision}")
    return factor.holding(matrix.astype(precision))


def quantise_like(factor: Dense, matrix: Array) -> Dense:
    """Other weights in the layout and precision of `factor`."""
    rounded = quantise(factor.holding(matrix), factor.precision)
    if isinstance(factor, Dynamic) and isinstance(rounded, Dynamic):
        return replace(rounded, detector=factor.detector)
    return rounded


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


def _round_column(levels: Array, _: int, partners: Array | None) -> Array:
    rounded = np.clip(np.rint(levels), -INT8_LIMIT, INT8_LIMIT)
    return rounded if partners is None else _beside(rounded, partners)
