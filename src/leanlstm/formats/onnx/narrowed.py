"""Writes the weights of narrowed or trained linear layers back into a graph.

They stand in for the units that were removed, so the graph's own weights no longer fit the layer before them.
"""

from collections.abc import Mapping
from typing import TypeAlias

import numpy as np
import onnx_ir as ir

from leanlstm.compress.narrow import is_narrowed, widened
from leanlstm.core import Affine, Part
from leanlstm.core.arrays import Array

LinearNodes: TypeAlias = Mapping[str | None, tuple[str, tuple[int, ...]]]
"""An importer's `linear_nodes`."""

STORED = "leanlstm/narrowed/"


def write_narrowed(model: ir.Model, nodes: LinearNodes, parts: Mapping[str, Part]) -> None:
    write_linear(model, nodes, {name: part for name, part in parts.items() if is_narrowed(part)})


def write_linear(model: ir.Model, nodes: LinearNodes, parts: Mapping[str, Part]) -> None:
    """No node changes its place, and none is written twice."""
    for node in [each for each in model.graph.all_nodes() if each.outputs and each.outputs[0].name in nodes]:
        name, shape = nodes[node.outputs[0].name]
        if not isinstance(part := parts.get(name), Affine) or str(node.inputs[1] and node.inputs[1].name).startswith(
            STORED
        ):
            continue
        wide = widened(part)
        assert isinstance(wide, Affine)
        weights, plain = wide.map.dense().T, dict[str, float]()
        if node.op_type == "Conv":
            weights, plain = np.moveaxis(weights.T.reshape(shape[0], *shape[2:], -1), -1, 1), {"group": wide.groups}
        elif node.op_type == "Gemm":
            plain = {"alpha": 1.0, "transB": 0} | ({} if wide.bias is None else {"beta": 1.0})
        for each in ir.convenience.convert_attributes(plain):
            node.attributes.add(each)
        give_weights(model, node, 1, weights)
        if wide.bias is not None and node.op_type == "MatMul":
            ((addition, product),) = node.outputs[0].uses()
            give_weights(model, addition, 1 - product, wide.bias)
        elif wide.bias is not None:
            give_weights(model, node, 2, wide.bias)


def give_weights(model: ir.Model, node: ir.Node, at: int, weights: Array) -> None:
    """As that input of the node, in an initializer of its own."""
    name = f"{STORED}{node.outputs[0].name}/{at}"
    value = ir.Value(name=name, const_value=ir.Tensor(np.ascontiguousarray(weights, np.float32)))
    model.graph.initializers.add(value)
    node.replace_input_with(at, value)
