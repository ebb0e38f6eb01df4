"""The standard defines many of its operators by others. This gives that definition for one node."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from onnx import AttributeProto, FunctionProto, NodeProto, TensorProto, checker, defs, helper

from leanlstm.formats.onnx.graphs import STANDARD_DOMAINS, padded


def definition_of(node: NodeProto, opset: int, reals: Sequence[bool | None]) -> FunctionProto:
    """With the node's attributes filled in. `reals` says of each input whether it is float32, or is None if absent.

    Any other input is taken for flags, such as a mask, where the definition depends on its type.
    """
    body = FunctionProto()
    schema: Any = None
    with suppress(defs.SchemaError):
        schema = defs.get_schema(node.op_type, opset) if node.domain in STANDARD_DOMAINS else None
    if schema is not None and schema.has_function:
        body.CopyFrom(schema.function_body)
    elif schema is not None and schema.has_context_dependent_function:
        kinds = [helper.make_tensor_type_proto(TensorProto.FLOAT if real else TensorProto.BOOL, None) for real in reals]
        with suppress(RuntimeError, checker.ValidationError):
            given = [each.SerializeToString() for each in kinds]
            body.ParseFromString(schema.get_context_dependent_function(node.SerializeToString(), given))
    if schema is None or not body.node:
        raise ValueError("the engine lacks this operator")
    values = {name: each.default_value for name, each in schema.attributes.items() if each.default_value.type}
    values |= {each.name: each for each in node.attribute}
    absent = {name for name, given in zip(body.input, padded(node.input, len(body.input)), strict=False) if not given}
    for inner in body.node:
        inner.input[:] = ["" if name in absent else name for name in inner.input]
        filled = [
            _renamed(values.get(each.ref_attr_name), each.name) if each.ref_attr_name else each
            for each in inner.attribute
        ]
        filled = [AttributeProto.FromString(each.SerializeToString()) for each in filled if each is not None]
        del inner.attribute[:]
        inner.attribute.extend(filled)
    return body


def _renamed(attribute: AttributeProto | None, name: str) -> AttributeProto | None:
    return (
        None
        if attribute is None
        else helper.make_attribute(name, helper.get_attribute_value(attribute), attr_type=attribute.type)
    )
