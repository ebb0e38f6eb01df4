"""Finds the values of weights, which a graph may compute from other constants, in any scope around the node."""

from collections.abc import Sequence

import onnxruntime
from onnx import ModelProto, NodeProto, TensorProto, ValueInfoProto, helper

from leanlstm.core.arrays import Array
from leanlstm.formats.onnx.graphs import Scope, alone, subgraphs

RANDOM = ("Random", "Bernoulli", "Multinomial", "Dropout")
FATAL_ONLY = 4  # ONNX Runtime would also print every error that it raises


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
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, FATAL_ONLY
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    try:
        content = alone(model, graph).SerializeToString()
        session = onnxruntime.InferenceSession(content, options, ["CPUExecutionProvider"], enable_fallback=False)
        return session.run(list(names), {}), set(tensors)
    except Exception as error:  # its own kinds share no narrower base
        raise ValueError(f"ONNX Runtime cannot compute its weights: {error}") from None
