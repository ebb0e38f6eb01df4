"""The graph of a PyTorch model, in which a search times its candidates free of Python's own cost."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, Self

from leanlstm.core import Part
from leanlstm.core.arrays import Array
from leanlstm.machine import changing
from leanlstm.runtime import PackedGraph, pack

MOST_OPERATORS = 1000  # some seconds of capture; more come only from a Python loop over the steps


class WholeModel:
    def __init__(self, engine: PackedGraph, feeds: Mapping[str, Array], threads: int) -> None:
        self._engine, self._feeds, self._threads = engine, dict(feeds), threads

    @classmethod
    def captured(cls, model: Any, sample: Any, threads: int) -> Self | None:
        """None if it cannot be. It is only timed, and so is compared with its source on the sample alone."""
        from leanlstm.pytorch.capture.whole import Capture  # which takes seconds to import

        try:
            capture = Capture(model, sample, most_operators=MOST_OPERATORS)
            graph, feeds = capture.for_engine(thorough=False), next(capture.trials()).feeds
        except Exception:  # the user's own code may raise anything
            return None
        return cls(PackedGraph.of(graph, threads=threads), feeds, threads)

    def call_with(self, parts: Mapping[str, Part]) -> Callable[[], object]:
        packed = {name: pack(part, threads=self._threads) for name, part in parts.items()}
        feeds = {name: array.copy() for name, array in self._feeds.items()}
        return changing(partial(self._engine.with_parts(packed).run, feeds), feeds.values())
