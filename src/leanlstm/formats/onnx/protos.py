"""Between the bytes of a file and a model of onnx_ir, which has no form for sparse tensors or for maps."""

import copy
import logging
import math
from collections.abc import Iterator, Set
from contextlib import contextmanager, suppress
from itertools import product

import numpy as np
import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError
from onnx import AttributeProto, GraphProto, ModelProto, NodeProto, SparseTensorProto, TensorProto, helper, numpy_helper

from leanlstm.formats.onnx.graphs import subgraphs, with_graph

MOST_BYTES = 2**31 - 1  # protobuf's limit, which here counts external data too

logging.getLogger("onnx_ir").addHandler(logging.NullHandler())  # or it would also print the faults that we raise


def parse(content: bytes) -> ModelProto:
    proto = ModelProto()
    try:
        proto.ParseFromString(content)
    except (DecodeError, UnicodeDecodeError):
        raise ValueError("it is not an ONNX file, or is damaged or cut short") from None
    if not (proto.graph.output and proto.opset_import):
        raise ValueError("it is not an ONNX file, or is cut short: it lacks a graph or an operator set")
    return proto


def from_proto(proto: ModelProto) -> ir.Model:
    """It takes `proto` over, and holds its tensors without a copy."""
    maps = {}
    for each in (*proto.graph.input, *proto.graph.output, *proto.graph.value_info):
        if each.type.HasField("map_type") or each.type.sequence_type.elem_type.HasField("map_type"):
            maps[each.name] = copy.deepcopy(each.type)
            each.ClearField("type")
    with _naming_damage():
        _adapt(proto.graph, MOST_BYTES)
        _mend_text(proto)
        model = ir.serde.deserialize_model(proto)
        _note_scopes(model.graph, (), set(), set())
    model.graph.meta["maps"] = maps
    return with_graph(model, model.graph)


def serialised(model: ir.Model) -> bytes:
    with _naming_damage():
        proto = ir.serde.serialize_model(model)
    for each in (*proto.graph.input, *proto.graph.output):
        if kept := model.graph.meta.get("maps", {}).get(each.name):
            each.type.CopyFrom(kept)
    return proto.SerializeToString()


def described(model: ir.Model) -> dict[str | None, ir.Value]:
    """Values with the type and shape that is declared or can be inferred for each name, if it is a tensor's."""
    with suppress(onnx.shape_inference.InferenceError, onnx.checker.ValidationError, RuntimeError, ValueError):
        model = from_proto(onnx.shape_inference.infer_shapes(serialised(model)))
    values = ir.convenience.create_value_mapping(model.graph)
    return {name: value for name, value in values.items() if isinstance(value.type, ir.TensorType)}


def holders(node: ir.Node) -> tuple[str, ...]:
    """The operators whose subgraphs hold it, the outermost first."""
    return () if node.graph is None else node.graph.meta.get("holders", ())


def shadowed(node: ir.Node) -> Set[str]:
    """The names that have two meanings around it."""
    return set() if node.graph is None else node.graph.meta.get("shadowed", set())


def _note_scopes(graph: ir.Graph, around: tuple[str, ...], outer: Set[str | None], twice: Set[str | None]) -> None:
    own = [*graph.inputs, *graph.initializers.values(), *(each for node in graph for each in node.outputs)]
    if missing := set(graph.outputs).difference(own):
        raise ValueError(f"no node of its own graph makes the output {min(str(each.name) for each in missing)!r}")
    names = {each.name for each in own}
    graph.meta.update(holders=around, shadowed=twice | (names & outer))
    for node in graph:
        for inner in subgraphs(node):
            _note_scopes(inner, (*around, node.op_type), outer | names, graph.meta["shadowed"])


def _adapt(graph: GraphProto, room: int) -> int:
    """Makes sparse tensors dense, as ONNX Runtime does when it loads them. Returns the bytes that are left."""

    def dense(sparse: SparseTensorProto) -> TensorProto:
        nonlocal room
        values, places = numpy_helper.to_array(sparse.values), numpy_helper.to_array(sparse.indices)
        if (room := room - math.prod(sparse.dims) * values.itemsize) < 0:
            raise ValueError("its sparse tensors are too large: the limit is 2 GiB")
        array = np.zeros(sparse.dims, values.dtype)
        array.put(places if places.ndim == 1 else np.ravel_multi_index(tuple(places.T), array.shape), values)
        return numpy_helper.from_array(array, sparse.values.name)

    _mend_text(graph, *graph.node)
    graph.initializer.extend(map(dense, graph.sparse_initializer))
    for each in (each for node in graph.node for each in node.attribute):
        if each.type == AttributeProto.GRAPH:
            room = _adapt(each.g, room)
        elif each.name == "sparse_value":
            each.CopyFrom(helper.make_attribute("value", dense(each.sparse_tensor)))
    return room


def _mend_text(*messages: ModelProto | GraphProto | NodeProto) -> None:
    """ONNX Runtime takes text that is not UTF-8, but protobuf would not write it again."""
    for each, key in product(messages, ("name", "doc_string")):
        if isinstance(text := getattr(each, key, ""), bytes):
            setattr(each, key, text.decode(errors="replace"))


@contextmanager
def _naming_damage() -> Iterator[None]:
    try:
        yield
    except (RuntimeError, TypeError, LookupError) as error:
        cause: BaseException = error
        while cause.__cause__ is not None:
            cause = cause.__cause__
        raise ValueError(f"its graph is damaged ({cause!s:.300})") from None
