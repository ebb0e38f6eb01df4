"""Joins a node of an ONNX Runtime session to a packed network or graph."""

import numpy as np

from leanlstm import _native
from leanlstm.core.arrays import Array
from leanlstm.runtime.graph import PackedGraph
from leanlstm.runtime.network import PackedNetwork

DOMAIN = "ai.leanlstm"
OPERATOR = "LSTM"  # for every kind of cell; saved graphs have this name
REGION = "Region"
MODEL = "Model"  # the operator library's, which holds its own weights and needs no slot


class NodeSlot:
    """Keeps its engine alive. Change it only while the session is idle."""

    def __init__(self, engine: PackedNetwork) -> None:
        self._native = _native.NodeSlot()
        self.number = self._native.number
        self.plug(engine)

    def plug(self, engine: PackedNetwork) -> None:
        self._native.plug(engine._native)
        self.engine = engine

    def tap(self) -> None:
        self._native.tap()

    def untap(self) -> list[tuple[Array, tuple[Array, ...] | None, Array | None]]:
        """x, the state unless it was all zeros, and the lengths, of each call since `tap` that had any rows."""
        calls = []
        for ((steps, batch, _), x), (_, lengths), *halves in self._native.untap():
            if steps and batch:
                shapes = zip((content for _, content in halves), self.engine._state_shapes(batch), strict=False)
                state = tuple(np.frombuffer(b, "f").reshape(n).copy() if b else np.zeros(n, "f") for b, n in shapes)
                rows, counted = np.frombuffer(x, "f").reshape(steps, batch, -1).copy(), np.frombuffer(lengths, "i")
                for row, length in enumerate(counted):
                    rows[length:, row] = 0
                calls.append(
                    (rows, state if any(map(np.any, state)) else None, counted.astype(np.int64) if lengths else None)
                )
        return calls


class RegionSlot:
    """The same for a node that runs a graph."""

    def __init__(self, engine: PackedGraph) -> None:
        self._native = _native.NodeSlot()
        self.number = self._native.number
        self.plug(engine)

    def plug(self, engine: PackedGraph) -> None:
        self._native.plug(engine._model)
        self.engine = engine

    def tap(self) -> None:
        self._native.tap()

    def untap(self) -> list[dict[str, Array]]:
        """The feeds of each call since `tap`."""
        return [
            {
                port.name: np.frombuffer(content, port.dtype).reshape(shape)
                for port, (shape, content) in zip(self.engine.inputs, inputs, strict=True)
            }
            for inputs in self._native.untap()
        ]
