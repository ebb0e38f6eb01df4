"""What depends on what in a loop."""

from collections.abc import Container, Iterable, Mapping

from leanlstm.graph.structure import Node
from leanlstm.graph.values import Value, carried_by


class Loop:
    """
    Attributes:
        firsts, nexts, lasts: for the argument of each carried value, the values that it comes from and goes to.
        sequences: for each other argument, what it is a row of.
        rows: for each further output, the body's result.
        own: all that the body makes or takes.
    """

    def __init__(self, node: Node, values: Mapping[int, Value]) -> None:
        (body,), count = node.branches, carried_by(node, values)
        given, carried = [each or 0 for each in node.inputs[1 + (node.op == "scan") :]], body.arguments[:count]
        self.node, self.nodes, self.steps = node, body.nodes, node.inputs[0] or 0
        self.firsts, self.nexts, self.lasts = (
            dict(zip(carried, each, strict=False)) for each in (given, body.results, node.outputs)
        )
        self.sequences = dict(zip(body.arguments[count:], given[count:], strict=True))
        self.rows = dict(zip(node.outputs[count:], body.results[count:], strict=True))
        self._sources = {value: each.reads for each in body.nodes for value in each.outputs}
        self._sources |= {argument: {result} for argument, result in self.nexts.items()}
        self.own = {*self._sources, *self.sequences}

    def ancestors(self, values: Iterable[int], known: Container[int] = ()) -> set[int]:
        """Those of its own values that these depend on, in any earlier step too. It does not look into `known` ones."""
        found, waiting = set[int](), list(values)
        while waiting:
            if (value := waiting.pop()) in self.own and value not in found and value not in known:
                found.add(value)
                waiting += self._sources.get(value, ())
        return found
