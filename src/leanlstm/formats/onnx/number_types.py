"""Rewrites a model that computes in float16, or that was quantised, to compute in float32 with the same weights."""

from copy import deepcopy
from typing import Any

import numpy as np
import onnx_ir as ir

from leanlstm.formats.onnx.builder import Builder, Input
from leanlstm.formats.onnx.constants import evaluate
from leanlstm.formats.onnx.graphs import attributes, drop_unused, fed, is_standard, to_array

HALF, FLOAT = ir.DataType.FLOAT16, ir.DataType.FLOAT
MOVES = ("Transpose", "Reshape", "Squeeze", "Unsqueeze")  # that a quantiser leaves in integers
IN_FLOATS = {"MatMulInteger": "MatMul", "ConvInteger": "Conv"}


def widen(model: ir.Model, *, keep_ends: bool) -> None:
    """With `keep_ends` it still takes and gives float16. Weights that are only stored in float16 are left so."""
    graph, nodes = model.graph, list(model.graph.all_nodes())
    taken = [each for each in fed(graph) if each.type == ir.TensorType(HALF)]
    given = [each for each in graph.outputs if each.type == ir.TensorType(HALF)]
    types = [(node, key) for node in nodes for key in ("to", "dtype") if attributes(node).get(key) == HALF]
    if not (taken or given or types):
        return
    for node, key in types:
        node.attributes.add(ir.AttrInt64(key, FLOAT))
    for node in nodes:
        for each in [each for each in node.attributes.values() if each.type == ir.AttributeType.TENSOR]:
            node.attributes.add(ir.AttrTensor(each.name, _widened(each.value)))
    values = [each for inner in model.graphs() for each in (*inner.inputs, *inner.initializers.values())]
    for value in (*values, *(each for node in nodes for each in node.outputs)):
        value.const_value = None if value.const_value is None else _widened(value.const_value)
        if not isinstance(value.type, ir.OpaqueType) and value.dtype == HALF:
            value.type = deepcopy(value.type)
            value.dtype = FLOAT
    for value in taken if keep_ends else ():
        users, inner = value.uses(), ir.Value(name=f"leanlstm/float32/{value.name}")
        graph.insert_before(graph[0], ir.node("Cast", [value], {"to": FLOAT}, outputs=[inner]))
        for node, at in users:
            node.replace_input_with(at, inner)
        value.dtype = HALF
    for value in [each for each in dict.fromkeys(given) if keep_ends and each not in taken]:
        outer, value.name = ir.val(value.name, HALF, value.shape), f"leanlstm/float32/{value.name}"
        graph.append(ir.node("Cast", [value], {"to": HALF}, outputs=[outer]))
        graph.outputs[:] = [outer if each is value else each for each in graph.outputs]


def _widened(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
    return ir.Tensor(to_array(tensor).astype(np.float32)) if tensor.dtype == HALF else tensor


def dequantise(model: ir.Model) -> None:
    """Activations are no longer rounded, but are still clipped to the range that they were quantised for."""
    builder, changed = Builder("leanlstm/dequantised"), False

    def replace(node: ir.Node, *values: Any) -> None:
        nonlocal changed
        for each in [each for each in node.outputs if not each.is_graph_output()]:
            each.type = each.shape = None
        builder.replace(node, node.outputs, values)
        changed = True

    for node in list(model.graph.all_nodes()):
        if is_standard(node, "DynamicQuantizeLinear"):
            if all(_is_product(each, node.outputs[0]) for each in node.outputs[0].consumers()):
                for each in node.outputs[0].consumers():
                    replace(each, _product(builder, node.inputs[0], each))
                replace(node, node.inputs[0], builder.floats(1))
        elif is_standard(node, "DequantizeLinear") and (value := _unrounded(builder, model, node, *node.inputs)):
            replace(node, value)
        elif _is_product(node) and (value := _unrounded(builder, model, node, node.inputs[0], None, *node.inputs[2:3])):
            replace(node, _product(builder, value, node))
    if changed:
        drop_unused(model)


def _is_product(node: ir.Node, x: Input = None) -> bool:
    """Whether it multiplies whole numbers by weights other than `x`, and its result is read only as floats."""
    if not is_standard(node, *IN_FLOATS):
        return False
    casts = {is_standard(each, "Cast") and attributes(each)["to"] for each in node.outputs[0].consumers()}
    return node.inputs[1] is not x and casts == {FLOAT}


def _product(builder: Builder, x: Input, node: ir.Node) -> ir.Value:
    """The weights stay whole numbers, since a later node multiplies by their scale."""
    weights = builder.cast(node.inputs[1], "float32")
    if any(node.inputs[3:]):
        weights = builder.add("Sub", weights, builder.cast(node.inputs[3], "float32"))
    return builder.add(IN_FLOATS[node.op_type], x, weights, **node.attributes)


def _unrounded(builder: Builder, model: ir.Model, node: ir.Node, x: Input, scale: Input, zero: Input = None) -> Input:
    """x less its zero, times any scale, if it is a table's rows or was just quantised with those."""
    moves: list[ir.Node] = []
    while (maker := x and x.producer()) and maker.op_type in MOVES and len(moves) < len(MOVES):
        moves, x = [maker, *moves], maker.inputs[0]
    if not (maker and zero):
        return None
    is_pair = maker.op_type == "QuantizeLinear" and maker.inputs[1:] == (scale, zero)
    if not is_pair and maker.op_type != "Gather":
        return None
    try:
        offset, *table = evaluate(model, node, [zero, *([] if is_pair else maker.inputs[:1])])[0]
        step = np.ones(1) if scale is None else evaluate(model, node, [scale])[0][0]
    except ValueError:
        return None
    if step.size != 1 or offset.size != 1 or offset.dtype.kind not in "iu":
        return None
    limits = np.iinfo(offset.dtype)
    values = (np.asarray(table[0] if table else (limits.min, limits.max), np.float32) - offset.item()) * step.item()
    if table:
        y = builder.add("Gather", builder.floats(values), maker.inputs[1], **maker.attributes)
    else:
        y = builder.add(
            "Min", builder.add("Max", maker.inputs[0], builder.floats(values[0])), builder.floats(values[1])
        )
    for move in moves:
        y = builder.add(move.op_type, y, *move.inputs[1:], **move.attributes)
    return y
