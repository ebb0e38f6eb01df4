"""Writes ONNX in which the engine's part is the operator library's "Model", each node with its weights inside."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from leanlstm.calls.sessions import ModelSession, Runnable
from leanlstm.core import Network, Part, State
from leanlstm.core.files import sealed
from leanlstm.core.format.atomic import PathLike, write_atomically
from leanlstm.formats.onnx.builder import Builder, Input, new_model
from leanlstm.formats.onnx.export import check_file, trials_with
from leanlstm.formats.onnx.exported import with_record
from leanlstm.formats.onnx.graphs import around, cut, fed, own_nodes, set_inputs
from leanlstm.formats.onnx.importer import import_graph, port_of
from leanlstm.formats.onnx.regions import Cutter, with_nodes
from leanlstm.formats.onnx.session import Session
from leanlstm.formats.onnx.standard import ends_of, with_zero_state
from leanlstm.formats.onnx.writer import Layer, declared, standard_layer
from leanlstm.graph import Graph, Port
from leanlstm.graph.builder import GraphBuilder
from leanlstm.runtime import PackedGraph, model_file
from leanlstm.runtime.model import PackedModel
from leanlstm.runtime.onnx_slot import DOMAIN, MODEL

FLOAT, INT32 = ir.DataType.FLOAT, ir.DataType.INT32
LENGTHS = 1  # the one input of a recurrent node that is no float


def export_with_operator(source: Session | PackedModel | Network, path: PathLike, sample: Any) -> None:
    """`sample` is as for the standard export."""
    original: Runnable
    if isinstance(source, Session):
        original, model = source, operator_graph(source)
    elif isinstance(source, PackedModel):
        whole = around(_node(source._engine.graph), map(declared, source.inputs), map(declared, source.outputs))
        original, model = ModelSession(source), _on_threads(new_model(whole), source.threads)
    else:
        original, model, sample = _of_network(source, sample)
    model = with_record(model, getattr(source, "_record", None))
    write_atomically(path, check_file(model, trials_with(original, sample), getattr(source, "options", None)))


def operator_graph(session: Session) -> ir.Model:
    """One node for all of a whole session, and otherwise one for each region and for each other recurrent node."""
    model, parts = session.read_graph(), session.parts
    if session.engine is not None:
        whole = around(_node(session.engine.graph), fed(model.graph), model.graph.outputs)
        return _on_threads(new_model(whole, metadata_props=model.metadata_props), session.threads)
    if regions := session.placement.regions:
        cuts = map(Cutter(model, parts).cut_out, regions)
        nodes = [_node(slot.engine.graph, f"leanlstm/region_{at}") for at, slot in enumerate(session.region_slots)]
        model = with_nodes(model, zip(cuts, nodes, strict=True))
    return _on_threads(_with_weights_inside(model, parts), session.threads)


def _on_threads(model: ir.Model, threads: int) -> ir.Model:
    for node in own_nodes(model) if threads > 1 else ():
        node.attributes.add(ir.AttrInt64("threads", threads))
    return model


def _with_weights_inside(model: ir.Model, parts: Mapping[str, Part]) -> ir.Model:
    """Changes `model`, whose other nodes of our domain are a session's, and returns it."""
    for node in [each for each in own_nodes(model) if each.op_type != MODEL]:
        types = {each: INT32 if at == LENGTHS else FLOAT for at, each in enumerate(node.inputs) if each}
        alone = cut(model, ir.GraphView([*types], node.outputs, nodes=[node]), [*types.values(), *[FLOAT] * 3])
        node.op_type = MODEL
        node.attributes.add(_sealed(import_graph(alone, parts)))
        set_inputs(node, [*types])
    return model


def operators_for(names: Collection[str]) -> Layer:
    """Writes each of those parts as a node of ours, and any other in standard operators."""

    def layer(builder: Builder, name: str, part: Part, inputs: Sequence[Input]) -> list[ir.Value]:
        if name not in names:
            return standard_layer(builder, name, part, inputs)
        given = {at: each for at, each in enumerate(inputs) if each}
        g = GraphBuilder([Port(f"input_{at}", "int64" if at == LENGTHS else "float32", None) for at in given])
        g.parts[name], values = part, [[*given].index(at) if at in given else None for at in range(len(inputs))]
        op, count = ("recurrent", 3) if isinstance(part, Network) else ("linear", 1)
        ports = [Port(builder.name("output"), "float32", None) for _ in range(count)]
        weights, outputs = _sealed(g.finish(ports, g.add_layer(op, name, values, count))), list(map(declared, ports))
        builder.nodes.append(ir.Node(DOMAIN, MODEL, given.values(), [weights], outputs=outputs, name=ports[0].name))
        return outputs

    return layer


class _Binary(bytes):
    """onnx_ir encodes a string attribute as text, and logs a warning for plain bytes."""

    def encode(self, _: str) -> bytes:
        return bytes(self)


def _sealed(graph: Graph) -> ir.Attr:
    return ir.Attr("model", ir.AttributeType.STRING, _Binary(sealed(model_file.to_archive(graph, {}))))


def _node(graph: Graph, name: str = "leanlstm") -> ir.Node:
    return ir.Node(DOMAIN, MODEL, [], [_sealed(graph)], name=name)


def _of_network(network: Network, sample: Any) -> tuple[Runnable, ir.Model, Any]:
    """With the inputs and outputs of the standard export. Returns the sample as feeds, too."""
    inputs, outputs = ends_of(network)
    g, first = GraphBuilder(list(map(port_of, inputs))), inputs[1:]
    g.parts["network"] = network
    rows = g("concatenate", g.constant(0), [1], g("slice", g("shape", 0), [1], [2], None, None), [1])
    h, c = [*(g("expand", 1 + at, rows) for at in range(len(first))), None][:2]
    results = g.add_layer("recurrent", "network", [0, None, h, c, None], 3)
    graph = g.finish(list(map(port_of, outputs)), results[: len(outputs)])
    if sample is not None:
        x, state = sample if isinstance(sample, tuple) else (sample, None)
        zeros = [np.zeros(shape, np.float32) for shape in network.state_shapes(1)]
        arrays = zeros if state is None else State.join([state]).arrays
        sample = {each.name: array for each, array in zip(inputs, (x, *arrays), strict=False)}
    model = with_zero_state(around(_node(graph), inputs, outputs), network)
    return ModelSession(PackedModel(PackedGraph.of(graph))), model, sample
