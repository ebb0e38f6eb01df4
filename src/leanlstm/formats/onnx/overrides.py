"""The values that a caller's SessionOptions put in place of a graph's initializers, which the engine would not see."""

import hashlib
import json
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import onnx_ir as ir

from leanlstm.formats.onnx.builder import new_model
from leanlstm.formats.onnx.graphs import initializers, own_nodes, to_array
from leanlstm.formats.onnx.session import Session

EXTERNAL = (
    "leanlstm cannot use the values of add_external_initializers; pass the path of a model whose data lies beside "
    "it, and give other values with add_initializer"
)


def apply_overrides(model: ir.Model, options: Any) -> None:
    """Writes those of `add_initializer` into `model`, so that they also last in a file or a pickle."""
    values = [] if options is None else initializers(model)
    given = _overrides({str(each.name) for each in values}, options)
    for value in values:
        if (own := value.const_value) is not None and (other := given.get(str(value.name))) is not None:
            if (other.dtype, other.shape) != (own.dtype, own.shape):
                raise ValueError(f"add_initializer gives {value.name!r} another type or shape than the model has")
            value.const_value = other


def refuse_external(options: Any) -> None:
    """ONNX Runtime would refuse each of our graphs, in words that blame the graph."""
    _overrides(["leanlstm"], options)


def record_dropped(model: ir.Model, original: Mapping[str, str]) -> None:
    """Notes in our first operator the `digests` of the initializers that are gone, for `refuse_overrides`."""
    kept = {each.name for each in initializers(model)}
    first = next(iter(own_nodes(model)), None)
    if first is not None and (dropped := {name: digest for name, digest in original.items() if name not in kept}):
        first.doc_string = json.dumps(dropped)


def refuse_overrides(session: Session, like: ir.Model | None, options: Any) -> None:
    """For a session from a file, whose matrices can no longer be made from other values."""
    model = session.read_graph()
    held = {} if like is None else digests(like)  # earlier releases record nothing
    for notes in [each.doc_string for each in own_nodes(model) if each.doc_string]:
        held |= json.loads(notes) if notes.startswith("{") else {}
    own = digests(model)
    in_engine = session.engine is not None or session.region_slots
    held = held | own if in_engine else {name: each for name, each in held.items() if name not in own}
    for name, tensor in _overrides(held, options).items():
        if _digest(tensor) != held[name]:
            raise ValueError(
                f"add_initializer gives {name!r} other values than the file was made with, and the engine cannot "
                "take them; pass the options to leanlstm.accelerate or leanlstm.optimize, and save that result"
            )


def digests(model: ir.Model) -> dict[str, str]:
    found = {}
    for each in initializers(model):
        with suppress(ValueError, TypeError, LookupError):  # a damaged one, which whatever reads it will name
            if not isinstance(each.const_value, ir.StringTensor) and isinstance(each.name, str):
                found[each.name] = _digest(each.const_value)
    return found


def _digest(tensor: Any) -> str:
    return hashlib.sha256(to_array(tensor).tobytes()).hexdigest()[:16]


def _overrides(names: Iterable[str], options: Any) -> dict[str, ir.TensorProtocol]:
    """Options cannot be read, so a session shows them: one whose outputs are empty initializers of those names."""
    if options is None or not (names := sorted(names)):
        return {}
    empty = [ir.Value(name=name, const_value=ir.Tensor(np.zeros(0, np.float32))) for name in names]
    try:
        session = Session(new_model(ir.Graph([], empty, nodes=[], initializers=empty, name="probe")), options=options)
    except ValueError as error:
        if "initializer" not in str(error):
            raise
        raise ValueError(f"{EXTERNAL} ({error})") from None
    found = zip(names, session.call({}), strict=True)
    return {name: ir.Tensor(values) for name, values in found if values.size}
