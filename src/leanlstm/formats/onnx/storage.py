"""A session as an archive: its networks, and its graph with all the other weights."""

from typing import Any

import numpy as np
from onnx import GraphProto, ValueInfoProto

from leanlstm.core.files import Archive
from leanlstm.core.format.container import FormatError
from leanlstm.formats.onnx.overrides import refuse_external, refuse_overrides
from leanlstm.formats.onnx.reading import Source, external_tensors, parse, read_model
from leanlstm.formats.onnx.session import Placement, Session

GRAPH = "onnx/graph"


def to_archive(session: Session) -> Archive:
    notes = {"skipped": session.skipped} | {key: value for key, value in session.placement._asdict().items() if value}
    parts = {name: part for name, part in session.parts.items() if name not in session.as_read}
    return Archive(parts, {GRAPH: np.frombuffer(session.graph, np.uint8)}, {"onnx": notes})


def from_archive(archive: Archive, like: Source | Session | None, *, threads: int, options: Any = None) -> Session:
    """The archive has all that it takes, so `like` only has to have the same inputs and outputs."""
    if "graph" in archive.notes:
        raise ValueError("the file holds a whole Model; load it without like=")
    if GRAPH not in archive.tensors:
        raise ValueError("the file was not saved from an ONNX model; give like= the kind of model that it came from")
    refuse_external(options)
    other = None if like is None else parse(like.graph) if isinstance(like, Session) else read_model(like)
    try:
        model = parse(archive.tensors[GRAPH].tobytes())
        if any(external_tensors(model)):
            raise ValueError("it refers to external data")
        skipped = {str(name): str(reason) for name, reason in archive.notes["onnx"]["skipped"].items()}
        notes = archive.notes["onnx"]
        placement = Placement(bool(notes.get("whole")), tuple(map(tuple, notes.get("regions", ()))))
        session = Session(model, archive.parts, skipped, threads=threads, placement=placement, options=options)
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise FormatError(f"cannot load the file's ONNX graph: {error}") from None
    if other is not None and (saved := _signature(model.graph)) != (given := _signature(other.graph)):
        raise ValueError(f"the file is of another model: it has {saved}, and like= has {given}")
    if options is not None:
        refuse_overrides(session, other, options)
    return session


def _signature(graph: GraphProto) -> str:
    weights = {each.name for each in graph.initializer}

    def listed(values: list[ValueInfoProto]) -> str:
        shapes = {each.name: [size.dim_value or "?" for size in each.type.tensor_type.shape.dim] for each in values}
        return ", ".join(f"{name} ({' x '.join(map(str, shape))})" for name, shape in shapes.items())

    inputs = [each for each in graph.input if each.name not in weights]
    return f"inputs {listed(inputs)} and outputs {listed(list(graph.output))}"
