"""Finds the values of weights, which a graph may compute from other constants, in any scope around the node."""

from collections.abc import Sequence
from typing import Any

import onnx_ir as ir
import onnxruntime

from leanlstm.core.arrays import Array
from leanlstm.formats.onnx.graphs import subgraphs, to_array
from leanlstm.formats.onnx.protos import serialised, shadowed

RANDOM = ("Random", "Bernoulli", "Multinomial", "Dropout")
FATAL_ONLY = 4  # ONNX Runtime would also print every error that it raises


def evaluate(model: ir.Model, user: ir.Node, values: Sequence[Any]) -> tuple[list[Array], set[str]]:
    """The values, and the initializers that they came from. Raises ValueError for one that is not constant."""
    nodes: dict[ir.Node, None] = {}
    tensors: dict[str, ir.Value] = {}
    waiting = list(values)
    while waiting:
        node = (value := waiting.pop()).producer()
        is_argument = value.is_graph_input() and value.graph is not model.graph
        if value.name in shadowed(user) or is_argument or not (node or value.is_initializer()):
            raise ValueError(
                f"its weights depend on {value.name!r}, which is not a constant; export them as initializers"
            )
        if node is None:
            tensors[value.name] = value
        elif node.op_type.startswith(RANDOM) or subgraphs(node):
            raise ValueError(f"its weights come out of a {node.op_type} node; export them as initializers")
        elif node not in nodes:
            nodes[node] = None
            waiting += filter(None, node.inputs)
    try:
        if not nodes:
            return [to_array(each.const_value) for each in values], set(tensors)
        outputs = [ir.Value(name=each.name) for each in dict.fromkeys(values)]
        view: Any = ir.GraphView([], outputs, nodes=nodes, initializers=[*tensors.values()], name="weights")
        view.opset_imports = model.opset_imports
        options = quiet_options()
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        content = serialised(ir.Model(view, ir_version=max(model.ir_version, 4)))
        session = onnxruntime.InferenceSession(content, options, ["CPUExecutionProvider"], enable_fallback=False)
        return session.run([each.name for each in values], {}), set(tensors)
    except Exception as error:  # ONNX Runtime's kinds share no narrower base
        raise ValueError(f"its weights cannot be computed: {error}") from None


def quiet_options(threads: int = 1) -> Any:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, FATAL_ONLY
    return options
