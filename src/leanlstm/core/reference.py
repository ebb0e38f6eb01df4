"""What every kernel must compute, in plain float64 NumPy. Slow, and written to be read."""

import numpy as np

from leanlstm.core.arrays import Array
from leanlstm.core.maps.detector import memory_shape, watch, wide_outputs
from leanlstm.core.maps.factors import INT8_LIMIT, INT16_INPUT_LIMIT, SMALLEST_PEAK, Dense, Diagonal, Factor
from leanlstm.core.maps.linear_map import Affine, LinearMap
from leanlstm.core.network import Cell, Network
from leanlstm.core.state import State, StateLike


def round_activations(x: Array, limit: int = INT8_LIMIT) -> tuple[Array, Array]:
    """Whole numbers within ±limit and a scale per row. The format defines this step in float32, ties to even."""
    single = x.astype(np.float32)
    peak = np.maximum(np.abs(single).max(axis=-1, keepdims=True), np.float32(SMALLEST_PEAK))
    levels = np.rint(single * (np.float32(limit) / peak))
    return levels.astype(np.float64), peak.astype(np.float64) / limit


def apply_factor(factor: Factor, x: Array) -> Array:
    if isinstance(factor, Diagonal):
        return np.concatenate([x * diagonal for diagonal in factor.values.astype(np.float64)], axis=-1)
    if factor.each_gate:
        return np.concatenate([apply_matrix(factor, own) for own in np.split(x, factor.each_gate, axis=-1)], axis=-1)
    return apply_matrix(factor, x)


def apply_matrix(factor: Dense, x: Array) -> Array:
    values = factor.values.astype(np.float64)
    if factor.scales is None:
        return x @ values.T
    levels, row_scales = round_activations(x, INT16_INPUT_LIMIT if factor.precision == "int16" else INT8_LIMIT)
    return levels @ values.T * row_scales * factor.scales


def apply_map(linear_map: LinearMap, x: Array) -> Array:
    """(..., inputs) to (..., outputs). A table changes no result, so it plays no part."""
    for factor in linear_map.factors:
        x = apply_factor(factor, x)
    return x


def apply_affine(affine: Affine, x: Array) -> Array:
    bias = 0 if affine.bias is None else affine.bias
    if affine.groups > 1:
        each = (np.split(apply_map(affine.map, rows), affine.groups, -1) for rows in np.split(x, affine.groups, -1))
        return np.concatenate([outputs[group] for group, outputs in enumerate(each)], -1) + bias
    x = x[..., affine.places]
    exact = apply_map(affine.map, x) + bias
    if affine.preview is None:
        return exact
    rough = apply_map(affine.preview.map, x) + bias
    places = np.argsort(-rough, axis=-1, kind="stable").argsort(axis=-1)  # of equal outputs, the first comes first
    return np.where((places < affine.preview.exact) & ~np.isnan(rough), exact, rough)


def apply_recurrent(cell: Cell, h: Array, memory: Array) -> Array:
    if cell.dynamic is None:
        return apply_map(cell.recurrent, h) + cell.bias_pair[1]
    for factor in cell.recurrent.factors[:-1]:
        h = apply_factor(factor, h)
    upper, lower = (apply_matrix(plane, h) for plane in cell.dynamic.planes())
    return upper + np.where(wide_outputs(cell.dynamic.detector, memory, cell.hidden), lower, 0)


def step(cell: Cell, x: Array, state: list[Array], memory: Array) -> list[Array]:
    sums = apply_map(cell.input, x) + cell.bias
    if cell.gate is not None:
        sums = apply_map(cell.gate, np.maximum(sums + apply_recurrent(cell, state[0], memory), 0)) + cell.gate_bias

    def recurrent(h: Array) -> Array:
        return apply_recurrent(cell, h, memory) if cell.gate is None else np.zeros_like(sums)

    h, *rest = cell.kind.update(cell.effective_variant, sums, recurrent, *state)
    return [h if cell.projection is None else apply_map(cell.projection, h), *rest]


def run(network: Network, x: Array, state: StateLike | None = None, mask: Array | None = None) -> tuple[Array, State]:
    """Runs (steps, batch, inputs). Where `mask` (steps, batch) is false, the state is kept and the output is zero,
    unless the network repeats it."""
    steps, batch, _ = x.shape
    start = State.join([[np.zeros(shape) for shape in network.state_shapes(batch)] if state is None else state])
    arrays = [each.astype(np.float64) for each in start.arrays]
    live = np.ones((steps, batch, 1), bool) if mask is None else mask[..., None].astype(bool)
    memory = np.zeros(memory_shape(*arrays[-1].shape), np.float32) if start.detector is None else start.detector
    index = 0
    for layer in network.layers:
        outputs, padded = [], []
        for cell in layer:
            in_h = cell.places if cell.projection is None else np.arange(cell.outputs)
            places = (in_h, cell.places)[: len(arrays)]
            own = [each[index][:, at] for each, at in zip(arrays, places, strict=True)]
            y = np.zeros((steps, batch, cell.state_widths[0]))
            on_masked = np.zeros_like(own[0])
            for t in reversed(range(steps)) if cell.reverse else range(steps):
                new = step(cell, np.where(live[t], x[t], 0), own, memory[index])
                if cell.dynamic is not None:
                    memory[index] = np.where(
                        live[t, :, None], watch(cell.dynamic.detector, memory[index], new[1]), memory[index]
                    )
                own = [np.where(live[t], *pair) for pair in zip(new, own, strict=True)]
                y[t][:, in_h] = np.where(live[t], new[0], on_masked)
                if network.repeats_output:
                    on_masked = y[t][:, in_h]
            for each, at, last in zip(arrays, places, own, strict=True) if steps else ():
                each[index] = 0  # for the units that a narrowed cell lacks
                each[index][:, at] = last
            outputs.append(y[..., in_h])
            padded.append(y)
            index += 1
        x = np.concatenate(outputs, axis=-1)
    for each in arrays if steps else ():
        each[index:] = 0  # the spare layers'
    y, end = np.concatenate(padded, axis=-1), State.of(*arrays)
    if any(cell.dynamic for _, cell in network.cells()):
        end.detector = memory
    return y[::-1] if network.processing_order else y, end
