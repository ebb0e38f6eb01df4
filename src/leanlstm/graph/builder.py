"""Puts a graph together, folds what is constant, and leaves out what no output needs."""

from collections.abc import Callable, Sequence
from itertools import count
from typing import Any

from leanlstm.core.arrays import Array
from leanlstm.core.maps.linear_map import Affine
from leanlstm.core.network import Part
from leanlstm.graph import reference
from leanlstm.graph.shapes import Size
from leanlstm.graph.structure import Block, Graph, Node, Port
from leanlstm.graph.values import Value, outputs_of, real_outputs, value_of_input

SMALL = 4096  # values; folding may make a constant this large, or else as large as its inputs together


class GraphBuilder:
    """`label` goes to the nodes that are added next. `last_affine` names the part of the latest `add_affine`."""

    def __init__(self, inputs: Sequence[Port]) -> None:
        self.label = ""
        self.last_affine: str | None = None
        self.constants: dict[int, Array] = {}
        self.parts: dict[str, Part] = {}
        self._inputs, self._values = tuple(inputs), count(len(inputs))
        self._known = dict(enumerate(map(value_of_input, inputs)))
        self._affines: dict[object, str] = {}
        self._nodes: list[Node] = []
        self._small: dict[object, int] = {}

    def is_real(self, value: int | None) -> bool:
        return value is not None and self._known[value].is_real

    def shape(self, value: int) -> tuple[Size, ...]:
        if (shape := self._known[value].shape) is None:
            raise ValueError("the number of its input's axes must be known beforehand")
        return shape

    def rank(self, value: int) -> int:
        return len(self.shape(value))

    def constant(self, values: Any) -> int:
        array = reference.held(values)
        key = (array.dtype, array.shape, array.tobytes()) if array.size <= SMALL else object()
        if key not in self._small:
            self._small[key] = value = next(self._values)
            self.constants[value], self._known[value] = array, Value(array.dtype.kind == "f", array.shape, None, array)
        return self._small[key]

    def like(self, value: int, number: float) -> int:
        """A scalar of that value's type."""
        return self.constant(float(number) if self.is_real(value) else int(number))

    def __call__(self, op: str, *inputs: Any) -> int:
        """Adds an operator. An int is a value; an input that is a float, a list or an array becomes a constant."""
        values = [each if each is None or type(each) is int else self.constant(each) for each in inputs]
        return self.add_several(op, values, 1)[0]

    def add_several(self, op: str, inputs: Sequence[int | None], outputs: int) -> list[int]:
        if op not in ("count_to", *reference.OVER_WINDOWS) and all(
            value is None or value in self.constants for value in inputs
        ):
            given = [None if value is None else self.constants[value] for value in inputs]
            found = reference.apply(op, given, outputs)
            if found[0].size <= max(SMALL, sum(each.size for each in given if each is not None)):
                return list(map(self.constant, found))
        reals = real_outputs(op, list(map(self.is_real, inputs)), outputs)
        return self.add_node(Node(op, tuple(inputs), (), self.label), reals)

    def add_node(self, node: Node, reals: Sequence[bool]) -> list[int]:
        """Gives it an output for each of `reals`, which says whether that is float32."""
        made = [self.unknown(real=real) for real in reals]
        self._nodes.append(node := node._replace(outputs=tuple(made)))
        for value, inferred in zip(made, outputs_of(node, self._known, self.parts), strict=True):
            self._known[value].shape = inferred.shape
        return made

    def require(self, x: int, checked: int, reason: str, shown: int | None = None) -> int:
        """x, in a call where none of `checked` is negative. `shown`, or else the negative number, ends the reason."""
        if checked in self.constants and (self.constants[checked] >= 0).all():
            return x
        return self.add_node(Node("require", (x, checked, shown), (), reason), [self.is_real(x)])[0]

    def add_layer(self, op: str, name: str, inputs: Sequence[int | None], outputs: int) -> list[int]:
        """`name` is one of `parts`."""
        return self.add_node(Node(op, tuple(inputs), (), name, name), [True] * outputs)

    def add_affine(self, name: str, part: Affine, x: int, *geometry: int) -> int:
        """A convolution if there is a `geometry`. Calls with like weights, as in an unrolled decoder, share a part."""
        matrix = part.map.dense()
        key = (matrix.shape, matrix.tobytes(), None if part.bias is None else part.bias.tobytes(), part.groups)
        if key not in self._affines:
            names = (f"{name}_{index}" if index else name for index in count())
            self._affines[key] = name = next(each for each in names if each not in self.parts)
            self.parts[name] = part
        self.last_affine = self._affines[key]
        return self.add_layer("convolve" if geometry else "linear", self.last_affine, [x, *geometry], 1)[0]

    def branch(self, condition: int, then: Callable[[], list[int]], otherwise: Callable[[], list[int]]) -> list[int]:
        """Each function adds its nodes, and returns its results."""
        if condition in self.constants:
            return then() if self.constants[condition].item() else otherwise()
        outer, label, blocks = self._nodes, self.label, []
        for build in (then, otherwise):
            self._nodes = []
            results = tuple(build())
            blocks.append(Block(tuple(self._nodes), results))
        self._nodes, node = outer, Node("if", (condition,), (), label, None, tuple(blocks))
        return self.add_node(node, list(map(self.is_real, blocks[0].results)))

    def finish(self, outputs: Sequence[Port], results: Sequence[int]) -> Graph:
        needed: set[int | None] = set()
        body = _needed(Block(tuple(self._nodes), tuple(results)), needed)
        constants = {value: array for value, array in self.constants.items() if value in needed}
        parts = {node.part: self.parts[node.part] for node in body.walk() if node.part is not None}
        return Graph(self._inputs, tuple(outputs), constants, body, parts)

    def unknown(self, *, real: bool) -> int:
        """A new value, for a node to make."""
        self._known[value := next(self._values)] = Value(real, None)
        return value


def _needed(block: Block, needed: set[int | None]) -> Block:
    """Adds the values that it reads to `needed`."""
    needed.update(block.results)
    kept = []
    for node in reversed(block.nodes):
        if needed.intersection(node.outputs):
            needed.update(node.inputs)
            kept.append(node._replace(branches=tuple(_needed(each, needed) for each in node.branches)))
    return Block(tuple(kept[::-1]), block.results)
