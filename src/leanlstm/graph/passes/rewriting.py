"""Copies a graph node by node, so that a pass need only say which nodes it replaces."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, TypeAlias

from leanlstm.graph.builder import GraphBuilder
from leanlstm.graph.structure import Block, Graph, Node
from leanlstm.graph.values import real_outputs

Rule: TypeAlias = Callable[[GraphBuilder, Node, "Copier"], Sequence[int] | None]
"""Adds what stands for a node and gives its outputs, or else None."""


class Copier:
    """Calling it gives the copy of an earlier value."""

    def __init__(self, g: GraphBuilder, rule: Rule, copies: dict[int | None, Any]) -> None:
        self.copies, self._g, self._rule = copies, g, rule

    def __call__(self, value: int | None) -> Any:
        return self.copies[value]

    def nodes(self, nodes: Iterable[Node]) -> None:
        for node in nodes:
            self._g.label = node.label
            self.copies.update(zip(node.outputs, self._rule(self._g, node, self) or self._plain(node), strict=True))

    def block(self, block: Block, *arguments: int) -> list[int]:
        self.copies.update(zip(block.arguments, arguments, strict=True))
        self.nodes(block.nodes)
        return list(map(self, block.results))

    def _plain(self, node: Node) -> Sequence[int]:
        g, copy = self._g, node._replace(inputs=tuple(map(self, node.inputs)))
        bodies = [partial(self.block, each) for each in node.branches]
        if bodies:
            return g.branch(self(node.inputs[0]), *bodies) if node.op == "if" else g.add_nesting(copy, *bodies)
        return g.add_node(copy, real_outputs(node.op, list(map(g.is_real, copy.inputs)), len(node.outputs)))


def rewritten(graph: Graph, rule: Rule) -> Graph:
    """What no output needs any more is left out."""
    g = GraphBuilder(graph.inputs)
    g.parts = dict(graph.parts)
    copies: dict[int | None, Any] = {None: None, **{value: value for value in range(len(graph.inputs))}}
    copies |= {value: g.constant(array) for value, array in graph.constants.items()}
    return g.finish(graph.outputs, Copier(g, rule, copies).block(graph.body))
