"""Tells the sources of a model apart, and reads each as a graph. A framework is imported only for its own."""

import os
import sys
from collections.abc import Mapping
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

from leanlstm.calls.streaming import AUTO, with_state
from leanlstm.core import Network
from leanlstm.core.arrays import Array
from leanlstm.formats import nam
from leanlstm.formats.file_kinds import ONLY_AS_MODELS, kind_of_file
from leanlstm.graph import Graph
from leanlstm.graph.passes import simplified, with_fast_loops
from leanlstm.runtime import PackedNetwork
from leanlstm.runtime.model import PackedModel


def graph_of(source: Any, sample: Any, state: Any, dynamic_shapes: Any) -> tuple[Graph, Any]:
    """Simplified, and with the state that the source keeps and that `state` asks for."""
    kind, kept = kind_of(source), dict[str, str]()
    if isinstance(source, PackedModel):
        graph, kept = source.graph, source.state if state in (None, AUTO) else {}
    elif kind == "nam":
        graph, kept = nam.import_graph(source)
    elif kind == "keras":
        from leanlstm.formats.keras.importer import import_graph

        graph, kept = import_graph(source)
    elif is_onnx(source):
        graph = onnx().checked_graph(source, sample)
    else:
        pytorch(source, "a PyTorch model, the path of an ONNX or Keras file, or what leanlstm made of one")
        from leanlstm.pytorch.capture.whole import checked_graph

        graph, kept, sample = checked_graph(source, sample, dynamic_shapes)
    graph = graph if isinstance(source, PackedModel) else simplified(with_fast_loops(graph))
    if isinstance(state, str) and state == AUTO:
        return with_state(graph, _feeds(graph, sample), kept)
    return graph, {**state, **kept} if isinstance(state, Mapping) else kept if state is None else state


def _feeds(graph: Graph, sample: Any) -> dict[str, Array]:
    if not isinstance(sample, Mapping):
        given = () if sample is None else sample if isinstance(sample, tuple) else (sample,)
        sample = {port.name: each for port, each in zip(graph.inputs, given, strict=False)}
    return {name: np.asarray(each) for name, each in sample.items()}


def kind_of(model: object) -> str | None:
    """Of a file."""
    return kind_of_file(Path(model)) if isinstance(model, str | os.PathLike) and os.path.isfile(model) else None


def is_only_a_model(model: object) -> bool:
    """Whether nothing but the engine runs it."""
    return isinstance(model, PackedModel) or kind_of(model) in ONLY_AS_MODELS


def is_onnx(model: object) -> bool:
    """Whether it is a path, an ONNX model in memory, or a session that we made."""
    in_memory = (library := sys.modules.get("onnx")) is not None and isinstance(model, library.ModelProto)
    return isinstance(model, str | os.PathLike | bytes) or in_memory or is_session(model)


def is_session(model: object) -> bool:
    adapter = sys.modules.get("leanlstm.formats.onnx")
    return adapter is not None and isinstance(model, adapter.Session)


def onnx(file: object = "", *, inplace: bool = False) -> ModuleType:
    """The ONNX adapter. `file` is a model that must not be a session."""
    if is_session(file):
        raise TypeError("this session is converted already; pass the path of its ONNX file")
    if inplace:
        raise ValueError("inplace=True is for PyTorch models; an ONNX file is never changed")
    return import_module("leanlstm.formats.onnx")


def pytorch(model: object, expected: str = "a torch.nn.Module or an object that holds one") -> ModuleType:
    """The PyTorch adapter. If torch was never imported then `model` cannot be PyTorch's, and torch may be absent."""
    if type(model).__module__.partition(".")[0] in ("onnx", "onnxruntime") and not is_onnx(model):
        raise TypeError(f"expected an ONNX model as its path, its bytes or a ModelProto, not {type(model).__name__}")
    if sys.modules.get("torch") is None or isinstance(model, PackedModel | PackedNetwork | Network) or is_onnx(model):
        raise TypeError(f"expected {expected}, not {type(model).__name__}")
    return import_module("leanlstm.pytorch")
