"""Copies a graph node by node, so that a pass need only say which nodes it replaces."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeAlias

from leanlstm.graph.builder import GraphBuilder
from leanlstm.graph.structure import Block, Graph, Node
from leanlstm.graph.values import real_outputs

Rule: TypeAlias = Callable[[GraphBuilder, Node, Callable[[Any], Any]], Sequence[int] | None]
"""Adds what stands for a node and gives its outputs, or else None. The function gives the copy of an earlier value."""


def rewritten(graph: Graph, rule: Rule) -> Graph:
    """What no output needs any more is left out."""
    g = GraphBuilder(graph.inputs)
    g.parts = dict(graph.parts)
    copies: dict[int | None, Any] = {None: None, **{value: value for value in range(len(graph.inputs))}}
    copies |= {value: g.constant(array) for value, array in graph.constants.items()}

    def copied(node: Node) -> Sequence[int]:
        inputs = tuple(map(copies.__getitem__, node.inputs))
        if node.branches:
            return g.branch(inputs[0], *(partial(block, each) for each in node.branches))
        reals = real_outputs(node.op, list(map(g.is_real, inputs)), len(node.outputs))
        return g.add_node(node._replace(inputs=inputs), reals)

    def block(of: Block) -> list[int]:
        for node in of.nodes:
            g.label = node.label
            copies.update(zip(node.outputs, rule(g, node, copies.__getitem__) or copied(node), strict=True))
        return [copies[value] for value in of.results]

    return g.finish(graph.outputs, block(graph.body))
