"""Follows a recurrent layer's units along a graph's edges, to the layers that read them.

Each value that they reach gets an array of its shape in one call, with the number of the unit at each place, or -1.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from leanlstm.core import Network
from leanlstm.core.arrays import Array
from leanlstm.graph import reference
from leanlstm.graph.shapes import ELEMENTWISE
from leanlstm.graph.structure import Graph, Node
from leanlstm.graph.values import MOVING, is_zero, values_of

ALONG_AXES = ("sum", "mean", "largest", "softmax", "running_sum")


class UnitsShowError(ValueError):
    """Something tells one unit from another that is no linear or recurrent layer."""


def readers_of(graph: Graph, call: Mapping[int, Array], name: str, layer: int) -> dict[str, list[int]]:
    """For each part that reads that layer, the inputs at which its output begins. `call` has one call's values."""
    network, values = graph.parts[name], values_of(graph)
    assert isinstance(network, Network)
    units, readers = dict[int, Array](), dict[str, list[int]]()
    count, width = len(network.layers[layer]), network.layers[layer][0].width
    if sum(node.part == name for node in graph.body.nodes) < sum(node.part == name for node in graph.body.walk()):
        raise UnitsShowError
    for node in graph.body.nodes:
        given = [None if each is None else units.get(each) for each in node.inputs]
        if node.op in ("shape", "size") or (node.part != name and node.reads.isdisjoint(units)):
            continue
        if node.branches or (node.part is not None and any(each is not None for each in given[1:])):
            raise UnitsShowError
        if node.part == name:
            if given[0] is not None or not all(is_zero(values, each) for each in node.inputs[2:4]):
                raise UnitsShowError
            y, *state = made = [np.full(call[each].shape, -1) for each in node.outputs]
            first = sum(map(len, network.layers[:layer]))
            y[...] = np.arange(count * width) if layer == len(network.layers) - 1 else -1
            for each in state[: len(network.kind.state)]:
                each[first : first + count] = np.arange(count * width).reshape(count, 1, width)
        elif node.part is not None and given[0] is not None:
            taps = call[node.inputs[1] or 0].reshape(-1, 3)[:, 0].prod() if node.op == "convolve" else 1
            offsets, made = _offsets(np.tile(given[0], taps), count * width), []
            is_shared = sum(each.part == node.part for each in graph.body.walk()) > 1
            if is_shared or getattr(graph.parts[node.part], "groups", 1) > 1 or layer < len(network.layers) - 1:
                raise UnitsShowError
            readers[node.part] = offsets
        else:
            made = _passed(
                node, given, [None if each is None else call[each] for each in node.inputs], call[node.outputs[0]]
            )
        units |= {value: each for value, each in zip(node.outputs, made, strict=False) if (each >= 0).any()}
    if units.keys() & set(graph.body.results):
        raise UnitsShowError
    return readers


def _passed(node: Node, units: Sequence[Any], inputs: Sequence[Any], output: Array) -> list[Array]:
    """Those of its outputs, if it only moves them, or does the same to each."""
    op, own = node.op, [each for each in units if each is not None]
    if op == "concatenate" or (op in (*MOVING, "split") and len(own) == 1 and units[0] is not None):
        moved = range(1, len(inputs)) if op == "concatenate" else [0]
        given = [
            x if at not in moved else np.full(x.shape, -1) if units[at] is None else units[at]
            for at, x in enumerate(inputs)
        ]
        return reference.apply(op, given, len(node.outputs))
    if op in ALONG_AXES or op == "hold" or (op == "matmul" and units[0] is None):
        axes = [-2] if op == "matmul" else [0] if op == "hold" else None if inputs[1] is None else inputs[1].ravel()
        least, most = (each(own[0], None if axes is None else tuple(axes), keepdims=True) for each in (np.min, np.max))
        if np.array_equal(least, most):
            return [np.broadcast_to(least, output.shape)]
    elif op in ELEMENTWISE:
        first, *others = (np.broadcast_to(each, output.shape) for each in own)
        varying = [axis for axis in range(-first.ndim, 0) if np.ptp(first, axis).any()]
        plain = [x for x, each in zip(inputs, units, strict=True) if each is None]
        if all(np.array_equal(first, each) for each in others) and all(
            x.ndim < -axis or x.shape[axis] == 1 for x in plain for axis in varying
        ):
            return [first]
    raise UnitsShowError


def _offsets(units: Array, count: int) -> list[int]:
    """Where they begin among the features, if each row has them whole and in the same places."""
    rows = units.reshape(-1, units.shape[-1])
    offsets = np.flatnonzero(rows[0] == 0).tolist()
    is_whole = all(np.array_equal(rows[0, at : at + count], np.arange(count)) for at in offsets)
    if not is_whole or (rows != rows[0]).any() or (rows[0] >= 0).sum() != count * len(offsets):
        raise UnitsShowError
    return offsets
