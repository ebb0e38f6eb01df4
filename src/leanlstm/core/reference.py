"""What every kernel must compute, in plain float64 NumPy. Slow, and written to be read."""

import numpy as np

from leanlstm.core.arrays import Array
from leanlstm.core.blocks import GATES
from leanlstm.core.detector import memory_shape, watch, wide_units
from leanlstm.core.factors import INT8_LIMIT, SMALLEST_PEAK, Dense, Diagonal, Factor
from leanlstm.core.linear_map import Affine, LinearMap
from leanlstm.core.network import Cell, Network
from leanlstm.core.state import State
from leanlstm.core.variant import Variant


def round_activations(x: Array) -> tuple[Array, Array]:
    """Whole numbers within ±127 and a scale per row. The format defines this step in float32, ties to even."""
    single = x.astype(np.float32)
    peak = np.maximum(np.abs(single).max(axis=-1, keepdims=True), np.float32(SMALLEST_PEAK))
    levels = np.rint(single * (np.float32(INT8_LIMIT) / peak))
    return levels.astype(np.float64), peak.astype(np.float64) / INT8_LIMIT


def apply_factor(factor: Factor, x: Array) -> Array:
    if isinstance(factor, Diagonal):
        return np.concatenate([x * diagonal for diagonal in factor.values.astype(np.float64)], axis=-1)
    if factor.each_gate:
        return np.concatenate([apply_matrix(factor, quarter) for quarter in np.split(x, GATES, axis=-1)], axis=-1)
    return apply_matrix(factor, x)


def apply_matrix(factor: Dense, x: Array) -> Array:
    values = factor.values.astype(np.float64)
    if factor.scales is None:
        return x @ values.T
    levels, row_scales = round_activations(x)
    return levels @ values.T * row_scales * factor.scales


def apply_map(linear_map: LinearMap, x: Array) -> Array:
    """(..., inputs) to (..., outputs). A table changes no result, so it plays no part."""
    for factor in linear_map.factors:
        x = apply_factor(factor, x)
    return x


def apply_affine(affine: Affine, x: Array) -> Array:
    x = x[..., affine.places]
    bias = 0 if affine.bias is None else affine.bias
    exact = apply_map(affine.map, x) + bias
    if affine.preview is None:
        return exact
    rough = apply_map(affine.preview.map, x) + bias
    places = np.argsort(-rough, axis=-1, kind="stable").argsort(axis=-1)  # of equal outputs, the first comes first
    return np.where((places < affine.preview.exact) & ~np.isnan(rough), exact, rough)


def sigmoid(x: Array) -> Array:
    return 0.5 + 0.5 * np.tanh(0.5 * x)


def apply_recurrent(cell: Cell, h: Array, memory: Array) -> Array:
    if cell.dynamic is None:
        return apply_map(cell.recurrent, h)
    for factor in cell.recurrent.factors[:-1]:
        h = apply_factor(factor, h)
    upper, lower = (apply_matrix(plane, h) for plane in cell.dynamic.planes())
    return upper + np.where(np.tile(wide_units(cell.dynamic.detector, memory, cell.hidden), GATES), lower, 0)


def update_variant(variant: Variant, i: Array, f: Array, g: Array, o: Array, c: Array) -> tuple[Array, Array]:
    gate, candidate, out = variant.activations
    limit = variant.clip or np.inf

    def opened(total: Array, peephole: int, seen: Array) -> Array:
        peeped = total if variant.peepholes is None else total + variant.peepholes[peephole] * seen
        return gate(np.clip(peeped, -limit, limit))

    admitted = opened(i, 0, c)
    kept = 1 - admitted if variant.coupled else opened(f, 1, c)
    c = kept * c + admitted * candidate(np.clip(g, -limit, limit))
    return opened(o, 2, c) * out(c), c


def step(cell: Cell, x: Array, h: Array, c: Array, memory: Array) -> tuple[Array, Array]:
    gates = apply_map(cell.input, x) + apply_recurrent(cell, h, memory) + cell.bias
    if cell.gate is not None:
        gates = apply_map(cell.gate, np.maximum(gates, 0)) + cell.gate_bias
    i, f, g, o = np.split(gates, GATES, axis=-1)
    if cell.variant is None:
        c = sigmoid(f) * c + sigmoid(i) * np.tanh(g)
        h = sigmoid(o) * np.tanh(c)
    else:
        h, c = update_variant(cell.variant, i, f, g, o, c)
    return (h if cell.projection is None else apply_map(cell.projection, h)), c


def run(
    network: Network, x: Array, state: tuple[Array, Array] | None = None, mask: Array | None = None
) -> tuple[Array, State]:
    """Runs (steps, batch, inputs). Where `mask` (steps, batch) is false, the state is kept and the output is zero,
    unless the network repeats it."""
    steps, batch, _ = x.shape
    start = [np.zeros(shape) for shape in network.state_shapes(batch)] if state is None else state
    h, c = (np.array(half, np.float64) for half in start)
    live = np.ones((steps, batch, 1), bool) if mask is None else mask[..., None].astype(bool)
    given = getattr(state, "detector", None)
    memory = np.zeros(memory_shape(*c.shape), np.float32) if given is None else given.copy()
    index = 0
    for layer in network.layers:
        outputs, padded = [], []
        for cell in layer:
            in_h = cell.places if cell.projection is None else np.arange(cell.outputs)
            own_h, own_c = h[index][:, in_h], c[index][:, cell.places]
            y = np.zeros((steps, batch, cell.state_widths[0]))
            on_masked = np.zeros_like(own_h)
            for t in reversed(range(steps)) if cell.reverse else range(steps):
                new_h, new_c = step(cell, np.where(live[t], x[t], 0), own_h, own_c, memory[index])
                if cell.dynamic is not None:
                    memory[index] = np.where(
                        live[t, :, None], watch(cell.dynamic.detector, memory[index], new_c), memory[index]
                    )
                own_h, own_c = np.where(live[t], new_h, own_h), np.where(live[t], new_c, own_c)
                y[t][:, in_h] = np.where(live[t], new_h, on_masked)
                if network.repeats_output:
                    on_masked = y[t][:, in_h]
            if steps:
                h[index], c[index] = 0, 0  # for the units that a narrowed cell lacks
                h[index][:, in_h], c[index][:, cell.places] = own_h, own_c
            outputs.append(y[..., in_h])
            padded.append(y)
            index += 1
        x = np.concatenate(outputs, axis=-1)
    y = np.concatenate(padded, axis=-1)
    return y[::-1] if network.processing_order else y, State.of(
        h, c, memory if any(cell.dynamic for _, cell in network.cells()) else None
    )
