"""Networks as standard nodes. States and outputs have their host's width, and the work is done at the cells' own."""

from collections.abc import Sequence
from dataclasses import fields
from functools import partial
from typing import Any

import numpy as np
import onnx_ir as ir
from onnx_ir import Value

from leanlstm.core import Cell, Network, Part
from leanlstm.core.arrays import Array
from leanlstm.core.variant import PEEPHOLES, Variant
from leanlstm.formats.onnx.builder import Builder, Input
from leanlstm.formats.onnx.nodes import DIRECTIONS, FROM_ONNX_PEEPHOLES, OPERATORS, Operator
from leanlstm.formats.onnx.products import matrices_of, multiply, padding_matrix
from leanlstm.formats.onnx.scanned import SPELLINGS, parameters_of, write_scan

HONOURED = {
    Network: {"layers", "repeats_output", "processing_order", "spare_layers"},
    Cell: {"input", "recurrent", "bias", "projection", "reverse", "gate", "gate_bias", "units", "variant"}
    | {"kind", "recurrent_bias", "fast_activations"},  # a file has the exact ones
    Variant: {"activations", "clip", "peepholes", "coupled"},
}


def write_network(graph: Builder, network: Network, x: Value, lengths: Input, *first: Input) -> list[Value]:
    """As a recurrent node, whose y is (steps, directions, batch, width). The state covers every layer."""
    _refuse_unknown_options(network)
    if lengths and network.repeats_output:  # without lengths no step is masked, so the option changes nothing
        raise ValueError("a network with repeats_output cannot take sequence_lens, past which ONNX puts out zeros")
    ends: list[list[Value]] = []
    done, stacked = 0, network.layers[1:] or network.spare_layers
    for layer in network.layers:
        if done:
            x = side_by_side(graph, x, len(network.layers[len(ends) - 1]))
        state = [graph.pick(half, np.arange(len(layer)) + done, 0) if half and stacked else half for half in first]
        x, *last = _write_layer(graph, layer, x, lengths, *state, pad=len(ends) == len(network.layers) - 1)
        ends.append(last)
        done += len(layer)
    if network.spare_layers:
        zeros = [graph.add("ConstantOfShape", graph.add("Shape", half)) for half in ends[-1]]
        ends += [zeros] * network.spare_layers
    if network.processing_order:
        last_step, before_the_first, axis, stride = (graph.integers([n]) for n in (-1, np.iinfo(np.int64).min, 0, -1))
        x = graph.add("Slice", x, last_step, before_the_first, axis, stride)
    return [x, *(graph.join(halves, 0) for halves in zip(*ends, strict=True))]


def replace_node(node: ir.Node, network: Part) -> None:
    """Puts standard nodes in the place of one of ours."""
    assert isinstance(network, Network)
    inputs: Any = node.inputs[: 2 + len(network.kind.state)]
    graph = Builder(f"leanlstm/{node.name}")
    graph.replace(node, node.outputs, write_network(graph, network, *inputs))


def side_by_side(graph: Builder, y: Value, directions: int) -> Value:
    """From a recurrent node's output to (steps, batch, directions x width)."""
    if directions == 1:
        return graph.add("Squeeze", y, graph.integers([1]))
    return graph.add("Reshape", graph.add("Transpose", y, perm=[0, 2, 1, 3]), graph.integers([0, 0, -1]))


def _refuse_unknown_options(network: Network) -> None:
    cells = [cell for _, cell in network.cells()]
    holders: list[Any] = [network, *cells, *(cell.variant for cell in cells if cell.variant is not None)]
    for holder in holders:
        for field in fields(holder):
            if field.name not in HONOURED[type(holder)] and getattr(holder, field.name) != field.default:
                raise ValueError(f"a network with {field.name}={getattr(holder, field.name)!r} has no form in ONNX")


def _write_layer(
    graph: Builder, layer: Sequence[Cell], x: Value, lengths: Input, *state: Input, pad: bool
) -> list[Value]:
    if _fit_one_node(layer):
        return _write_node(graph, layer, x, lengths, *state)
    ways = []
    for way, cell in enumerate(layer):
        own = [graph.pick(half, [way], 0) if half and layer[1:] else half for half in state]
        if cell.units is not None:
            own = [half and graph.pick(half, cell.places, 2) for half in own]
        y, *last = _write_cell(graph, cell, x, lengths, *own)
        if cell.units is not None:
            last = [_padded_state(graph, cell, half) for half in last]
            y = multiply(graph, y, [padding_matrix(cell.places, cell.width)]) if pad else y
        ways.append((y, *last))
    return [graph.join(values, int(index == 0)) for index, values in enumerate(zip(*ways, strict=True))]


def _padded_state(graph: Builder, cell: Cell, half: Value) -> Value:
    """Not by a product, which a quantiser would round, and the error be carried from call to call."""
    matrix = padding_matrix(cell.places, cell.width)
    return graph.add("Mul", graph.pick(half, matrix.argmax(1), 2), graph.floats(matrix.sum(1)))


def _fit_one_node(layer: Sequence[Cell]) -> bool:
    settings = {(cell.kind, cell.effective_variant.clip, cell.effective_variant.coupled) for cell in layer}
    return len(settings) == 1 and not any(
        cell.gate or cell.projection or cell.units or matrices_of(cell.input)[1:] for cell in layer
    )


def _write_cell(graph: Builder, cell: Cell, x: Value, lengths: Input, h: Input, *c: Input) -> list[Value]:
    # With a projection folded in, the node's state is h before its projection, which a given h does not tell.
    if cell.gate is not None or (cell.projection is not None and h):
        return write_scan(graph, cell, x, lengths, h, *c)
    y, h, *last = _write_node(graph, [cell], multiply(graph, x, matrices_of(cell.input)[:-1]), lengths, h, *c)
    if cell.projection is not None:
        y, h = (multiply(graph, value, matrices_of(cell.projection)) for value in (y, h))
    return [y, h, *last]


def _write_node(graph: Builder, cells: Sequence[Cell], x: Value, lengths: Input, *state: Input) -> list[Value]:
    """Of an input map in two factors, `x` has passed the first."""
    hidden, kind, variants = cells[0].hidden, cells[0].kind, [cell.effective_variant for cell in cells]
    operator = OPERATORS[kind.family]
    ordered = partial(kind.reordered, source=kind.gates, target=operator.gates)
    weights = [
        graph.floats([ordered(matrices_of(cell.input)[-1]) for cell in cells]),
        graph.floats([ordered(_recurrent_matrix(cell)) for cell in cells]),
        graph.floats([np.concatenate([ordered(bias) for bias in cell.bias_pair]) for cell in cells]),
    ]
    peepholes = None
    if any(each.peepholes is not None for each in variants):
        rows = [np.zeros((PEEPHOLES, hidden)) if each.peepholes is None else each.peepholes for each in variants]
        peepholes = graph.floats([each[np.argsort(FROM_ONNX_PEEPHOLES)].ravel() for each in rows])
    direction = next(name for name, ways in DIRECTIONS.items() if ways == [cell.reverse for cell in cells])
    options = {"hidden_size": hidden, "direction": direction, **_attributes(variants, operator)}
    if operator.switch:
        options[operator.switch] = operator.kinds.index(kind)
    return graph.add_several(kind.family, 1 + len(state), x, *weights, lengths, *state, peepholes, **options)


def _attributes(variants: list[Variant], operator: Operator) -> dict[str, Any]:
    found: dict[str, Any] = {"clip": variants[0].clip, "input_forget": int(variants[0].coupled)}
    if any(each.activations != operator.kinds[0].activations for each in variants):
        activations = [activation for each in variants for activation in each.activations]
        found["activations"] = [SPELLINGS[each.name] for each in activations]
        for key in ("alpha", "beta"):
            found[f"activation_{key}"] = [taken[key] for taken in map(parameters_of, activations) if key in taken]
    return {key: value for key, value in found.items() if value}


def _recurrent_matrix(cell: Cell) -> Array:
    matrix = cell.recurrent.dense()
    return matrix if cell.projection is None else matrix.astype(np.float64) @ cell.projection.dense()
