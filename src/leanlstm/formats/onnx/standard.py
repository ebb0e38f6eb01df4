"""Graphs of standard operators alone: from one that holds nodes of ours, or from a network."""

from typing import Any

import numpy as np
import onnx_ir as ir

from leanlstm.core import Network
from leanlstm.formats.onnx.builder import Builder, float_value, new_model
from leanlstm.formats.onnx.graphs import drop_unused, own_nodes
from leanlstm.formats.onnx.layers import side_by_side, write_network
from leanlstm.formats.onnx.session import Session
from leanlstm.runtime.onnx_slot import DOMAIN


def restore(session: Session) -> Session:
    """A session in which ONNX Runtime runs every node."""
    return Session(graph_of_session(session), threads=session.threads, options=session.options)


def graph_of_session(session: Session) -> ir.Model:
    model, parts = session.read_graph(), session.parts
    if model.ir_version < 4:  # until then, every initializer had to be an input too
        model.ir_version, model.graph.inputs[:] = 4, [each for each in model.graph.inputs if not each.is_initializer()]
    for node in own_nodes(model):
        graph, part = Builder(f"leanlstm/{node.name}"), parts[str(node.name)]
        assert isinstance(part, Network)
        inputs: Any = node.inputs[: 2 + len(part.kind.state)]
        graph.replace(node, node.outputs, write_network(graph, part, *inputs))
    model.opset_imports.pop(DOMAIN, None)
    drop_unused(model)
    return model


def graph_of_network(network: Network) -> ir.Model:
    """h0 and any c0 have initializers of zeros, which make them optional."""
    graph, x = Builder("lstm"), float_value("x", ["steps", "batch", network.inputs])
    first, outputs = [], [float_value("y", ["steps", "batch", network.outputs])]
    for name, (cells, one, width) in zip(network.kind.state, network.state_shapes(1), strict=True):
        first.append(float_value(f"{name}0", [cells, None, width]))
        first[-1].const_value = ir.Tensor(np.zeros((cells, one, width), np.float32))
        outputs.append(float_value(name, [cells, "batch", width]))
    rows = graph.join([graph.integers([1]), graph.pick(graph.add("Shape", x), [1], 0), graph.integers([1])], 0)
    y, *state = write_network(graph, network, x, None, *(graph.add("Expand", each, rows) for each in first))
    outputs = list(map(graph.give, [side_by_side(graph, y, len(network.layers[-1])), *state], outputs))
    graph.constants += first
    return new_model(graph.graph("lstm", [x, *first], outputs))
