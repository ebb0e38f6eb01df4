"""Follows a recurrent layer's units, or an embedding's columns, along a graph's edges to the layers that read them.

Each value that they reach gets an array of its shape in one call, with the number of the unit at each place, or -1.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from leanlstm.core.arrays import Array
from leanlstm.core.network import networks_in
from leanlstm.graph import reference
from leanlstm.graph.shapes import ELEMENTWISE
from leanlstm.graph.structure import Graph, Node
from leanlstm.graph.values import MOVING, is_zero, values_of

ALONG_AXES = ("sum", "mean", "largest", "softmax", "running_sum")

Readers = dict[str, list[int]]
"""For each part that reads some units, the inputs at which they begin."""


class UnitsShowError(ValueError):
    """Something that is no linear or recurrent layer may tell one unit from another."""


class UnitsReturnedError(UnitsShowError):
    """They are among the outputs, which leaves no doubt."""


class Edges:
    """`call` has the graph's values in one call. Each method raises `UnitsShowError` where it loses track."""

    def __init__(self, graph: Graph, call: Mapping[int, Array]) -> None:
        self._graph, self._call, self._values = graph, call, values_of(graph)
        self._networks = networks_in(graph.parts)

    def readers(self, name: str, layer: int, *, through_state: bool = True) -> Readers:
        """Of that layer of a network."""
        network, sources = self._networks[name], dict[Node, list[Array]]()
        count, width = len(network.layers[layer]), network.layers[layer][0].width
        first, is_last = sum(map(len, network.layers[:layer])), layer == len(network.layers) - 1
        for node in self._graph.body.walk():
            if node.part == name:
                if node not in self._graph.body.nodes or not all(is_zero(self._values, x) for x in node.inputs[2:4]):
                    raise UnitsShowError
                y, *state = sources[node] = [np.full(self._call[each].shape, -1) for each in node.outputs]
                y[...] = np.arange(count * width) if is_last else -1
                for each in state[: len(network.kind.state) * through_state]:
                    each[first : first + count] = np.arange(count * width).reshape(count, 1, width)
        if (readers := self._followed(sources, count * width)) and not is_last:
            raise UnitsShowError
        return readers

    def reads_only_outputs(self, name: str, readers: Readers) -> bool:
        """Whether those readers of a network's last layer get nothing from its state."""
        return self.readers(name, len(self._networks[name].layers) - 1, through_state=False) == readers

    def feeds_only(self, embedding: str, name: str) -> bool:
        """Whether that network alone reads the rows that the node with that label looks up, and reads nothing else."""
        lookups = [node for node in self._graph.body.walk() if node.op == "gather" and node.label == embedding]
        if len(lookups) != 1 or lookups[0] not in self._graph.body.nodes:
            raise UnitsShowError
        shape = self._call[lookups[0].outputs[0]].shape
        return self._followed({lookups[0]: [np.broadcast_to(np.arange(shape[-1]), shape)]}, shape[-1]) == {name: [0]}

    def _followed(self, sources: Mapping[Node, list[Array]], count: int) -> Readers:
        """`sources` are the nodes that make those `count` units, each with the arrays of its outputs."""
        graph, call, units, readers = self._graph, self._call, dict[int, Array](), Readers()
        for node in graph.body.nodes:
            given = [None if each is None else units.get(each) for each in node.inputs]
            if node.op in ("shape", "size") or node.reads.isdisjoint(units):
                made = sources.get(node, [])
            elif node in sources or node.branches:
                raise UnitsShowError
            elif node.part is not None:
                is_shared = sum(each.part == node.part for each in graph.body.walk()) > 1
                is_grouped = getattr(graph.parts[node.part], "groups", 1) > 1
                if given[0] is None or any(each is not None for each in given[1:]) or is_shared or is_grouped:
                    raise UnitsShowError
                taps = call[node.inputs[1] or 0].reshape(-1, 3)[:, 0].prod() if node.op == "convolve" else 1
                readers[node.part], made = _offsets(np.tile(given[0], taps), count), []
            else:
                inputs = [None if each is None else call[each] for each in node.inputs]
                made = _passed(node, given, inputs, call[node.outputs[0]])
            units |= {value: each for value, each in zip(node.outputs, made, strict=False) if (each >= 0).any()}
        if units.keys() & set(graph.body.results):
            raise UnitsReturnedError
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
