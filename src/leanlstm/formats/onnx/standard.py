"""Graphs of standard operators alone: from one that holds nodes of ours, or from a network."""

from collections.abc import Mapping

import numpy as np
from onnx import ModelProto, helper, numpy_helper

from leanlstm.core import Network, Part
from leanlstm.formats.onnx.builder import IR_VERSION, OPSET, Builder, float_value
from leanlstm.formats.onnx.graphs import drop_unused, padded, splice, walk
from leanlstm.formats.onnx.layers import side_by_side, write_network
from leanlstm.formats.onnx.session import Session
from leanlstm.runtime.onnx_slot import DOMAIN


def restore(session: Session) -> Session:
    """A session in which ONNX Runtime runs every node."""
    return Session(graph_of_session(session), threads=session.threads, options=session.options)


def graph_of_session(session: Session) -> ModelProto:
    model = ModelProto.FromString(session.graph)
    _standardise(model, session.parts)
    return model


def graph_of_network(network: Network) -> ModelProto:
    """h0 and any c0 have initializers of zeros, which make them optional."""
    graph, shapes = Builder("lstm"), dict(zip(network.kind.state, network.state_shapes(1), strict=True))
    one = graph.integers([1])
    rows = graph.join([one, graph.pick(graph.add("Shape", "x"), [1], 0), one], 0)
    y, *state = write_network(graph, network, "x", "", *(graph.add("Expand", f"{name}0", rows) for name in shapes))
    for value, name in zip([side_by_side(graph, y, len(network.layers[-1])), *state], ["y", *shapes], strict=True):
        graph.give(value, name)
    inputs = [float_value("x", ["steps", "batch", network.inputs])]
    outputs = [float_value("y", ["steps", "batch", network.outputs])]
    for name, (cells, _, width) in shapes.items():
        inputs.append(float_value(f"{name}0", [cells, None, width]))
        outputs.append(float_value(name, [cells, "batch", width]))
        graph.constants.append(numpy_helper.from_array(np.zeros(shapes[name], np.float32), f"{name}0"))
    return helper.make_model(
        helper.make_graph(graph.nodes, "lstm", inputs, outputs, graph.constants),
        opset_imports=[helper.make_opsetid("", OPSET)],
        ir_version=IR_VERSION,
        producer_name="leanlstm",
    )


def _standardise(model: ModelProto, parts: Mapping[str, Part]) -> None:
    """`parts` go by the names of the nodes."""
    if model.ir_version < 4:  # until then, every initializer had to be an input too
        weights = {each.name for each in model.graph.initializer}
        for each in [each for each in model.graph.input if each.name in weights]:
            model.graph.input.remove(each)
        model.ir_version = 4
    for placed in [each for each in walk(model.graph) if each.node.domain == DOMAIN]:
        node, part = placed.node, parts[placed.node.name]
        graph = Builder(f"leanlstm/{node.name}")
        assert isinstance(part, Network)
        values = write_network(graph, part, *padded(node.input, 4)[: 2 + len(part.kind.state)])
        for value, name in zip(values, node.output, strict=False):  # a kind without a c leaves one unused
            graph.give(value, name)
        splice(placed.graph, node, graph.nodes, ())
        placed.graph.node.remove(node)
        placed.graph.initializer.extend(graph.constants)
    for each in [each for each in model.opset_import if each.domain == DOMAIN]:
        model.opset_import.remove(each)
    drop_unused(model.graph)
