"""Rewrites a model that computes in float16, or that was quantised, to compute in float32 with the same weights."""

from collections import defaultdict

import numpy as np
from onnx import ModelProto, NodeProto, TensorProto, TypeProto, helper, numpy_helper

from leanlstm.formats.onnx.builder import Builder
from leanlstm.formats.onnx.constants import evaluate
from leanlstm.formats.onnx.graphs import Placed, attributes, drop_unused, fields_of, padded, splice, walk

HALF, FLOAT = TensorProto.FLOAT16, TensorProto.FLOAT
MOVES = ("Transpose", "Reshape", "Squeeze", "Unsqueeze")  # that a quantiser leaves in integers
IN_FLOATS = {"MatMulInteger": "MatMul", "ConvInteger": "Conv"}


def widen(model: ModelProto, *, keep_ends: bool) -> None:
    """With `keep_ends` it still takes and gives float16. Weights that are only stored in float16 are left so."""
    graph, nodes = model.graph, [each.node for each in walk(model.graph)]
    weights = {each.name for each in graph.initializer}
    taken = [each for each in graph.input if each.type.tensor_type.elem_type == HALF and each.name not in weights]
    given = [each for each in graph.output if each.type.tensor_type.elem_type == HALF]
    types = [each for node in nodes for each in node.attribute if each.name in ("to", "dtype") and each.i == HALF]
    if not (taken or given or types):
        return
    for attribute in types:
        attribute.i = FLOAT
    for tensor in [each for each in fields_of(model, TensorProto) if each.data_type == HALF]:
        tensor.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(tensor).astype(np.float32), tensor.name))
    for described in [each for each in fields_of(model, TypeProto.Tensor) if each.elem_type == HALF]:
        described.elem_type = FLOAT
    if not keep_ends:
        return
    inner = {each.name: f"leanlstm/float32/{each.name}" for each in (*taken, *given)}
    for names in (each for node in nodes for each in (node.input, node.output)):
        names[:] = [inner.get(name, name) for name in names]
    for each in (*graph.value_info, *graph.initializer):
        each.name = inner.get(each.name, each.name)
    for each in (*taken, *given):
        each.type.tensor_type.elem_type = HALF
    for each in taken:
        graph.node.insert(0, helper.make_node("Cast", [each.name], [inner[each.name]], to=FLOAT))
    made = [each.name for each in given if each.name not in {port.name for port in taken}]
    graph.node.extend(helper.make_node("Cast", [inner[name]], [name], to=HALF) for name in made)


def dequantise(model: ModelProto) -> None:
    """Activations are no longer rounded, but are still clipped to the range that they were quantised for."""
    nodes, readers = list(walk(model.graph)), defaultdict(list)
    for placed in nodes:
        for name in placed.node.input:
            readers[name].append(placed)
    builder, changed = Builder("leanlstm/dequantised"), set[str]()

    def replace(placed: Placed, *values: str) -> None:
        for index, value in enumerate(values):
            builder.give(value, placed.node.output[index])
            changed.add(placed.node.output[index])
            placed.node.output[index] = builder.name("unused")
        splice(placed.graph, placed.node, builder.nodes, [])
        placed.graph.initializer.extend(builder.constants)
        builder.nodes, builder.constants = [], []

    def is_product(placed: Placed, x: str) -> bool:
        if not placed.is_standard(*IN_FLOATS):
            return False
        casts = [each.is_standard("Cast") and attributes(each.node)["to"] for each in readers[placed.node.output[0]]]
        return placed.node.input[1] != x and set(casts) == {FLOAT}

    for placed in nodes:
        node = placed.node
        if placed.is_standard("DynamicQuantizeLinear"):
            if all(is_product(each, node.output[0]) for each in readers[node.output[0]]):
                for each in readers[node.output[0]]:
                    replace(each, _product(builder, node.input[0], each.node))
                replace(placed, node.input[0], builder.floats(1))
        elif placed.is_standard("DequantizeLinear") and (value := _unrounded(builder, model, placed, *node.input)):
            replace(placed, value)
        elif is_product(placed, "") and (
            value := _unrounded(builder, model, placed, node.input[0], None, *node.input[2:3])
        ):
            replace(placed, _product(builder, value, node))
    for graph in {id(each.graph): each.graph for each in nodes}.values():
        for each in [each for each in graph.value_info if each.name in changed]:
            graph.value_info.remove(each)
    if changed:
        drop_unused(model.graph)


def _product(builder: Builder, x: str, node: NodeProto) -> str:
    """The weights stay whole numbers, since a later node multiplies by their scale."""
    _, weights, _, zero = padded(node.input, 4)
    weights = builder.cast(weights, "float32")
    weights = builder.add("Sub", weights, builder.cast(zero, "float32")) if zero else weights
    return builder.add(IN_FLOATS[node.op_type], x, weights, **attributes(node))


def _unrounded(
    builder: Builder, model: ModelProto, placed: Placed, x: str, scale: str | None, zero: str = ""
) -> str | None:
    """x less its zero, times any scale, if it is a table's rows or was just quantised with those."""
    if not isinstance(maker := placed.scope.get(x), NodeProto) or not zero:
        return None
    moves: list[NodeProto] = []
    while (
        maker.op_type in MOVES
        and len(moves) < len(MOVES)
        and isinstance(earlier := placed.scope.get(maker.input[0]), NodeProto)
    ):
        moves, maker = [maker, *moves], earlier
    is_pair = maker.op_type == "QuantizeLinear" and list(maker.input[1:]) == [scale, zero]
    if not is_pair and maker.op_type != "Gather":
        return None
    try:
        offset, *table = evaluate(model, placed.scope, [zero, *([] if is_pair else maker.input[:1])])[0]
        step = np.ones(1) if scale is None else evaluate(model, placed.scope, [scale])[0][0]
    except ValueError:
        return None
    if step.size != 1 or offset.size != 1 or offset.dtype.kind not in "iu":
        return None
    limits = np.iinfo(offset.dtype)
    values = (np.asarray(table[0] if table else (limits.min, limits.max), np.float32) - offset.item()) * step.item()
    if table:
        y = builder.add("Gather", builder.floats(values), maker.input[1], **attributes(maker))
    else:
        y = builder.add("Min", builder.add("Max", maker.input[0], builder.floats(values[0])), builder.floats(values[1]))
    for move in moves:
        y = builder.add(move.op_type, y, *move.input[1:], **attributes(move))
    return y
