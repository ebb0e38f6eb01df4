"""Runs a network."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from leanlstm import _native
from leanlstm.core import Network, State, maps_of
from leanlstm.core.arrays import Array
from leanlstm.core.detector import memory_shape
from leanlstm.core.outputs import repeated
from leanlstm.runtime import schedule
from leanlstm.runtime.arguments import Shape, copy_of_detector, copy_of_state, live_steps, readable, whole_numbers
from leanlstm.runtime.cell import PackedCell
from leanlstm.runtime.packed import Packed
from leanlstm.runtime.stream import Stream

FLOAT32 = np.dtype(np.float32)


class PackedNetwork(Packed):
    """A network ready to run. State is passed in and out, so any number of threads may call one at once."""

    def __init__(self, network: Network, *, threads: int = 1) -> None:
        super().__init__(threads)
        self._pack(network)

    @property
    def network(self) -> Network:
        """The weights, unpacked anew."""
        return self._unpack()

    def run(
        self,
        x: Array,
        state: tuple[Array, Array] | None = None,
        lengths: ArrayLike | None = None,
        mask: ArrayLike | None = None,
    ) -> tuple[Array, State]:
        """Runs a batch of sequences, and changes none of its arguments.

        Args:
            x: float32, (steps, batch, inputs).
            state: (h, c), each float32 of (layers x directions, batch, width) as in PyTorch; zeros by default.
            lengths: how many steps each row has.
            mask: (steps, batch), false on steps to leave out. There, as past a row's length, the row keeps its
                state, puts out zeros and is not affected by `x`. A network from Keras may repeat its last output.

        Returns:
            The outputs, (steps, batch, outputs), and the state after the last step.
        """
        if lengths is None and mask is None and self._is_direct:
            # A step can take less time than checking its arguments in Python would, so the binding looks first.
            try:
                steps, batch, _ = x.shape
                y = np.empty((steps, batch, self._outputs), FLOAT32)
                if state is None:
                    h, c = copy_of_state(None, self._state_shapes(batch))
                else:
                    h, c = state
                    h, c = h.copy(), c.copy()
            except (AttributeError, TypeError, ValueError):
                pass
            else:
                if self._native.run(x, y, h, c, None, None, None):
                    return y, State((h, c))

        x = readable(x, "x", ("steps", "batch"), self._inputs)
        steps, batch, _ = x.shape
        own = self._own_state(state, batch)
        live = None if lengths is None and mask is None else live_steps(lengths, mask, steps, batch)
        y = np.empty((steps, batch, self._outputs), FLOAT32)
        accepted = self._native.run(x, y, *own, own.detector, live, None)
        assert accepted
        if self._repeats_output and live is not None:
            y = repeated(y, live, self._ends_in_reverse)
        return np.ascontiguousarray(y[::-1] if self._processing_order else y), own

    def stream(self, state: tuple[Array, Array] | None = None) -> Stream:
        """A new stream, which carries its own state from call to call."""
        if self._looks_ahead:
            raise ValueError(
                "a bidirectional or reverse network cannot stream, as it needs the whole sequence; use run"
            )
        return Stream(self, state)

    def run_packed(
        self, data: Array, batch_sizes: ArrayLike, state: tuple[Array, Array] | None = None
    ) -> tuple[Array, State]:
        """`run` without padding: `data`, (rows, inputs), holds the first `batch_sizes[t]` rows of each step in turn."""
        if self._processing_order:
            raise ValueError("a packed sequence cannot hold outputs in processing order; use run with lengths")
        data = readable(data, "data", ("rows",), self._inputs)
        sizes = whole_numbers(batch_sizes, "batch_sizes")
        if sizes.ndim != 1 or not sizes.size or sizes[-1] < 0 or (np.diff(sizes) > 0).any() or sizes.sum() != len(data):
            raise ValueError(f"batch_sizes must never rise, and must add up to the {len(data)} rows of data")
        own = self._own_state(state, int(sizes[0]))
        y = np.empty((len(data), self._outputs), FLOAT32)
        accepted = self._native.run(data, y, *own, own.detector, None, np.concatenate([[0], sizes.cumsum()]))
        assert accepted
        return y, own

    def run_tensors(self, x: Any, h: Any, c: Any, batch_first: bool) -> tuple[Any, Any, Any] | None:
        """As torch.nn.LSTM, on a framework's tensors; None if they cannot be read directly or do not fit."""
        return self._native.run_tensors(x, h, c, batch_first)

    def step_tensors(self, x: Any, h: Any, c: Any) -> tuple[Any, Any] | None:
        """Likewise as torch.nn.LSTMCell."""
        return self._native.step_tensors(x, h, c)

    def __repr__(self) -> str:
        sizes = f"{self._inputs} inputs, {len(self._layers)} x {self._hidden} units, {self.nbytes:,} bytes"
        return f"<{type(self).__name__}: {sizes}, {self.isa}, {self.threads} thread(s)>"

    def _own_state(self, state: object, batch: int) -> State:
        """A checked copy, for a call to update in place."""
        h, c = copy_of_state(state, self._state_shapes(batch))
        return State.of(h, c, copy_of_detector(state, memory_shape(*c.shape)) if self._is_dynamic else None)

    def _state_shapes(self, batch: int) -> tuple[Shape, Shape]:
        return (self._cells, batch, self._cell_outputs), (self._cells, batch, self._hidden)

    def _pack(self, part: Network) -> None:
        self._inputs, self._outputs, self._looks_ahead = part.inputs, part.outputs, part.looks_ahead
        (self._cells, _, self._cell_outputs), (_, _, self._hidden) = part.state_shapes(1)
        self._is_dynamic = any(cell.dynamic for _, cell in part.cells())
        self._repeats_output, self._processing_order = part.repeats_output, part.processing_order
        self._ends_in_reverse = part.layers[-1][0].reverse
        self._is_direct = not (self._is_dynamic or self._processing_order)
        self._layers: list[list[PackedCell]] = []
        for index, layer in enumerate(part.layers):
            giver, gives = (
                self._layers[-1][0] if part.takes_projection(index) else None,
                part.takes_projection(index + 1),
            )
            self._layers.append([PackedCell(cell, self._isa, self._arena, giver, gives) for cell in layer])
        self._arena.seal()
        self._native = _native.Network(
            self.isa,
            [[cell.native() for cell in layer] for layer in self._layers],
            self._usable_threads,
            schedule.parallel_rows(list(maps_of(part).values())),
            schedule.span_rows(part),
        )

    def _unpack(self) -> Network:
        layers = tuple(tuple(cell.unpack() for cell in layer) for layer in self._layers)
        return Network(layers, self._repeats_output, self._processing_order)
