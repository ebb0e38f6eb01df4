"""Makes one network of recurrent layers that feed each other, which ONNX and Keras keep apart.

Only within a network can a layer be dropped, or read no more than the units that are left of the one below.
"""

from collections import Counter
from collections.abc import Collection
from contextlib import suppress
from dataclasses import replace

from leanlstm.core.network import Network, networks_in
from leanlstm.graph.builder import GraphBuilder
from leanlstm.graph.passes.rewriting import Copier, rewritten
from leanlstm.graph.passes.skip_round_trips import skip_round_trips
from leanlstm.graph.structure import Graph, Node
from leanlstm.graph.values import is_zero, values_of


def stack_layers(graph: Graph, apart: Collection[str] = ()) -> tuple[Graph, list[tuple[str, str]]]:
    """With each lower and upper network that were joined, in turn. The result has the lower one's name.

    Those in `apart` keep their own.
    """
    direct = skip_round_trips(graph)
    values, uses = values_of(direct), Counter(node.part for node in direct.body.walk())

    def is_alone(node: Node) -> bool:
        """Whether it starts from zeros, and nothing reads its last state."""
        if node.op != "recurrent" or uses[node.part] > 1 or any(values[each].users for each in node.outputs[1:]):
            return False
        return all(is_zero(values, each) for each in node.inputs[2:4])

    for upper in filter(is_alone, direct.body.nodes):
        lower = values[upper.inputs[0] or 0].producer
        if lower is not None and is_alone(lower) and upper.part not in apart:
            have_same_steps = lower.inputs[1::3] == upper.inputs[1::3]  # their lengths and masks
            with suppress(ValueError):
                if have_same_steps and lower.outputs[0] == upper.inputs[0]:
                    stacked, later = stack_layers(_joined(direct, lower, upper), apart)
                    return stacked, [(lower.part or "", upper.part or ""), *later]
    return graph, []


def _joined(graph: Graph, lower: Node, upper: Node) -> Graph:
    """Raises ValueError if they differ in kind, width or direction, or if something else reads the lower one."""
    name, networks = lower.part or "", networks_in(graph.parts)
    below, above = networks[name], networks[upper.part or ""]
    layers = (*below.layers, *above.layers)
    if len({tuple(cell.reverse for cell in layer) for layer in layers}) > 1 or below.outputs != _width(below):
        raise ValueError("they are not alike")
    network = Network(layers)

    def rule(g: GraphBuilder, node: Node, copy: Copier) -> list[int] | None:
        x, lengths, _, _, mask = lower.inputs
        inputs = [x, lengths, None, None, mask]
        return g.add_layer("recurrent", name, list(map(copy, inputs)), 3) if node is upper else None

    joined = rewritten(graph, rule)
    if sum(node.part == name for node in joined.body.walk()) > 1:
        raise ValueError("the lower one has another reader")
    return replace(joined, parts={**joined.parts, name: network})


def _width(network: Network) -> int:
    """Of its outputs, without the zeros of units that were removed."""
    return sum(cell.outputs for cell in network.layers[-1])
