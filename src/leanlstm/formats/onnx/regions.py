"""Cuts out of a graph the regions that the engine can run, and puts one node in the place of each."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from graphlib import TopologicalSorter
from typing import TypeAlias

from onnx import ModelProto, NodeProto, TensorProto, ValueInfoProto, helper

from leanlstm.core import Part
from leanlstm.formats.onnx.graphs import alone, copied, described, drop_unused, reads, walk
from leanlstm.formats.onnx.importer import Importer
from leanlstm.formats.onnx.translations import DTYPES
from leanlstm.runtime.onnx_slot import DOMAIN

Region: TypeAlias = tuple[int, ...]
"""The places of some nodes in the outermost graph."""

WITH_WEIGHTS = ("MatMul", "Gemm", "Conv", "ConvTranspose", "Einsum")


class Cutter:
    """`model` has our operator for each recurrent node, and `parts` has their networks.

    Attributes:
        obstacles: see `Importer.obstacles`.
        variable_nodes: those that are not constant, by their places.
        frozen: the inputs that have an initializer, and that a region takes for constants.
    """

    def __init__(self, model: ModelProto, parts: Mapping[str, Part]) -> None:
        self._model, graph = model, model.graph
        tensors = {name: each.type.tensor_type for name, each in described(model).items()}
        self._types = {name: each.elem_type for name, each in tensors.items()}
        own = [
            node for node in graph.node if node.domain == DOMAIN
        ]  # the graph describes only the outputs that it reads
        self._types |= {name: TensorProto.FLOAT for node in own for name in node.output}
        self.obstacles = Importer(model, parts, strict=False).obstacles(self._types)
        # A caller may feed another value for an initializer that is also an input. A layer's weights are packed.
        weights = {name for each in walk(graph) if each.is_standard(*WITH_WEIGHTS) for name in each.node.input[1:]}
        overridable = {each.name for each in graph.input if model.ir_version >= 4}
        fed, self.frozen = overridable - weights, overridable & weights & {each.name for each in graph.initializer}
        self._constants = [each for each in graph.initializer if each.name not in fed]
        self._variable = {each.name for each in graph.input} - {each.name for each in self._constants}
        self.variable_nodes: dict[int, NodeProto] = {}
        for place, node in enumerate(graph.node):
            if place in self.obstacles or reads(node) & self._variable:
                self.variable_nodes[place] = node
                self._variable.update(filter(None, node.output))

    def regions(self) -> list[Region]:
        """The largest that hold a layer. No path leaves one and comes back, so each can be a single node."""
        stages: dict[str, int] = defaultdict(int)  # odd for the engine's, and even for the host's
        members: dict[int, list[int]] = defaultdict(list)
        for place, node in self.variable_nodes.items():
            ours = self.obstacles.get(place) is None and self._has_known_types(node)
            stage = max((stages[name] for name in reads(node)), default=0)
            stage += stage % 2 != ours
            stages.update(dict.fromkeys(filter(None, node.output), stage))
            members[stage].append(place)
        found = [tuple(places) for stage, places in members.items() if stage % 2]
        return [each for each in found if any(_is_a_layer(self.variable_nodes[place]) for place in each)]

    def cut_out(self, region: Region) -> ModelProto:
        """A model of that region alone."""
        graph, inside = self._model.graph, set(region)
        own = [self.variable_nodes[place] for place in region]
        made = [name for node in own for name in node.output if name]
        taken = sorted(set().union(*map(reads, own)) & self._variable - set(made))
        wanted = {each.name for each in graph.output}.union(
            *(reads(n) for p, n in self.variable_nodes.items() if p not in inside)
        )
        nodes = [node for place, node in enumerate(graph.node) if place in inside or place not in self.variable_nodes]
        given = [name for name in made if name in wanted]
        cut = helper.make_graph(nodes, "region", self._values(taken), self._values(given), self._constants)
        drop_unused(cut)
        return alone(self._model, cut)

    def _values(self, names: Iterable[str]) -> list[ValueInfoProto]:
        return [helper.make_tensor_value_info(name, self._types.get(name, 0), None) for name in names]

    def _has_known_types(self, node: NodeProto) -> bool:
        names = [name for name in (*node.input, *node.output) if name in self._variable]
        return all(self._types.get(name) in DTYPES for name in names)


def with_nodes(model: ModelProto, replacements: Sequence[tuple[Region, ModelProto, NodeProto]]) -> ModelProto:
    """A copy in which each region, which was cut out as that model, is that node. The node gets its values here."""
    result = copied(model)
    graph, gone = result.graph, {place for region, _, _ in replacements for place in region}
    nodes = [node for place, node in enumerate(model.graph.node) if place not in gone]
    for _, cut, node in replacements:
        node.input.extend(each.name for each in cut.graph.input)
        node.output.extend(each.name for each in cut.graph.output)
        nodes.append(node)
    del graph.node[:]
    graph.node.extend(_in_order(nodes))
    if all(each.domain != DOMAIN for each in result.opset_import):
        result.opset_import.append(helper.make_opsetid(DOMAIN, 1))
    drop_unused(graph)
    known = {each.name for each in (*graph.value_info, *graph.output)}  # ONNX Runtime cannot infer the nodes' types
    graph.value_info.extend(each for _, cut, _ in replacements for each in cut.graph.output if each.name not in known)
    return result


def _in_order(nodes: Sequence[NodeProto]) -> list[NodeProto]:
    makers = {name: place for place, node in enumerate(nodes) for name in node.output if name}
    earlier = {place: {makers[name] for name in reads(node) if name in makers} for place, node in enumerate(nodes)}
    return [nodes[place] for place in TopologicalSorter(earlier).static_order()]


def _is_a_layer(node: NodeProto) -> bool:
    inner = helper.make_graph([node], "", [], [])
    return any(each.node.domain == DOMAIN or each.is_standard(*WITH_WEIGHTS) for each in walk(inner))
