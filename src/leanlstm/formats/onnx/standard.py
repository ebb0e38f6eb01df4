"""Graphs of standard operators alone: from one that holds nodes of ours, or from a network."""

import numpy as np
import onnx_ir as ir

from leanlstm.core import Network
from leanlstm.formats.onnx.builder import Builder, float_value, new_model
from leanlstm.formats.onnx.graphs import drop_unused, fed, own_nodes
from leanlstm.formats.onnx.layers import replace_node, side_by_side, write_network
from leanlstm.formats.onnx.session import Session
from leanlstm.runtime.onnx_slot import DOMAIN


def restore(session: Session) -> Session:
    """A session in which ONNX Runtime runs every node."""
    return Session(graph_of_session(session), threads=session.threads, options=session.options)


def graph_of_session(session: Session) -> ir.Model:
    model, parts = session.read_graph(), session.parts
    if model.ir_version < 4:  # until then, every initializer had to be an input too
        model.ir_version, model.graph.inputs[:] = 4, fed(model.graph)
    for node in own_nodes(model):
        replace_node(node, parts[str(node.name)])
    model.opset_imports.pop(DOMAIN, None)
    drop_unused(model)
    return model


def graph_of_network(network: Network) -> ir.Model:
    graph, ((x, *first), outputs) = Builder("lstm"), ends_of(network)
    rows = graph.join([graph.integers([1]), graph.pick(graph.add("Shape", x), [1], 0), graph.integers([1])], 0)
    y, *state = write_network(graph, network, x, None, *(graph.add("Expand", each, rows) for each in first))
    outputs = list(map(graph.give, [side_by_side(graph, y, len(network.layers[-1])), *state], outputs))
    return with_zero_state(graph.graph("lstm", [x, *first], outputs), network)


def ends_of(network: Network) -> tuple[list[ir.Value], list[ir.Value]]:
    """The inputs x, h0 and any c0, and the outputs y, h and any c."""
    inputs = [float_value("x", ["steps", "batch", network.inputs])]
    outputs = [float_value("y", ["steps", "batch", network.outputs])]
    for name, (cells, _, width) in zip(network.kind.state, network.state_shapes(1), strict=True):
        inputs.append(float_value(f"{name}0", [cells, None, width]))
        outputs.append(float_value(name, [cells, "batch", width]))
    return inputs, outputs


def with_zero_state(graph: ir.Graph, network: Network) -> ir.Model:
    """The initializers make those inputs optional."""
    for value, shape in zip(graph.inputs[1:], network.state_shapes(1), strict=True):
        value.const_value = ir.Tensor(np.zeros(shape, np.float32))
        graph.register_initializer(value)
    return new_model(graph)
