"""Linear maps as standard nodes."""

import numpy as np
from onnx_ir import Value

from leanlstm.core import Affine, LinearMap
from leanlstm.core.arrays import Array
from leanlstm.formats.onnx.builder import Builder


def matrices_of(linear_map: LinearMap) -> list[Array]:
    """Two factors where those are less work in a dense product, and otherwise one."""
    rank, inputs, outputs = linear_map.factors[0].outputs, linear_map.inputs, linear_map.outputs
    thin = len(linear_map.factors) > 1 and rank * (inputs + outputs) < inputs * outputs
    return linear_map.two_factors() if thin else [linear_map.dense()]


def multiply(graph: Builder, x: Value, matrices: list[Array], bias: Array | None = None) -> Value:
    for matrix in matrices:
        x = graph.add("MatMul", x, graph.floats(matrix.T))
    return x if bias is None else graph.add("Add", x, graph.floats(bias))


def write_affine(graph: Builder, affine: Affine, x: Value) -> Value:
    """The exact layer, whatever preview it has."""
    if affine.groups > 1:
        weights = affine.map.dense().reshape(affine.groups, -1, affine.map.inputs)
        lead = graph.add("Slice", graph.add("Shape", x), graph.integers([0]), graph.integers([-1]))
        rows = graph.add("Reshape", x, graph.integers([-1, affine.groups, affine.map.inputs]))
        y = graph.add("Einsum", rows, graph.floats(weights), equation="rgi,goi->rgo")
        return multiply(
            graph, graph.add("Reshape", y, graph.join([lead, graph.integers([affine.map.outputs])], 0)), [], affine.bias
        )
    if affine.units is not None:
        x = graph.pick(x, affine.places, -1)
    return multiply(graph, x, matrices_of(affine.map), affine.bias)


def padding_matrix(places: Array, width: int) -> Array:
    """Puts a narrowed cell's units back in their places."""
    matrix = np.zeros((width, len(places)), np.float32)
    matrix[places, np.arange(len(places))] = 1
    return matrix
