"""Runs a network."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from leanlstm.core import Network, State
from leanlstm.core.arrays import Array
from leanlstm.core.format.manifest import Entry, kind_of
from leanlstm.core.maps.detector import memory_shape
from leanlstm.core.outputs import repeated
from leanlstm.core.state import StateLike
from leanlstm.runtime.arguments import Shape, copy_of_detector, copy_of_state, live_steps, readable, whole_numbers
from leanlstm.runtime.packed import Packed
from leanlstm.runtime.stream import Stream

FLOAT32 = np.dtype(np.float32)


class PackedNetwork(Packed):
    """A network ready to run. State is passed in and out, so any number of threads may call one at once."""

    @property
    def network(self) -> Network:
        """The weights, unpacked anew."""
        return self._unpack()

    def run(
        self,
        x: Array,
        state: StateLike | None = None,
        lengths: ArrayLike | None = None,
        mask: ArrayLike | None = None,
    ) -> tuple[Array, State]:
        """Runs a batch of sequences, and changes none of its arguments.

        Args:
            x: float32, (steps, batch, inputs).
            state: (h, c), each float32 of (layers x directions, batch, width) as in PyTorch; zeros by default.
                For a GRU or a plain RNN it is h alone, or a `State`.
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
                    h = np.zeros((self._cells, batch, self._h_width), FLOAT32)
                    c = np.zeros((self._cells, batch, self._c_width), FLOAT32) if self._c_width else None
                else:
                    given: Any = (state, None) if type(state) is np.ndarray else state
                    h, c = given
                    h, c = h.copy(), None if c is None else c.copy()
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

    def stream(self, state: StateLike | None = None) -> Stream:
        """A new stream, which carries its own state from call to call."""
        if self._looks_ahead:
            raise ValueError(
                "a bidirectional or reverse network cannot stream, as it needs the whole sequence; use run"
            )
        return Stream(self, state)

    def run_packed(self, data: Array, batch_sizes: ArrayLike, state: StateLike | None = None) -> tuple[Array, State]:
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

    def run_tensors(self, x: Any, h: Any, c: Any, batch_first: bool) -> tuple[Any, ...] | None:
        """y, h and any c, for a framework's tensors; None if they cannot be read directly or do not fit."""
        return self._native.run_tensors(x, h, c, batch_first)

    def step_tensors(self, x: Any, h: Any, c: Any) -> tuple[Any, ...] | None:
        """Likewise h and any c, after one step."""
        return self._native.step_tensors(x, h, c)

    def __repr__(self) -> str:
        units = f"{len(self._entry['layers'])} x {self._widths[-1]} {self._kind.family} units"
        sizes = f"{self._inputs} inputs, {units}, {self.nbytes:,} bytes"
        return f"<{type(self).__name__}: {sizes}, {self.isa}, {self.threads} thread(s)>"

    def _own_state(self, state: object, batch: int) -> State:
        """A checked copy, for a call to update in place."""
        own = State(copy_of_state(state, self._state_shapes(batch)))
        if self._is_dynamic:
            own.detector = copy_of_detector(state, memory_shape(*own.c.shape))
        return own

    def _state_shapes(self, batch: int) -> list[Shape]:
        return [(self._cells, batch, width) for width in self._widths]

    def _adopt(self, entry: Entry, native: Any) -> None:
        super()._adopt(entry, native)
        cells = [cell for layer in entry["layers"] for cell in layer]
        self._kind, self._cells = (
            kind_of(cells[0]),
            len(cells) + entry.get("spare_layers", 0) * len(entry["layers"][-1]),
        )
        self._h_width, self._c_width = native.h_width, native.c_width
        self._widths: tuple[int, ...] = (self._h_width, self._c_width)[: len(self._kind.state)]
        self._looks_ahead, self._ends_in_reverse = any(cell["reverse"] for cell in cells), cells[-1]["reverse"]
        self._is_dynamic = any("detector" in cell["recurrent"][-1] for cell in cells)
        self._repeats_output, self._processing_order = entry.get("repeats_output"), entry.get("processing_order")
        self._is_direct = not (self._is_dynamic or self._processing_order)
