"""`state="auto"`: a graph with the state that streaming needs, once its chunks have given the right numbers."""

from collections.abc import Mapping
from itertools import pairwise

import numpy as np

from leanlstm.calls.agreement import mismatch, unrounded
from leanlstm.core.arrays import Array
from leanlstm.graph import Graph
from leanlstm.graph.passes.add_state import Streamer
from leanlstm.graph.time_axis import Probes, feeds_for, guesses
from leanlstm.runtime import PackedGraph
from leanlstm.runtime.model import PackedModel

AUTO = "auto"


def with_state(graph: Graph, sample: Mapping[str, Array], state: Mapping[str, str]) -> tuple[Graph, dict[str, str]]:
    """`state` is what it carries already. Raises ValueError for the likeliest axis of time, if none will do."""
    first: ValueError | None = None
    try:
        for probes in guesses(graph, sample, state.values()):
            try:
                streamer = Streamer(graph, probes, state.values())
                _prove(graph, streamer, probes, sample, {**state, **streamer.state})
            except ValueError as error:
                first = first or error
            else:
                return streamer.graph, {**state, **streamer.state}
        if first is None and state:  # it takes one frame, and has all the state that it needs
            return graph, dict(state)
        raise first or ValueError("no axis of its inputs is one along which a recurrence takes any number of steps")
    except ValueError as error:
        raise ValueError(f"the model cannot stream, as {error}") from None


def _prove(
    graph: Graph, streamer: Streamer, probes: Probes, sample: Mapping[str, Array], state: Mapping[str, str]
) -> None:
    exact = {name: unrounded(part) for name, part in graph.parts.items()}
    chunks = PackedGraph.of(streamer.graph.with_parts(exact))
    opened = Graph(streamer.graph.inputs[: len(graph.inputs)], graph.outputs, graph.constants, graph.body, exact)
    feeds = feeds_for(graph, sample, probes.axes, probes.length)
    given = {name: np.zeros_like(feeds.pop(name)) for name in state.values() if name in feeds}
    whole = PackedModel(PackedGraph.of(opened, chunks.parts))._outputs(feeds | given)
    stream, pieces = PackedModel(chunks, state).stream(**given), []
    axes = {graph.inputs[at].name: axis for at, axis in probes.axes.items()}
    edges = {min(each * streamer.granule, probes.length) for each in (0, 1, 2, 5, 12, 13, probes.length)}
    for start, end in pairwise(sorted(edges)):
        found = stream(
            **{name: x.take(range(start, end), axes[name]) if name in axes else x for name, x in feeds.items()}
        )
        pieces.append(found if isinstance(found, tuple) else (found,))
    shown = [at for at, port in enumerate(graph.outputs) if port.name not in state]
    for at, own in zip(shown, zip(*pieces, strict=True), strict=False):
        growing = probes.growing(graph.body.results[at])
        joined = np.concatenate(own, growing[0]) if growing else own[-1]
        if problem := mismatch([graph.outputs[at].name], [joined], [whole[at]], "chunks"):
            raise ValueError(f"its chunks give other answers: {problem}")
