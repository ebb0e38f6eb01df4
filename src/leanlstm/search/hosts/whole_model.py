"""The graph of a PyTorch model, in which a search follows edges, and times its candidates free of Python's cost."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, Self

from leanlstm.calls.sessions import ModelSession
from leanlstm.calls.tapping import noting_values
from leanlstm.core import Part
from leanlstm.core.arrays import Array
from leanlstm.graph import Graph
from leanlstm.graph.passes import with_settled_parts
from leanlstm.machine import changing
from leanlstm.runtime import PackedGraph
from leanlstm.runtime.model import PackedModel

MOST_OPERATORS = 1000  # some seconds of capture; more come only from a Python loop that cannot be rolled up


class WholeModel:
    """`weight_reads` are those of a `Capture`."""

    def __init__(self, graph: Graph, feeds: Mapping[str, Array], weight_reads: Mapping[str, int], threads: int) -> None:
        self.graph, self.weight_reads, self._feeds, self._threads = graph, weight_reads, dict(feeds), threads
        self._engine = PackedGraph.of(graph, threads=threads)

    @classmethod
    def captured(cls, model: Any, sample: Any, threads: int) -> Self | None:
        """None if it cannot be. No result is made of it, so it is compared with its source on the sample alone."""
        from leanlstm.pytorch.capture.whole import Capture  # which takes seconds to import

        try:
            capture = Capture(model, sample, most_operators=MOST_OPERATORS)
            graph, feeds = capture.for_engine(thorough=False), next(capture.trials()).feeds
        except Exception:  # the user's own code may raise anything
            return None
        return cls(graph, feeds, capture.weight_reads, threads)

    def values(self) -> dict[int, Array]:
        """Of the graph, for the sample."""
        with noting_values(session := ModelSession(PackedModel(self._engine))) as values:
            session.call(self._feeds)
        return values

    def call_with(self, parts: Mapping[str, Part]) -> Callable[[], object]:
        graph, packed = with_settled_parts(self.graph.with_parts(parts)), self._engine.parts
        same = {name: each for name, each in packed.items() if graph.parts.get(name) is self.graph.parts[name]}
        feeds = {name: array.copy() for name, array in self._feeds.items()}
        return changing(partial(PackedGraph.of(graph, same, threads=self._threads).run, feeds), feeds.values())
