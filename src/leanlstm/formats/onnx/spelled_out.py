"""Finds LSTM and GRU cells that are written as products and gates, and puts a standard node in the place of each."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cache, partial
from typing import NamedTuple

import numpy as np
from onnx import ModelProto, NodeProto, TensorProto, helper, numpy_helper

from leanlstm.core.arrays import Array
from leanlstm.formats.onnx.builder import Builder
from leanlstm.formats.onnx.constants import evaluate
from leanlstm.formats.onnx.graphs import (
    STANDARD_DOMAINS,
    Placed,
    attributes,
    drop_unused,
    fixed_sizes,
    opset_of,
    padded,
    splice,
    walk,
)

LEAST_OPSET = 8  # the first with Expand
MOST_DEPTH = 8  # of the nodes between a product and its gate
FAR = 64  # nodes that a value comes from; more tell nothing further


class Sums(NamedTuple):
    """A matrix times each of some values of two axes, and a bias."""

    matrices: dict[str, Array]
    bias: Array

    def rows(self, chosen: slice) -> "Sums":
        return Sums({name: matrix[chosen] for name, matrix in self.matrices.items()}, self.bias[chosen])


class SpelledCell(NamedTuple):
    """`gates` are in the standard's order. The standard node goes where the first of the `replaced` nodes is."""

    placed: Placed
    operator: str
    gates: Sequence[Sums]
    x: str
    state: tuple[str, ...]
    replaced: tuple[NodeProto, ...]
    recurrent_bias: Array


def find_cells(model: ModelProto) -> list[SpelledCell]:
    sizes = cache(partial(fixed_sizes, model))
    cells: dict[int, SpelledCell] = {}
    for placed in walk(model.graph) if opset_of(model) >= LEAST_OPSET else ():
        with suppress(ValueError, TypeError, LookupError):  # a damaged node is for ONNX Runtime to name
            matcher = Matcher(model, placed, sizes)
            if cell := next(matcher.lstm(), None) or next(matcher.gru(), None):
                cells.setdefault(id(cell.replaced[0]), cell)
    return list(cells.values())


def fuse(model: ModelProto, cells: Sequence[SpelledCell]) -> None:
    for cell in cells:
        first, hidden = cell.replaced[0], len(cell.gates[0].bias)
        graph = Builder(f"leanlstm/{first.output[0]}")
        input, recurrent = (np.vstack([each.matrices[name] for each in cell.gates]) for name in (cell.x, cell.state[0]))
        bias = np.concatenate([*(each.bias for each in cell.gates), cell.recurrent_bias])
        # The state may be one row that all of a batch share.
        batch = graph.add("Mul", graph.add("Shape", cell.x), graph.integers([1, 0]))
        state = [graph.add("Expand", name, graph.add("Add", batch, graph.integers([0, hidden]))) for name in cell.state]
        x, *given = (
            graph.add("Reshape", name, graph.integers([1, -1, width]))
            for name, width in [(cell.x, input.shape[1]), *((name, hidden) for name in state)]
        )
        weights = [graph.floats(each[None]) for each in (input, recurrent, bias)]
        options = {"hidden_size": hidden} | ({"linear_before_reset": 1} if cell.operator == "GRU" else {})
        _, *last = graph.add_several(cell.operator, 1 + len(state), x, *weights, "", *given, **options)
        graph.nodes[-1].name = first.name or first.output[0]
        shape = graph.add("Shape", state[-1])
        for value, node in zip(last[::-1], cell.replaced, strict=True):
            graph.nodes.append(helper.make_node("Reshape", [value, shape], node.output, graph.name("Reshape")))
        splice(cell.placed.graph, first, graph.nodes, ())
        for node in cell.replaced:
            cell.placed.graph.node.remove(node)
        cell.placed.graph.initializer.extend(graph.constants)
    drop_unused(model.graph)


class Matcher:
    """Tries to read one node as the last of a cell. `sizes()` gives those that are known of each value."""

    def __init__(self, model: ModelProto, placed: Placed, sizes: Callable[[], Mapping[str, list[int]]]) -> None:
        self._model, self._placed, self._sizes = model, placed, sizes

    def lstm(self) -> Iterator[SpelledCell]:
        """h = output * tanh(c), with c = forget * the old c + input * candidate."""
        last = self._placed.node
        for output, squashed in self._pairs(last.output[0], "Mul"):
            if not (tanh := self._maker(squashed, "Tanh")):
                continue
            for kept, added in self._pairs(tanh.input[0], "Add"):
                for input, candidate in self._pairs(added, "Mul"):
                    for forget, c in self._pairs(kept, "Mul"):
                        gates = self._gates([input, output, forget], candidate)
                        if gates and (sources := self._x_and_h(gates)):
                            replaced, zeros = (self._made_here(tanh.input[0]), last), np.zeros(4 * len(gates[0].bias))
                            yield SpelledCell(self._placed, "LSTM", gates, sources[0], (sources[1], c), replaced, zeros)

    def gru(self) -> Iterator[SpelledCell]:
        """h = update * the old h + (1 - update) * tanh(sums of x + reset * sums of the old h)."""
        last = self._placed.node
        for update, h, candidate in self._blends(last.output[0]):
            tanh = self._maker(candidate, "Tanh")
            for direct, gated in self._pairs(tanh.input[0], "Add") if tanh else ():
                for reset, inner in self._pairs(gated, "Mul"):
                    gates, of_x, of_h = self._gates([update, reset]), self._sums(direct), self._sums(inner)
                    if not (gates and of_x and of_h and [*of_h.matrices] == [h] and len(of_x.matrices) == 1):
                        continue
                    gates.append(Sums(of_x.matrices | of_h.matrices, of_x.bias))
                    if self._x_and_h(gates) and of_h.matrices[h].shape == (len(of_x.bias),) * 2:
                        bias = np.concatenate([np.zeros(2 * len(of_h.bias)), of_h.bias])
                        yield SpelledCell(self._placed, "GRU", gates, min(of_x.matrices), (h,), (last,), bias)

    def _blends(self, name: str) -> Iterator[tuple[str, str, str]]:
        """Each z, a and b for which it is (a - b) * z + b, or z * a + (1 - z) * b."""
        for product, rest in self._pairs(name, "Add"):
            for z, other in self._pairs(product, "Mul"):
                if (difference := self._maker(other, "Sub")) and difference.input[1] == rest:
                    yield z, difference.input[0], rest
                for weight, b in self._pairs(rest, "Mul"):
                    if (less := self._maker(weight, "Sub")) and less.input[1] == z:
                        one = self._constant(less.input[0])
                        if one is not None and one.ndim < 3 and one.ravel().tolist() == [1]:
                            yield z, other, b

    def _gates(self, sigmoids: Sequence[str], *tanhs: str) -> list[Sums]:
        """The sums behind each of them, or none."""
        makers = [self._maker(each, "Sigmoid") for each in sigmoids] + [self._maker(each, "Tanh") for each in tanhs]
        gates = [sums for node in makers if node and (sums := self._sums(node.input[0]))] if all(makers) else []
        return gates if len(gates) == len(makers) else []

    def _x_and_h(self, gates: Sequence[Sums]) -> tuple[str, str] | None:
        """Either of two that are as wide as the cell would do as h. A state has less of a history, or comes later."""
        shapes = [{name: matrix.shape for name, matrix in each.matrices.items()} for each in gates]
        square = [name for name, (rows, columns) in shapes[0].items() if rows == columns]
        if len(shapes[0]) != 2 or not square or any(each != shapes[0] for each in shapes):
            return None
        places = {each.name: place for place, each in enumerate(self._model.graph.input)}
        h = min(square, key=lambda name: (self._history(name), -places.get(name, 0)))
        return next(name for name in shapes[0] if name != h), h

    def _history(self, name: str) -> int:
        names = [name]
        for each in names:
            if len(names) < FAR and isinstance(node := self._placed.scope.get(each), NodeProto):
                names += node.input
        return len(names)

    def _sums(self, name: str, depth: int = 0) -> Sums | None:
        node = self._maker(name, "Gemm", "MatMul", "Add", "Split", "Slice")
        if node is None or depth > MOST_DEPTH:
            return None
        if node.op_type in ("Gemm", "MatMul"):
            return self._product(node)
        if node.op_type == "Add":
            first, second = (self._sums(each, depth + 1) for each in node.input)
            if not (first and second):
                sums, other = (first, node.input[1]) if first else (second, node.input[0])
                return sums and self._with_bias(sums, other, 1.0)
            if first.matrices.keys() & second.matrices.keys() or first.bias.shape != second.bias.shape:
                return None
            return Sums(first.matrices | second.matrices, first.bias + second.bias)
        sums = self._sums(node.input[0], depth + 1)
        chosen = sums and self._piece(node, name, len(sums.bias))
        return sums.rows(chosen) if sums and chosen else None

    def _product(self, node: NodeProto) -> Sums | None:
        (x, weights, bias), given = padded(node.input, 3), attributes(node)
        matrix = self._constant(weights)
        if matrix is None or matrix.ndim != 2 or matrix.dtype != np.float32 or given.get("transA"):
            return None
        if node.op_type == "MatMul" and len(self._sizes().get(x, ())) != 2:
            return None
        matrix = given.get("alpha", 1.0) * (matrix if given.get("transB") else matrix.T)
        sums = Sums({x: matrix}, np.zeros(len(matrix), np.float32))
        return self._with_bias(sums, bias, given.get("beta", 1.0)) if bias else sums

    def _with_bias(self, sums: Sums, name: str, scale: float) -> Sums | None:
        bias = self._constant(name)
        fits = bias is not None and bias.shape in (sums.bias.shape, (1, *sums.bias.shape))
        return sums._replace(bias=sums.bias + scale * np.ravel(bias)) if fits and bias is not None else None

    def _piece(self, node: NodeProto, name: str, count: int) -> slice | None:
        """Which of `count` sums a Split or a Slice gives under that name."""
        given = attributes(node)
        keys = ["split"] if node.op_type == "Split" else ["starts", "ends", "axes", "steps"]
        for key, value in zip(keys, node.input[1:], strict=False):
            if value:
                if (known := self._constant(value)) is None:
                    return None
                given[key] = known.tolist()
        if node.op_type == "Slice":
            plain = given.get("axes") in ([1], [-1]) and given.get("steps", [1]) == [1]
            return slice(*given["starts"], *given["ends"]) if plain else None
        sizes, at = given.get("split", [count // len(node.output)] * len(node.output)), [*node.output].index(name)
        return (
            slice(sum(sizes[:at]), sum(sizes[: at + 1]))
            if given.get("axis") in (1, -1) and sum(sizes) == count
            else None
        )

    def _constant(self, name: str) -> Array | None:
        if isinstance(source := self._placed.scope.get(name), TensorProto):
            return numpy_helper.to_array(source)
        try:
            return evaluate(self._model, self._placed.scope, [name])[0][0]
        except ValueError:
            return None

    def _made_here(self, name: str) -> NodeProto:
        node = self._placed.scope[name]
        if not (isinstance(node, NodeProto) and any(each is node for each in self._placed.graph.node)):
            raise ValueError("the cell lies in two graphs")
        return node

    def _maker(self, name: str, *operators: str) -> NodeProto | None:
        node = self._placed.scope.get(name)
        fits = isinstance(node, NodeProto) and node.domain in STANDARD_DOMAINS and node.op_type in operators
        return node if fits and isinstance(node, NodeProto) else None

    def _pairs(self, name: str, operator: str) -> list[tuple[str, str]]:
        """The inputs of the node that makes it, in both orders, if that is such an operator."""
        node = self._maker(name, operator)
        return [(node.input[0], node.input[1]), (node.input[1], node.input[0])] if node else []
