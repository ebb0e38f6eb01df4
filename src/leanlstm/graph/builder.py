"""Puts a graph together, folds what is constant, and leaves out what no output needs."""

from collections.abc import Callable, Sequence
from itertools import count
from typing import Any

from leanlstm.core.arrays import Array
from leanlstm.core.network import Part
from leanlstm.graph import reference
from leanlstm.graph.structure import Block, Graph, Node, Port
from leanlstm.graph.values import real_outputs

SMALL = 4096  # values; folding may make a constant this large, or else as large as its inputs together


class GraphBuilder:
    """`label` goes to the nodes that are added next."""

    def __init__(self, inputs: Sequence[Port]) -> None:
        self.label = ""
        self.constants: dict[int, Array] = {}
        self.parts: dict[str, Part] = {}
        self._inputs, self._values = tuple(inputs), count(len(inputs))
        self._real = {value for value, port in enumerate(inputs) if port.dtype == "float32"}
        self._nodes: list[Node] = []
        self._small: dict[object, int] = {}

    def is_real(self, value: int) -> bool:
        return value in self._real

    def constant(self, values: Any) -> int:
        array = reference.held(values)
        key = (array.dtype, array.shape, array.tobytes()) if array.size <= SMALL else object()
        if key not in self._small:
            self._small[key] = self.unknown(real=array.dtype.kind == "f")
            self.constants[self._small[key]] = array
        return self._small[key]

    def like(self, value: int, number: float) -> int:
        """A scalar of that value's type."""
        return self.constant(float(number) if self.is_real(value) else int(number))

    def __call__(self, op: str, *inputs: Any) -> int:
        """Adds an operator. An int is a value; an input that is a float, a list or an array becomes a constant."""
        values = [each if each is None or type(each) is int else self.constant(each) for each in inputs]
        return self.add_several(op, values, 1)[0]

    def add_several(self, op: str, inputs: Sequence[int | None], outputs: int) -> list[int]:
        if op != "count_to" and all(value is None or value in self.constants for value in inputs):
            given = [None if value is None else self.constants[value] for value in inputs]
            found = reference.apply(op, given, outputs)
            if found[0].size <= max(SMALL, sum(each.size for each in given if each is not None)):
                return list(map(self.constant, found))
        reals = real_outputs(op, [value in self._real for value in inputs], outputs)
        return self.add_node(Node(op, tuple(inputs), (), self.label), reals)

    def add_node(self, node: Node, reals: Sequence[bool]) -> list[int]:
        """Gives it an output for each of `reals`, which says whether that is float32."""
        made = [self.unknown(real=real) for real in reals]
        self._nodes.append(node._replace(outputs=tuple(made)))
        return made

    def require(self, x: int, checked: int, reason: str, shown: int | None = None) -> int:
        """x, in a call where none of `checked` is negative. `shown`, or else the negative number, ends the reason."""
        if checked in self.constants and (self.constants[checked] >= 0).all():
            return x
        return self.add_node(Node("require", (x, checked, shown), (), reason), [self.is_real(x)])[0]

    def add_layer(self, op: str, name: str, inputs: Sequence[int | None], outputs: int) -> list[int]:
        """`name` is one of `parts`."""
        return self.add_node(Node(op, tuple(inputs), (), name, name), [True] * outputs)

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
        value = next(self._values)
        if real:
            self._real.add(value)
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
