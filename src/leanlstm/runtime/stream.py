"""A sequence that arrives a piece at a time."""

from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike

from leanlstm.core import State
from leanlstm.core.arrays import Array
from leanlstm.core.state import StateLike
from leanlstm.runtime.arguments import describe, readable

if TYPE_CHECKING:
    from leanlstm.runtime.network import PackedNetwork

FLOAT32 = np.dtype(np.float32)


class Stream:
    """Owns the state of one sequence, or of one batch of them. How the input is cut into calls changes no bit.

    Its batch is that of the state that it starts from, or else of its first input. Streams of one engine are
    independent, and may run on different threads; one stream belongs to one thread at a time.
    """

    def __init__(self, engine: "PackedNetwork", state: StateLike | None = None) -> None:
        self._engine = engine
        self._state: State | None = None
        self.restore(state)

    @property
    def state(self) -> State | None:
        """A copy of the state; None until the batch is known."""
        return None if self._state is None else self._engine._own_state(self._state, self._state.h.shape[1])

    def step(self, frame: Array) -> Array:
        """One step: float32 (inputs,) to (outputs,), or (batch, inputs) to (batch, outputs)."""
        engine = self._engine
        if self._state is not None and type(frame) is np.ndarray and 0 < frame.ndim < 3:
            y = np.empty((*frame.shape[:-1], engine._outputs), FLOAT32)
            axes = (None, None) if frame.ndim == 1 else None
            if engine._native.run(frame[axes], y[axes], *self._state, self._state.detector, None, None):
                return y
        frame = readable(frame, "the frame", () if getattr(frame, "ndim", 0) == 1 else ("batch",), engine._inputs)
        return self.run(frame[None])[0]

    def run(self, block: Array, out: Array | None = None) -> Array:
        """Many steps: float32 (steps, inputs) or (steps, batch, inputs). With `out`, it allocates no array."""
        engine = self._engine
        batched = getattr(block, "ndim", 0) != 2
        block = readable(block, "the block", ("steps", "batch") if batched else ("steps",), engine._inputs)
        batch = block.shape[1] if batched else 1
        if self._state is not None and self._state[0].shape[1] != batch:
            raise ValueError(f"this stream has {self._state[0].shape[1]} row(s), not {batch}; reset() frees its batch")
        shape = (*block.shape[:-1], engine._outputs)
        if out is None:
            out = np.empty(shape, FLOAT32)
        else:
            _check_out(out, shape, block)
        state = self._state or engine._own_state(None, batch)
        x, y = (block, out) if batched else (block[:, None], out[:, None])
        accepted = engine._native.run(x, y, *state, state.detector, None, None)
        assert accepted
        self._state = state
        return out

    def reset(self, rows: ArrayLike | None = None) -> None:
        """Starts `rows` again from zero. Without `rows`, the stream is as new, and takes any batch."""
        self._state = None if rows is None or self._state is None else self._state.reset(rows)

    def copy(self) -> "Stream":
        """A stream that goes on from here on its own."""
        return Stream(self._engine, self._state)

    __copy__ = copy

    def restore(self, saved: "Stream | StateLike | None") -> None:
        """Goes back to an earlier `copy()` or `state`."""
        state = saved._state if isinstance(saved, Stream) else saved
        if state is None:
            self._state = None
            return
        shape: tuple[int, ...] = getattr(state[0] if isinstance(state, tuple | list) and state else state, "shape", ())
        self._state = self._engine._own_state(state, shape[1] if len(shape) == 3 else 1)


def _check_out(out: object, shape: tuple[int, ...], block: Array) -> None:
    if not isinstance(out, np.ndarray) or out.dtype != FLOAT32:
        raise TypeError(f"out must be a NumPy array of float32 of shape {shape}, not {describe(out)}")
    if out.shape != shape:
        raise ValueError(f"out must have shape {shape}, not {out.shape}")
    adjacent = out.size == 0 or shape[-1] == 1 or out.strides[-1] == out.itemsize
    if not (adjacent and out.flags.writeable and out.flags.aligned):
        raise ValueError("out must be writable and aligned, with each row's values adjacent")
    if np.may_share_memory(out, block) and np.shares_memory(out, block):
        raise ValueError("out must not overlap the block")
