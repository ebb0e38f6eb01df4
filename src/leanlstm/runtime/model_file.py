"""A whole model as an archive: its parts, its constants, and its graph among the notes."""

from collections.abc import Mapping

from leanlstm.core.files import Archive, ModelFile
from leanlstm.graph import Graph
from leanlstm.runtime.affine import PackedAffine
from leanlstm.runtime.cores import usable_threads
from leanlstm.runtime.graph import PackedGraph, PackedPart
from leanlstm.runtime.model import checked_state
from leanlstm.runtime.network import PackedNetwork

GRAPH, STATE = "graph", "state"


def to_archive(graph: Graph, state: Mapping[str, str]) -> Archive:
    entry, arrays = graph.describe()
    return Archive(dict(graph.parts), arrays, {GRAPH: entry, STATE: dict(state)})


def holds_model(file: ModelFile) -> bool:
    return GRAPH in file.notes


def open_model(file: ModelFile, threads: int) -> tuple[PackedGraph, Mapping[str, str]]:
    """The engine and its state."""
    usable_threads(threads)  # a wrong number is not the file's fault
    with file.reading():
        packed: dict[str, PackedPart] = {}
        parts = {}
        for name, entry in file.entries.items():
            kind = PackedNetwork if entry["kind"] == "network" else PackedAffine
            parts[name] = packed[str(entry)] = packed.get(str(entry)) or kind._from_file(file, name, threads=threads)
        engine = PackedGraph(file.notes[GRAPH], file.tensors(), parts)
        return engine, checked_state(file.notes[STATE], engine.inputs, engine.outputs)
