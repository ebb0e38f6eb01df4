"""The graph of a PyTorch model, in which a search times its candidates free of Python's own cost."""

import warnings
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, Self

from leanlstm.core import Part
from leanlstm.core.arrays import Array
from leanlstm.runtime import PackedGraph, pack


class WholeModel:
    def __init__(self, engine: PackedGraph, feeds: Mapping[str, Array], threads: int) -> None:
        self._engine, self._feeds, self._threads = engine, dict(feeds), threads

    @classmethod
    def captured(cls, model: Any, sample: Any, threads: int) -> Self | None:
        """None if it cannot be. It is only timed, and so is compared with its source on the sample alone."""
        try:
            from leanlstm.adapters.onnx.whole import graph_of_placeholders
            from leanlstm.adapters.pytorch.export.tracing import traced

            with warnings.catch_warnings(action="ignore"):
                content, parts, trials, feeds = traced(model, sample, "there can be no Model")
                graph = graph_of_placeholders(content, parts, [next(iter(trials))], feeds)
        except Exception:  # the user's own code may raise anything under a tracer
            return None
        return cls(PackedGraph.of(graph, threads=threads), feeds, threads)

    def call_with(self, parts: Mapping[str, Part]) -> Callable[[], object]:
        packed = {name: pack(part, threads=self._threads) for name, part in parts.items()}
        return partial(self._engine.with_parts(packed).run, self._feeds)
