"""Finds the values of weights, which a graph may compute from other constants, in any scope around the node."""

from collections.abc import Sequence

from onnx import ModelProto, NodeProto, TensorProto, ValueInfoProto, helper

from leanlstm.adapters.onnx.graphs import Scope, alone, subgraphs
from leanlstm.adapters.onnx.session import Session
from leanlstm.core.arrays import Array

RANDOM = ("Random", "Bernoulli", "Multinomial", "Dropout")


def evaluate(model: ModelProto, scope: Scope, names: Sequence[str]) -> tuple[list[Array], set[str]]:
    """The values, and the initializers that they came from. Raises ValueError for one that is not constant."""
    nodes: dict[int, NodeProto] = {}
    tensors: dict[str, TensorProto] = {}
    waiting = list(names)
    while waiting:
        source = scope.get(name := waiting.pop())
        if isinstance(source, TensorProto):
            tensors[name] = source
        elif source is None:
            raise ValueError(f"its weights depend on {name!r}, which is not a constant; export them as initializers")
        elif source.op_type.startswith(RANDOM) or subgraphs(source):
            raise ValueError(f"its weights come out of a {source.op_type} node; export them as initializers")
        elif id(source) not in nodes:
            nodes[id(source)] = source
            waiting += filter(None, source.input)
    outputs = [ValueInfoProto(name=name) for name in dict.fromkeys(names)]
    graph = helper.make_graph(list(nodes.values()), "weights", [], outputs, list(tensors.values()))
    return Session(alone(model, graph), optimised=False).call({}, list(names)), set(tensors)
