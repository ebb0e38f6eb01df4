"""The standard defines many of its operators by others. This gives that definition for one node."""

from collections.abc import Sequence
from contextlib import suppress
from itertools import zip_longest
from typing import Any

import onnx_ir as ir
from onnx import FunctionProto, TensorProto, checker, defs, helper


def definition_of(node: ir.Node, opset: int, reals: Sequence[bool | None]) -> ir.Function:
    """With the node's attributes filled in. `reals` says of each input whether it is float32, or is None if absent.

    Any other input is taken for flags, such as a mask, where the definition depends on its type.
    """
    proto, body = FunctionProto(), None
    with suppress(defs.SchemaError, RuntimeError, checker.ValidationError):
        schema: Any = defs.get_schema(node.op_type, opset, node.domain)
        if schema.has_function:
            proto.CopyFrom(schema.function_body)
        elif schema.has_context_dependent_function:
            kinds = [TensorProto.FLOAT if real else TensorProto.BOOL for real in reals]
            types = [helper.make_tensor_type_proto(kind, None).SerializeToString() for kind in kinds]
            proto.ParseFromString(schema.get_context_dependent_function(ir.to_proto(node).SerializeToString(), types))
        pairs = zip(proto.output, node.outputs, strict=False)  # it makes none that the node leaves out
        proto.output[:] = [name if given.name else proto.output[0] for name, given in pairs]
        body = ir.serde.deserialize_function(proto)
    if node.domain or not body:
        raise ValueError("the engine lacks this operator")
    for formal, given in zip_longest(body.inputs, node.inputs[: len(body.inputs)]):
        if given is None:
            formal.replace_all_uses_with(None)  # type: ignore[arg-type]
    usual = {name: each.default_value for name, each in schema.attributes.items() if each.default_value.type}
    values = {name: ir.serde.deserialize_attribute(each) for name, each in usual.items()} | dict(node.attributes)
    for inner in body.all_nodes():
        for name in [name for name, each in inner.attributes.items() if each.is_ref()]:
            if found := values.get(inner.attributes.pop(name).ref_attr_name):
                inner.attributes.add(ir.Attr(name, found.type, found.value))
    return body
