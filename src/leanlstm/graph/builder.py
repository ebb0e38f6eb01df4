"""Puts a graph together, folds what is constant, and leaves out what no output needs."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import count
from typing import Any, TypeAlias

from leanlstm.core.arrays import Array
from leanlstm.core.maps.linear_map import Affine
from leanlstm.core.network import Part
from leanlstm.graph import reference
from leanlstm.graph.shapes import Shape, Size
from leanlstm.graph.structure import LOOPS, Block, Graph, Node, Port
from leanlstm.graph.values import Value, arguments_of, carried_by, outputs_of, real_outputs, value_of_input

SMALL = 4096  # values; folding may make a constant this large, or else as large as its inputs together
Body: TypeAlias = Callable[..., Sequence[int]]


class GraphBuilder:
    """`label` goes to the nodes that are added next. `last_affine` names the part of the latest `add_affine`.

    `values` has what is known of each, but not its users. `next_state` has, for each input of `add_state`, what the
    next call is to get there.
    """

    def __init__(self, inputs: Sequence[Port]) -> None:
        self.label = ""
        self.last_affine: str | None = None
        self.constants: dict[int, Array] = {}
        self.parts: dict[str, Part] = {}
        self._inputs, self._numbers = tuple(inputs), count(len(inputs))
        self.values = dict(enumerate(map(value_of_input, inputs)))
        self.next_state: dict[int, int] = {}
        self._states: dict[int, Port] = {}
        self._affines: dict[object, str] = {}
        self._nodes: list[Node] = []
        self._small: dict[object, int] = {}

    def is_real(self, value: int | None) -> bool:
        return value is not None and self.values[value].is_real

    def shape(self, value: int) -> tuple[Size, ...]:
        if (shape := self.values[value].shape) is None:
            raise ValueError("the number of its input's axes must be known beforehand")
        return shape

    def rank(self, value: int) -> int:
        return len(self.shape(value))

    def constant(self, values: Any) -> int:
        array = reference.held(values)
        key = (array.dtype, array.shape, array.tobytes()) if array.size <= SMALL else object()
        if key not in self._small:
            self._small[key] = value = next(self._numbers)
            self.constants[value], self.values[value] = array, Value.of(array)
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
        for value, inferred in zip(made, outputs_of(node, self.values, self.parts), strict=True):
            self.values[value] = replace(inferred, is_real=self.is_real(value))
        return made

    def require(self, x: int, checked: int, reason: str, shown: int | None = None) -> int:
        """x, in a call where none of `checked` is negative. `shown`, or else the negative number, ends the reason."""
        if checked in self.constants and (self.constants[checked] >= 0).all():
            return x
        return self.add_node(Node("require", (x, checked, shown), (), reason), [self.is_real(x)])[0]

    def add_part(self, name: str, part: Part) -> str:
        """Under that name, with a number if it is taken."""
        names = (f"{name}_{index}" if index else name for index in count())
        self.parts[name := next(each for each in names if each not in self.parts)] = part
        return name

    def add_layer(self, op: str, name: str, inputs: Sequence[int | None], outputs: int) -> list[int]:
        """`name` is one of `parts`."""
        return self.add_node(Node(op, tuple(inputs), (), name, name), [True] * outputs)

    def add_affine(self, name: str, part: Affine, x: int, *geometry: int) -> int:
        """A convolution if there is a `geometry`. Calls with like weights, as in an unrolled decoder, share a part."""
        matrix = part.map.dense()
        key = (matrix.shape, matrix.tobytes(), None if part.bias is None else part.bias.tobytes(), part.groups)
        if key not in self._affines:
            self._affines[key] = self.add_part(name, part)
        self.last_affine = self._affines[key]
        return self.add_layer("convolve" if geometry else "linear", self.last_affine, [x, *geometry], 1)[0]

    def branch(self, condition: int, then: Callable[[], list[int]], otherwise: Callable[[], list[int]]) -> list[int]:
        """Each function adds its nodes, and returns its results."""
        if condition in self.constants:
            return then() if self.constants[condition].item() else otherwise()
        return self.add_nesting(Node("if", (condition,), (), self.label), then, otherwise)

    def scan(self, steps: int, firsts: Sequence[int], sequences: Sequence[int], body: Body) -> list[int]:
        """`body` gets the carried values and a row of each sequence. It gives the next ones, and any further rows."""
        inputs = (steps, self.constant(len(firsts)), *firsts, *sequences)
        return self.add_nesting(Node("scan", inputs, (), self.label), body)

    def repeat_while(self, most: int, firsts: Sequence[int], body: Body) -> list[int]:
        """`body` gets and gives the carried values, of which the first says whether to go on."""
        return self.add_nesting(Node("while", (most, *firsts), (), self.label), body)

    def add_nesting(self, node: Node, *bodies: Body) -> list[int]:
        """With a block for each function."""
        node = node._replace(branches=tuple(self._block(each, arguments_of(node, self.values)) for each in bodies))
        return self.add_node(node, list(map(self.is_real, node.branches[0].results)))

    def _block(self, body: Body, given: Sequence[Value]) -> Block:
        arguments = {next(self._numbers): each for each in given}
        self.values |= arguments
        outer, self._nodes = self._nodes, []
        try:
            results = tuple(body(*arguments))
            return Block(tuple(self._nodes), results, tuple(arguments))
        finally:
            self._nodes = outer

    def add_state(self, name: str, shape: tuple[int | None, ...], *, real: bool = True) -> int:
        """A further input, which a further output is to feed."""
        value = self.unknown(real=real, shape=shape)
        self._states[value] = Port(name, "float32" if real else "int64", shape)
        return value

    def new_name(self, name: str) -> str:
        """For a state: that one, with a number if an input has it."""
        taken = {port.name for port in (*self._inputs, *self._states.values())}
        return next(each for index in count() if (each := f"{name}_{index}" if index else name) not in taken)

    @property
    def state(self) -> dict[str, str]:
        """The input of `add_state` that each further output feeds."""
        return {f"{port.name}_out": port.name for port in self._states.values()}

    def finish(self, outputs: Sequence[Port], results: Sequence[int]) -> Graph:
        needed: set[int | None] = set()
        body = self._needed(
            Block(tuple(self._nodes), (*results, *map(self.next_state.__getitem__, self._states))), needed
        )
        constants = {value: array for value, array in self.constants.items() if value in needed}
        parts = {node.part: self.parts[node.part] for node in body.walk() if node.part is not None}
        fed = [port._replace(name=name) for name, port in zip(self.state, self._states.values(), strict=True)]
        graph = Graph((*self._inputs, *self._states.values()), (*outputs, *fed), constants, body, parts)
        order = dict.fromkeys([*range(len(self._inputs)), *self._states, *self.values])  # the inputs come first
        return graph.renumbered({value: at for at, value in enumerate(order)}) if fed else graph

    def unknown(self, *, real: bool, shape: Shape = None) -> int:
        """A new value, for a node to make."""
        self.values[value := next(self._numbers)] = Value(real, shape)
        return value

    def _needed(self, block: Block, needed: set[int | None]) -> Block:
        """Adds the values that it reads to `needed`."""
        needed.update(block.results)
        kept = []
        for node in reversed(block.nodes):
            if needed.intersection(node.outputs):
                node = self._pruned(node, needed) if node.op in LOOPS else node
                needed.update(node.inputs)
                kept.append(node._replace(branches=tuple(self._needed(each, needed) for each in node.branches)))
        return block._replace(nodes=tuple(kept[::-1]))

    def _pruned(self, loop: Node, needed: set[int | None]) -> Node:
        """Without the values that it carries, takes or gives in vain."""
        (body,), count = loop.branches, carried_by(loop, self.values)
        live = {at for at, value in enumerate(loop.outputs) if value in needed or (loop.op, at) == ("while", 0)}
        while True:
            read: set[int | None] = set()
            kept = self._needed(body._replace(results=tuple(body.results[at] for at in sorted(live))), read)
            taken = [at for at, value in enumerate(body.arguments) if value in read or (at < count and at in live)]
            if (carried := {at for at in taken if at < count}) <= live:
                break
            live |= carried
        given = loop.inputs[len(loop.inputs) - len(body.arguments) :]
        settings = loop.inputs[0], *[self.constant(len(carried))] * (loop.op == "scan")
        return loop._replace(
            inputs=(*settings, *(given[at] for at in taken)),
            outputs=tuple(loop.outputs[at] for at in sorted(live)),
            branches=(kept._replace(arguments=tuple(body.arguments[at] for at in taken)),),
        )
