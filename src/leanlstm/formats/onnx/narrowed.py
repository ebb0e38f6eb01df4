"""Writes the weights of narrowed linear layers back into a graph.

They stand in for the units that were removed, so the graph's own weights no longer fit the layer before them.
"""

from collections.abc import Mapping

import numpy as np
from onnx import ModelProto, helper, numpy_helper

from leanlstm.compress.narrow import widened
from leanlstm.core import Affine, Part
from leanlstm.formats.onnx.graphs import attributes, walk


def write_narrowed(
    model: ModelProto, nodes: Mapping[str, tuple[str, tuple[int, ...]]], parts: Mapping[str, Part]
) -> None:
    """`nodes` are an importer's `linear_nodes`. No node changes its place."""
    for node in [each.node for each in walk(model.graph) if each.node.output and each.node.output[0] in nodes]:
        name, shape = nodes[node.output[0]]
        part, stored = parts.get(name), f"leanlstm/narrowed/{node.output[0]}"
        if not isinstance(part, Affine) or part.units is None or node.input[1] == stored:
            continue
        wide, given = widened(part), attributes(node)
        assert isinstance(wide, Affine)
        weights = wide.map.dense().T
        if node.op_type == "Conv":
            weights, given["group"] = np.moveaxis(weights.T.reshape(shape[0], *shape[2:], -1), -1, 1), 1
        elif node.op_type == "Gemm":
            given |= {"alpha": 1.0, "transB": 0}
        del node.attribute[:]
        node.attribute.extend(helper.make_attribute(*each) for each in given.items())
        node.input[1] = stored
        model.graph.initializer.append(numpy_helper.from_array(np.ascontiguousarray(weights, np.float32), stored))
