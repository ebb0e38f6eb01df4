"""Cuts out of a graph the regions that the engine can run, and puts one node in the place of each."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import TypeAlias

import onnx_ir as ir

from leanlstm.core import Part
from leanlstm.formats.onnx.graphs import copied, cut, drop_unused, is_standard, nested, reads, set_inputs
from leanlstm.formats.onnx.importer import Importer
from leanlstm.formats.onnx.protos import described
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

    def __init__(self, model: ir.Model, parts: Mapping[str, Part]) -> None:
        self._model, graph = model, model.graph
        self._types = {name: each.dtype for name, each in described(model).items()}
        self.obstacles = Importer(model, parts, strict=False).obstacles(self._types)
        # A caller may feed another value for an initializer that is also an input. A layer's weights are packed.
        weights = {each for node in graph.all_nodes() if is_standard(node, *WITH_WEIGHTS) for each in node.inputs[1:]}
        overridable = set(graph.inputs if model.ir_version >= 4 else ())
        self._constants = [each for each in graph.initializers.values() if each in weights or each not in overridable]
        self.frozen = {each.name for each in self._constants if each in overridable}
        self._variable = set(graph.inputs).difference(self._constants)
        self.variable_nodes: dict[int, ir.Node] = {}
        for place, node in enumerate(graph):
            if place in self.obstacles or reads(node) & self._variable:
                self.variable_nodes[place] = node
                self._variable.update(each for each in node.outputs if each.name)

    def regions(self) -> list[Region]:
        """The largest that hold a layer. No path leaves one and comes back, so each can be a single node."""
        stages: dict[ir.Value, int] = defaultdict(int)  # odd for the engine's, and even for the host's
        members: dict[int, list[int]] = defaultdict(list)
        for place, node in self.variable_nodes.items():
            ours = self.obstacles.get(place) is None and self._has_known_types(node)
            stage = max((stages[each] for each in reads(node)), default=0)
            stage += stage % 2 != ours
            stages.update(dict.fromkeys(node.outputs, stage))
            members[stage].append(place)
        found = [tuple(places) for stage, places in members.items() if stage % 2]
        return [each for each in found if any(_is_a_layer(self.variable_nodes[place]) for place in each)]

    def cut_out(self, region: Region) -> ir.Model:
        """A model of that region alone."""
        graph, own = self._model.graph, [self.variable_nodes[place] for place in region]
        others = set(self.variable_nodes.values()).difference(own)
        made = [each for node in own for each in node.outputs]
        taken = sorted(set().union(*map(reads, own)) & self._variable - set(made), key=lambda each: str(each.name))
        wanted = set(graph.outputs).union(*map(reads, others))
        given, nodes = [each for each in made if each in wanted], [node for node in graph if node not in others]
        view = ir.GraphView(taken, given, nodes=nodes, initializers=self._constants, name="region")
        drop_unused(model := cut(self._model, view, [self._types.get(each.name) for each in (*taken, *given)]))
        return model

    def _has_known_types(self, node: ir.Node) -> bool:
        values = self._variable.intersection((*node.inputs, *node.outputs))
        return all(self._types.get(each.name) in DTYPES for each in values)


def with_nodes(model: ir.Model, replacements: Iterable[tuple[ir.Model, ir.Node]]) -> ir.Model:
    """A copy in which each region that was cut out as such a model is that node. The node gets its values here."""
    graph = (result := copied(model)).graph
    values = ir.convenience.create_value_mapping(graph, include_subgraphs=False)
    for alone, node in replacements:
        set_inputs(node, [values[str(each.name)] for each in alone.graph.inputs])
        node.resize_outputs(len(alone.graph.outputs))
        old = [values[str(each.name)] for each in alone.graph.outputs]
        ir.convenience.replace_nodes_and_values(graph, graph[-1], (), [node], old, node.outputs)
        for value, declared in zip(node.outputs, alone.graph.outputs, strict=True):
            values[str(value.name)], value.type = value, declared.type  # ONNX Runtime cannot infer it
    graph.opset_imports[DOMAIN] = 1
    graph.sort()
    drop_unused(result)
    return result


def _is_a_layer(node: ir.Node) -> bool:
    return any(each.domain == DOMAIN or is_standard(each, *WITH_WEIGHTS) for each in nested(node))
