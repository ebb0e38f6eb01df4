"""A session as an archive: its networks, and its graph with all the other weights."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import onnx_ir as ir

from leanlstm.core.files import Archive
from leanlstm.core.format.container import FormatError
from leanlstm.core.provenance import NOTE, as_notes
from leanlstm.formats.onnx.graphs import fed, fixed_sizes
from leanlstm.formats.onnx.overrides import refuse_external, refuse_overrides
from leanlstm.formats.onnx.protos import from_proto, parse
from leanlstm.formats.onnx.reading import Source, external_tensors, read_model
from leanlstm.formats.onnx.session import Session, put_in_order

GRAPH = "onnx/graph"


def to_archive(session: Session) -> Archive:
    notes = {"skipped": session.skipped} | {key: value for key, value in session.placement._asdict().items() if value}
    parts = {name: part for name, part in session.parts.items() if name not in session.as_read}
    return Archive(parts, {GRAPH: np.frombuffer(session.graph, np.uint8)}, {"onnx": notes} | as_notes(session._record))


def from_archive(archive: Archive, like: Source | Session | None, *, threads: int, options: Any = None) -> Session:
    """The archive has all that it takes, so `like` only has to have the same inputs and outputs."""
    if "graph" in archive.notes:
        raise ValueError("the file holds a whole Model; load it without like=")
    if GRAPH not in archive.tensors:
        raise ValueError("the file was not saved from an ONNX model; give like= the kind of model that it came from")
    refuse_external(options)
    other = None if like is None else like.read_graph() if isinstance(like, Session) else read_model(like)
    try:
        if any(external_tensors(proto := parse(archive.tensors[GRAPH].tobytes()))):
            raise ValueError("it refers to external data")
        model, notes = from_proto(proto), archive.notes["onnx"]
        skipped = {str(name): str(reason) for name, reason in notes["skipped"].items()}
        placement = put_in_order(model, bool(notes.get("whole")), notes.get("regions", ()))
        session = Session(model, archive.parts, skipped, threads=threads, placement=placement, options=options)
    except (ValueError, LookupError, TypeError, AttributeError, RuntimeError) as error:
        raise FormatError(f"cannot load the file's ONNX graph: {error}") from None
    if other is not None and (saved := _signature(model.graph)) != (given := _signature(other.graph)):
        raise ValueError(f"the file is of another model: it has {saved}, and like= has {given}")
    if options is not None:
        refuse_overrides(session, other, options)
    session._record = archive.notes.get(NOTE)
    return session


def _signature(graph: ir.Graph) -> str:
    def listed(values: Iterable[ir.Value]) -> str:
        return ", ".join(f"{v.name} ({' x '.join(str(size or '?') for size in fixed_sizes(v))})" for v in values)

    return f"inputs {listed(fed(graph))} and outputs {listed(graph.outputs)}"
