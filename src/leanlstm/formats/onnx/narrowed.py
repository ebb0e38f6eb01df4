"""Writes the weights of narrowed linear layers back into a graph.

They stand in for the units that were removed, so the graph's own weights no longer fit the layer before them.
"""

from collections.abc import Mapping

import numpy as np
import onnx_ir as ir

from leanlstm.compress.narrow import widened
from leanlstm.core import Affine, Part

PLAIN: dict[str, dict[str, float]] = {"Conv": {"group": 1}, "Gemm": {"alpha": 1.0, "transB": 0}}


def write_narrowed(
    model: ir.Model, nodes: Mapping[str | None, tuple[str, tuple[int, ...]]], parts: Mapping[str, Part]
) -> None:
    """`nodes` are an importer's `linear_nodes`. No node changes its place."""
    for node in [each for each in model.graph.all_nodes() if each.outputs and each.outputs[0].name in nodes]:
        name, shape = nodes[node.outputs[0].name]
        part, stored = parts.get(name), f"leanlstm/narrowed/{node.outputs[0].name}"
        if not isinstance(part, Affine) or part.units is None or (node.inputs[1] and node.inputs[1].name) == stored:
            continue
        wide = widened(part)
        assert isinstance(wide, Affine)
        weights = wide.map.dense().T
        if node.op_type == "Conv":
            weights = np.moveaxis(weights.T.reshape(shape[0], *shape[2:], -1), -1, 1)
        for each in ir.convenience.convert_attributes(PLAIN.get(node.op_type, {})):
            node.attributes.add(each)
        value = ir.Value(name=stored, const_value=ir.Tensor(np.ascontiguousarray(weights, np.float32)))
        model.graph.initializers.add(value)
        node.replace_input_with(1, value)
