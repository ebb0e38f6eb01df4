"""Leaves in a loop only what recurs. All else is done before or after it, for all steps at once.

Values that do not depend on each other both ways, such as the states of stacked cells, each get a loop of their own.
"""

from collections.abc import Mapping
from contextlib import suppress

from leanlstm.graph.batching import SHAPE_READERS, batched, repeated
from leanlstm.graph.builder import GraphBuilder
from leanlstm.graph.loops import Loop
from leanlstm.graph.passes.rewriting import Copier, rewritten
from leanlstm.graph.structure import Graph, Node
from leanlstm.graph.values import Value, values_of


def lift_from_loops(graph: Graph) -> Graph:
    values = values_of(graph)
    return rewritten(
        graph,
        lambda g, node, copy: Lifter(g, Loop(node, values), copy, values).outputs() if node.op == "scan" else None,
    )


class Lifter:
    def __init__(self, g: GraphBuilder, loop: Loop, copy: Copier, values: Mapping[int, Value]) -> None:
        self._g, self._loop, self._copy, self._values = g, loop, copy, values
        self._steps, self._waiting, self._carried = copy(loop.steps), list(loop.nodes), list(loop.firsts)
        self._sequences = {each: copy(sequence) for each, sequence in loop.sequences.items()}
        self._inside = loop.own - set(loop.sequences)  # what is not yet known outside
        self._lasts: dict[int, int] = {}

    def outputs(self) -> list[int]:
        while True:
            self._waiting = [node for node in self._waiting if not self._lift(node)]
            if not self._waiting and not self._carried:
                break
            self._add_scan(self._next_group())
        rows = self._loop.rows.values()
        lasts = [self._lasts[each] for each in self._loop.firsts]
        return lasts + list(map(self._as_sequence, rows))

    def _as_sequence(self, value: int) -> int:
        if value in self._sequences:
            return self._sequences[value]
        return repeated(self._g, self._copy(value), self._steps)

    def _lift(self, node: Node) -> bool:
        g, copy = self._g, self._copy
        g.label = node.label
        if node.op in SHAPE_READERS and node.inputs[0] in self._loop.firsts:
            copy.copies[node.outputs[0]] = g(node.op, copy(self._loop.firsts[node.inputs[0]]))
        elif node.reads & self._inside:
            return False
        elif node.reads.isdisjoint(self._sequences):
            copy.nodes([node])
        elif not self._lift_for_all_steps(node):
            return False
        self._inside -= set(node.outputs)
        return True

    def _lift_for_all_steps(self, node: Node) -> bool:
        if node.branches or not (node.op in ("gather", *SHAPE_READERS) or all(map(self._is_small, node.outputs))):
            return False
        has_axis = [each in self._sequences for each in node.inputs]
        inputs = tuple(self._sequences[each] if each in self._sequences else self._copy(each) for each in node.inputs)
        with suppress(ValueError, TypeError):
            made = zip(node.outputs, batched(self._g, node._replace(inputs=inputs), has_axis, self._steps), strict=True)
            (self._copy.copies if node.op in SHAPE_READERS else self._sequences).update(made)
            return True
        return False

    def _is_small(self, value: int) -> bool:
        """Rows of features. Anything larger, such as the scores of attention, is not kept for all steps."""
        shape = self._values[value].shape
        return shape is not None and sum(size != 1 for size in shape) <= 2

    def _next_group(self) -> set[int]:
        """The values of the next loop: one recurrence with its masking, or else all that are left."""
        known = self._loop.own - self._inside
        groups = [self._loop.ancestors([each], known) for each in self._carried]
        group = min(groups, key=lambda found: len(found.intersection(self._carried)), default=self._inside)
        for value in sorted(self._inside - group):
            more = self._loop.ancestors([value], known) - group
            if all(self._masks(self._loop.nexts.get(each, each)) for each in more):
                group = group | more
        read = set[int]().union(*(node.reads for node in self._waiting if group.isdisjoint(node.outputs)))
        read.update(self._loop.nexts[each] for each in self._carried if each not in group)
        return group if all(map(self._is_small, read & group)) else set(self._inside)

    def _masks(self, value: int | None) -> bool:
        """Such work stays with its cell, since a recurrent layer does it too."""
        if (node := self._values[value or 0].producer) is None:
            return False
        if node.op in ("add", "require"):
            return all(map(self._masks, node.inputs[: 1 + (node.op == "add")]))
        return node.op in ("multiply", "where") and any(self._values[each or 0].is_flag for each in node.inputs)

    def _add_scan(self, group: set[int]) -> None:
        """It gives every value for all steps, and those that nothing reads are left out later."""
        loop, copy, sequences = self._loop, self._copy, dict(self._sequences)
        nodes = [node for node in self._waiting if group.intersection(node.outputs)]
        carried = [each for each in self._carried if each in group]
        sizes = self._sizes_among(nodes) if group < self._inside else set[int]()
        rows = [each for each in (*carried, *(each for node in nodes for each in node.outputs)) if each not in sizes]

        def body(*arguments: int) -> list[int]:
            copy.copies.update(zip([*carried, *sequences], arguments, strict=True))
            copy.nodes(nodes)
            return list(map(copy, [*map(loop.nexts.get, carried), *rows]))

        self._g.label = loop.node.label
        made = self._g.scan(self._steps, [copy(loop.firsts[each]) for each in carried], [*sequences.values()], body)
        self._lasts.update(zip(carried, made, strict=False))
        self._sequences.update(zip(rows, made[len(carried) :], strict=True))
        self._inside -= set(rows)
        self._waiting = [node for node in self._waiting if node.outputs[0] in self._inside]
        self._carried = [each for each in self._carried if each not in group]

    def _sizes_among(self, nodes: list[Node]) -> set[int]:
        """What follows from shapes alone. A plan must know it, so it is worked out again, and not handed on."""
        found: set[int] = set()
        for node in nodes:
            changing = node.reads.intersection(self._sequences) | (node.reads & self._inside)
            if node.op in SHAPE_READERS or changing <= found:
                found.update(node.outputs)
        return found
