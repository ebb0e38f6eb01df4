"""The values that a caller's SessionOptions put in place of a graph's initializers, which the engine would not see."""

import hashlib
import json
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

from onnx import ModelProto, TensorProto, ValueInfoProto, helper, numpy_helper

from leanlstm.formats.onnx.builder import IR_VERSION, OPSET
from leanlstm.formats.onnx.graphs import walk
from leanlstm.formats.onnx.session import Session
from leanlstm.runtime.onnx_slot import DOMAIN

EXTERNAL = (
    "leanlstm cannot use the values of add_external_initializers; pass the path of a model whose data lies beside "
    "it, and give other values with add_initializer"
)


def apply_overrides(model: ModelProto, options: Any) -> None:
    """Writes those of `add_initializer` into `model`, so that they also last in a file or a pickle."""
    tensors = [] if options is None else initializers(model)
    given = _overrides({each.name for each in tensors}, options)
    for tensor in tensors:
        if (other := given.get(tensor.name)) is not None:
            if (other.data_type, other.dims) != (tensor.data_type, tensor.dims):
                raise ValueError(f"add_initializer gives {tensor.name!r} another type or shape than the model has")
            tensor.CopyFrom(other)


def refuse_external(options: Any) -> None:
    """ONNX Runtime would refuse each of our graphs, in words that blame the graph."""
    _overrides(["leanlstm"], options)


def record_dropped(model: ModelProto, original: Mapping[str, str]) -> None:
    """Notes in our first operator the `digests` of the initializers that are gone, for `refuse_overrides`."""
    kept = {each.name for each in initializers(model)}
    first = next((each.node for each in walk(model.graph) if each.node.domain == DOMAIN), None)
    if first is not None and (dropped := {name: digest for name, digest in original.items() if name not in kept}):
        first.doc_string = json.dumps(dropped)


def refuse_overrides(session: Session, like: ModelProto | None, options: Any) -> None:
    """For a session from a file, whose matrices can no longer be made from other values."""
    model = ModelProto.FromString(session.graph)
    held = {} if like is None else digests(initializers(like))  # earlier releases record nothing
    for placed in walk(model.graph):
        if placed.node.domain == DOMAIN and placed.node.doc_string.startswith("{"):
            held |= json.loads(placed.node.doc_string)
    own = digests(initializers(model))
    in_engine = session.engine is not None or session.region_slots
    held = held | own if in_engine else {name: each for name, each in held.items() if name not in own}
    for name, digest in digests(_overrides(held, options).values()).items():
        if digest != held[name]:
            raise ValueError(
                f"add_initializer gives {name!r} other values than the file was made with, and the engine cannot "
                "take them; pass the options to leanlstm.accelerate or leanlstm.optimize, and save that result"
            )


def initializers(model: ModelProto) -> list[TensorProto]:
    graphs = {id(each): each for each in (model.graph, *(placed.graph for placed in walk(model.graph)))}
    return [each for graph in graphs.values() for each in graph.initializer]


def digests(tensors: Iterable[TensorProto]) -> dict[str, str]:
    found = {}
    for each in tensors:
        with suppress(ValueError, TypeError, LookupError):  # a damaged one, which whatever reads it will name
            if each.data_type != TensorProto.STRING and isinstance(each.name, str):
                found[each.name] = hashlib.sha256(numpy_helper.to_array(each).tobytes()).hexdigest()[:16]
    return found


def _overrides(names: Iterable[str], options: Any) -> dict[str, TensorProto]:
    """Options cannot be read, so a session shows them: one whose outputs are empty initializers of those names."""
    if options is None or not (names := sorted(names)):
        return {}
    empty = [helper.make_tensor(name, TensorProto.FLOAT, [0], []) for name in names]
    graph = helper.make_graph([], "overrides", [], [ValueInfoProto(name=name) for name in names], empty)
    probe = helper.make_model(graph, opset_imports=[helper.make_opsetid("", OPSET)], ir_version=IR_VERSION)
    try:
        session = Session(probe, options=options)
    except ValueError as error:
        if "initializer" not in str(error):
            raise
        raise ValueError(f"{EXTERNAL} ({error})") from None
    found = zip(names, session.call({}), strict=True)
    return {name: numpy_helper.from_array(values, name) for name, values in found if values.size}
