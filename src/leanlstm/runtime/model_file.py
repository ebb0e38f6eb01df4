"""A whole model as an archive: its parts, its constants, and its graph among the notes."""

from collections.abc import Mapping

from leanlstm.core.files import Archive, ModelFile
from leanlstm.core.provenance import Record, as_notes
from leanlstm.graph import Graph, Port
from leanlstm.runtime.affine import PackedAffine
from leanlstm.runtime.cores import usable_threads
from leanlstm.runtime.graph import PackedGraph, PackedPart
from leanlstm.runtime.network import PackedNetwork

GRAPH, STATE = "graph", "state"


def to_archive(graph: Graph, state: Mapping[str, str], record: Record = None) -> Archive:
    entry, arrays = graph.describe()
    return Archive(dict(graph.parts), arrays, {GRAPH: entry, STATE: dict(state)} | as_notes(record))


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


def checked_state(state: object, inputs: tuple[Port, ...], outputs: tuple[Port, ...]) -> dict[str, str]:
    if state is not None and not isinstance(state, Mapping):
        raise TypeError(f"state= must be a dict from output names to input names, not {type(state).__name__}")
    taken, given = ({port.name: port.dtype for port in ports} for ports in (inputs, outputs))
    pairs = dict(state or {})
    for output, name in pairs.items():
        if output not in given or name not in taken or given[output] != taken[name]:
            raise ValueError(
                f"the state must pair an output with an input of its type, and {output!r} with {name!r} does not; "
                f"the outputs are {list(given)}, and the inputs are {list(taken)}"
            )
    if len(set(pairs.values())) < len(pairs):
        raise ValueError("the state pairs two outputs with one input")
    return pairs
