"""Writes ONNX in which the engine's part is the operator library's "Model", each node with its weights inside."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, ValueInfoProto, helper, numpy_helper

from leanlstm.calls.sessions import ModelSession, Runnable
from leanlstm.core import Network, Part, State
from leanlstm.core.files import sealed
from leanlstm.core.format.atomic import PathLike, write_atomically
from leanlstm.formats.onnx.builder import IR_VERSION, OPSET, Builder, float_value
from leanlstm.formats.onnx.export import check_file, trials_with
from leanlstm.formats.onnx.graphs import alone, walk
from leanlstm.formats.onnx.importer import import_graph
from leanlstm.formats.onnx.regions import Cutter, with_nodes
from leanlstm.formats.onnx.session import Session
from leanlstm.formats.onnx.writer import Layer, declared, standard_layer
from leanlstm.graph import Graph, Port
from leanlstm.graph.builder import GraphBuilder
from leanlstm.runtime import PackedGraph, model_file
from leanlstm.runtime.model import PackedModel
from leanlstm.runtime.onnx_slot import DOMAIN, MODEL

LENGTHS = 1  # the one input of a recurrent node that is no float


def export_with_operator(source: Session | PackedModel | Network, path: PathLike, sample: Any) -> None:
    """`sample` is as for the standard export."""
    original: Runnable
    if isinstance(source, Session):
        original, model = source, operator_graph(source)
    elif isinstance(source, PackedModel):
        original, model = ModelSession(source), _on_threads(_one_node(source._engine.graph), source.threads)
    else:
        original, model, sample = _of_network(source, sample)
    write_atomically(path, check_file(model, trials_with(original, sample), getattr(source, "options", None)))


def operator_graph(session: Session) -> ModelProto:
    """One node for all of a whole session, and otherwise one for each region and for each other recurrent node."""
    model, parts = ModelProto.FromString(session.graph), session.parts
    if session.engine is not None:
        whole = _one_node(session.engine.graph)
        # The names of open sizes, and whatever the model's author noted.
        for ours, theirs in ((whole.graph.input, model.graph.input), (whole.graph.output, model.graph.output)):
            for value in ours:
                value.CopyFrom(next(each for each in theirs if each.name == value.name))
        whole.metadata_props.extend(model.metadata_props)
        return _on_threads(whole, session.threads)
    if regions := session.placement.regions:
        cuts = map(Cutter(model, parts).cut_out, regions)
        nodes = [_node(slot.engine.graph, f"leanlstm/region_{at}") for at, slot in enumerate(session.region_slots)]
        model = with_nodes(model, list(zip(regions, cuts, nodes, strict=True)))
    return _on_threads(with_weights_inside(model, parts), session.threads)


def _on_threads(model: ModelProto, threads: int) -> ModelProto:
    for node in [each.node for each in walk(model.graph) if each.node.domain == DOMAIN and threads > 1]:
        node.attribute.append(helper.make_attribute("threads", threads))
    return model


def with_weights_inside(model: ModelProto, parts: Mapping[str, Part]) -> ModelProto:
    """Changes `model`, whose other nodes of our domain are a session's, and returns it."""
    for placed in walk(model.graph):
        if (node := placed.node).domain != DOMAIN or node.op_type == MODEL:
            continue
        types = {name: TensorProto.INT32 if at == LENGTHS else TensorProto.FLOAT for at, name in enumerate(node.input)}
        inputs = [helper.make_tensor_value_info(name, kind, None) for name, kind in types.items() if name]
        outputs = [helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in node.output]
        graph = import_graph(alone(model, helper.make_graph([node], "node", inputs, outputs)), parts)
        node.CopyFrom(_node(graph, node.name, inputs, outputs))
        _declare(placed.graph, outputs)
    return model


def operators_for(names: Collection[str]) -> Layer:
    """Writes each of those parts as a node of ours, and any other in standard operators."""

    def layer(builder: Builder, name: str, part: Part, inputs: Sequence[str]) -> list[str]:
        if name not in names:
            return standard_layer(builder, name, part, inputs)
        given = [at for at, each in enumerate(inputs) if each]
        g = GraphBuilder([Port(inputs[at] + f"#{at}", "int64" if at == LENGTHS else "float32", None) for at in given])
        g.parts[name], values = part, [given.index(at) if at in given else None for at in range(len(inputs))]
        op, count = ("recurrent", 3) if isinstance(part, Network) else ("linear", 1)
        outputs = [float_value(builder.name("output")) for _ in range(count)]
        graph = g.finish([Port(each.name, "float32", None) for each in outputs], g.add_layer(op, name, values, count))
        builder.nodes.append(_node(graph, builder.name(MODEL), [float_value(inputs[at]) for at in given], outputs))
        return [each.name for each in outputs]

    return layer


def _declare(graph: GraphProto, values: Iterable[ValueInfoProto]) -> None:
    """ONNX Runtime cannot infer the types of the node's outputs."""
    known = {each.name for each in (*graph.value_info, *graph.output)}
    graph.value_info.extend(each for each in values if each.name not in known)


def _node(graph: Graph, name: str, inputs: Sequence[Any] = (), outputs: Sequence[Any] = ()) -> NodeProto:
    taken, given = ([each.name for each in values] for values in (inputs, outputs))
    return helper.make_node(MODEL, taken, given, name, domain=DOMAIN, model=sealed(model_file.to_archive(graph, {})))


def _one_node(graph: Graph) -> ModelProto:
    inputs, outputs = ([declared(port) for port in ports] for ports in (graph.inputs, graph.outputs))
    return helper.make_model(
        helper.make_graph([_node(graph, "leanlstm", inputs, outputs)], "leanlstm", inputs, outputs),
        opset_imports=[helper.make_opsetid("", OPSET), helper.make_opsetid(DOMAIN, 1)],
        ir_version=IR_VERSION,
        producer_name="leanlstm",
    )


def _of_network(network: Network, sample: Any) -> tuple[Runnable, ModelProto, Any]:
    """With the inputs and outputs of the standard export. Returns the sample as feeds, too."""
    shapes = dict(zip(network.kind.state, network.state_shapes(1), strict=True))
    states = [Port(name, "float32", (cells, None, width)) for name, (cells, _, width) in shapes.items()]
    first = [port._replace(name=f"{port.name}0") for port in states]
    g = GraphBuilder([Port("x", "float32", (None, None, network.inputs)), *first])
    g.parts["network"] = network
    rows = g("concatenate", g.constant(0), [1], g("slice", g("shape", 0), [1], [2], None, None), [1])
    h, c = [*(g("expand", 1 + at, rows) for at in range(len(first))), None][:2]
    results = g.add_layer("recurrent", "network", [0, None, h, c, None], 3)[: 1 + len(states)]
    graph = g.finish([Port("y", "float32", (None, None, network.outputs)), *states], results)
    model = _one_node(graph)
    zeros = {f"{name}0": np.zeros(shape, np.float32) for name, shape in shapes.items()}
    model.graph.initializer.extend(numpy_helper.from_array(array, name) for name, array in zeros.items())
    if sample is not None:
        x, state = sample if isinstance(sample, tuple) else (sample, None)
        sample = (
            {"x": x} | zeros | ({} if state is None else dict(zip(zeros, State.join([state]).arrays, strict=False)))
        )
    return ModelSession(PackedModel(PackedGraph.of(graph))), model, sample
