"""Tells the sources of a model apart, and reads each as a graph. A framework is imported only for its own."""

import os
import sys
from collections.abc import Mapping
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from leanlstm.calls.streaming import AUTO, with_state
from leanlstm.core import Network
from leanlstm.core.arrays import Array
from leanlstm.core.files import ModelFile
from leanlstm.core.provenance import NOTE, Record
from leanlstm.formats import nam
from leanlstm.formats.file_kinds import Kind, kind_of_file
from leanlstm.graph import Graph
from leanlstm.graph.passes import simplified, with_settled_parts
from leanlstm.runtime import PackedNetwork, model_file
from leanlstm.runtime.model import PackedModel

if TYPE_CHECKING:
    from leanlstm.formats.onnx import Session

ModelT = TypeVar("ModelT", bound=PackedModel)


def graph_of(
    source: Any, kind: Kind | None, sample: Any = None, state: Any = None, dynamic_shapes: Any = None
) -> tuple[Graph, dict[str, str]]:
    """Simplified, and with the state that the source keeps and that `state` asks for. `kind` is its `kind_of`."""
    is_auto, kept = isinstance(state, str) and state == AUTO, dict[str, str]()
    if not (is_auto or state is None or isinstance(state, Mapping)):
        raise TypeError(f"state= must be a dict from output names to input names, not {type(state).__name__}")
    if kind == "leanlstm" and (source := saved_whole(ModelFile(source), PackedModel)) is None:
        raise ValueError(
            "the file holds weights without a graph, as one saved from PyTorch or an Engine does; use load"
        )
    if isinstance(source, PackedModel):  # the user's pairs take the place of its own
        graph, kept = source.graph, {} if isinstance(state, Mapping) else source.state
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
    if not isinstance(source, PackedModel):
        graph = simplified(with_settled_parts(graph))
    if is_auto:
        return with_state(graph, _feeds(graph, sample), kept)
    return graph, {**(state or {}), **kept}


def saved_whole(file: ModelFile, model_class: type[ModelT], threads: int = 1) -> "ModelT | Session | None":
    """The model or the session that it was saved from. None if it holds layers without a graph."""
    if not model_file.holds_model(file):
        return onnx().from_archive(file.archive(), None, threads=threads) if "onnx" in file.notes else None
    model = model_class._from_engine(*model_file.open_model(file, threads), threads)
    model._digest, model._record = file.native.digest, file.notes.get(NOTE)
    return model


def record_of(model: Any) -> Record:
    """Of the search that made a model or a saved file, unless its weights have changed since."""
    if isinstance(model, PackedModel) or is_session(model):
        return model._record
    if kind_of(model) == "leanlstm":
        return ModelFile(model).notes.get(NOTE)
    # A module can have a record from a pickle, so its adapter may not be imported yet.
    is_module = sys.modules.get("torch") is not None and not (
        is_onnx(model) or isinstance(model, PackedNetwork | Network)
    )
    return import_module("leanlstm.pytorch").record_of(model) if is_module else None


def _feeds(graph: Graph, sample: Any) -> dict[str, Array]:
    if not isinstance(sample, Mapping):
        given = () if sample is None else sample if isinstance(sample, tuple) else (sample,)
        sample = {port.name: each for port, each in zip(graph.inputs, given, strict=False)}
    return {name: np.asarray(each) for name, each in sample.items()}


def kind_of(model: object) -> Kind | None:
    """Of a file."""
    return kind_of_file(Path(model)) if isinstance(model, str | os.PathLike) and os.path.isfile(model) else None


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


def check_dynamic_shapes(model: object, dynamic_shapes: object) -> None:
    if dynamic_shapes is not None and (is_onnx(model) or isinstance(model, PackedModel | PackedNetwork | Network)):
        raise ValueError("dynamic_shapes= is for a PyTorch model; any other says itself which of its sizes are open")


def check_session_options(options: object, *, for_onnx: bool) -> None:
    if options is not None:
        if not for_onnx:
            raise ValueError("session_options= is for an ONNX model, which ONNX Runtime runs")
        onnx().check_options(options)
