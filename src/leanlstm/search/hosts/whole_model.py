"""The graph of a PyTorch model, in which a search times its candidates free of Python's own cost."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, Self

from leanlstm.core import Part
from leanlstm.core.arrays import Array
from leanlstm.graph import Graph
from leanlstm.graph.passes import with_fast_loops
from leanlstm.machine import changing
from leanlstm.runtime import PackedGraph

MOST_OPERATORS = 1000  # some seconds of capture; more come only from a Python loop that cannot be rolled up


class WholeModel:
    def __init__(self, graph: Graph, feeds: Mapping[str, Array], threads: int) -> None:
        self._graph, self._feeds, self._threads = graph, dict(feeds), threads
        self._packed = PackedGraph.of(graph, threads=threads).parts

    @classmethod
    def captured(cls, model: Any, sample: Any, threads: int) -> Self | None:
        """None if it cannot be. It is only timed, and so is compared with its source on the sample alone."""
        from leanlstm.pytorch.capture.whole import Capture  # which takes seconds to import

        try:
            capture = Capture(model, sample, most_operators=MOST_OPERATORS)
            graph, feeds = capture.for_engine(thorough=False), next(capture.trials()).feeds
        except Exception:  # the user's own code may raise anything
            return None
        return cls(graph, feeds, threads)

    def call_with(self, parts: Mapping[str, Part]) -> Callable[[], object]:
        graph = with_fast_loops(self._graph.with_parts(parts))
        same = {name: each for name, each in self._packed.items() if graph.parts.get(name) is self._graph.parts[name]}
        feeds = {name: array.copy() for name, array in self._feeds.items()}
        return changing(partial(PackedGraph.of(graph, same, threads=self._threads).run, feeds), feeds.values())
