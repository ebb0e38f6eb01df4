"""The forward and backward pass of one cell, on NumPy arrays. native/training/pass.h has the notation.

Sequences are packed rows, (rows, features), of which step t has those from starts[t] to starts[t + 1].
"""

from collections.abc import Collection, Mapping
from typing import NamedTuple

import numpy as np

from leanlstm import _native
from leanlstm.core import Kind
from leanlstm.core.arrays import Array
from leanlstm.runtime.isa import InstructionSet, active_instruction_set

SUMS = 4  # of a unit: the input's product adds to the first of them, and the recurrent one to the last
CHUNK_ROWS = 256  # enough for a matrix product to outweigh reading the weights
LEAST_CHUNK_STEPS = 8  # the full tape keeps c once a chunk
PARALLEL_WORK = 1 << 22  # multiply-adds in a chunk; less is over before the threads have met

aligned = _native.aligned  # see native/training/block.h
view_rows = _native.view_rows  # see native/bindings/python/tensors.h


class Weights(NamedTuple):
    """The rows of each matrix are the sums that it adds to, in their order. `bias` has all the sums."""

    input: Array
    recurrent: Array
    bias: Array | None
    feedback: Array | None


class Record(NamedTuple):
    """What the forward pass leaves to the backward one. It has `gates` and `marks`, or `compact`, or no tape."""

    x: Array
    h: Array
    u: Array
    first_u: Array
    gates: Array | None
    marks: Array | None
    compact: Array | None


class Carried(NamedTuple):
    """The state, or its gradient: a row for each of the batch."""

    h: Array
    u: Array
    c: Array

    def named(self, prefix: str) -> dict[str, Array]:
        return {f"{prefix}_h": self.h, f"{prefix}_u": self.u, f"{prefix}_c": self.c}


class CellPasses:
    """Both passes of one call. Without feedback, `u` is `h` in whatever they take and give.

    A kind of cell without a c takes its first h there as well, and gives the two shares of that gradient apart.
    """

    def __init__(self, kind: Kind, starts: Array, hidden: int, *, reverse: bool, threads: int) -> None:
        self._starts, self._hidden, self._reverse, self._threads = starts, hidden, reverse, threads
        self._kind = kind
        self._isa: InstructionSet = active_instruction_set()
        self._batch, self._width = int(starts[1]), self._padded(hidden)
        self._chunk_steps = chunk_steps(self._batch)

    def forward(self, weights: Weights, x: Array, u: Array, c: Array, tape: str | None) -> tuple[Record, Carried]:
        """`tape` is "full", "compact" or None."""
        h = aligned(len(x), self._hidden)
        gates = marks = compact = None
        if tape == "full":
            chunks = -(-(len(self._starts) - 1) // self._chunk_steps)
            gates, marks = aligned(len(x), SUMS * self._width), aligned(chunks * self._batch, self._width)
        elif tape == "compact":
            compact = aligned(len(x), _native.compact_bytes(self._kind.name, self._width) // 4).view(np.uint8)
        fed = h if weights.feedback is None else aligned(len(x), u.shape[1])
        record = Record(x, h, fed, u, gates, marks, compact)
        state = self.carry(weights, None, u, c)
        _native.train_forward(*self.arguments(weights, record._asdict() | state.named("state")))
        return record, self.unpadded(state, u.shape[1])

    def backward(
        self, weights: Weights, record: Record, given: dict[str, Array | None], wanted: Collection[str]
    ) -> tuple[dict[str, Array], Carried]:
        """The gradients of those that are `wanted` of x and the weights, and that of the first state.

        Args:
            given: gradients, or None for zeros, of the sequences "h" and "u" and of "last_h", "last_u" and "last_c".
        """
        found = {"x": aligned(*record.x.shape)} if "x" in wanted else {}
        sums = self.zero_gradients(weights, wanted)
        last_u = given.get("last_h" if weights.feedback is None else "last_u")
        carried = self.carry(weights, given.get("last_h"), last_u, given.get("last_c"))
        named = {f"d_{name}": each for name, each in (given | found | sums).items()}
        _native.train_backward(*self.arguments(weights, record._asdict() | named | carried.named("carried")))
        return found | self.unpadded_gradients(weights, sums), self.unpadded(carried, record.u.shape[1])

    def zero_gradients(self, weights: Weights, wanted: Collection[str]) -> dict[str, Array]:
        """Of those weights, padded as the kernels add to them."""
        found = {}
        for name, each in zip(Weights._fields, weights, strict=True):
            if name in wanted and each is not None:
                rows = len(each) if name == "feedback" else len(each) // self._hidden * self._width
                is_matrix = each.ndim == 2
                found[name] = (
                    aligned(rows, self._padded(each.shape[1]), zeroed=True) if is_matrix else np.zeros(rows, "f")
                )
        return found

    def unpadded_gradients(self, weights: Weights, sums: dict[str, Array]) -> dict[str, Array]:
        def unpadded(name: str, values: Array) -> Array:
            if values.shape == (shape := getattr(weights, name).shape):
                return values
            if name != "feedback":
                values = values.reshape(len(values) // self._width, self._width, -1)[:, : self._hidden]
            return np.ascontiguousarray(values[..., : shape[1]] if shape[1:] else values).reshape(shape)

        return {name: unpadded(name, values) for name, values in sums.items()}

    def arguments(
        self, weights: Weights, more: Mapping[str, Array | None]
    ) -> tuple[tuple[str, str, bool, int, int], dict[str, Array | None]]:
        arrays = {"starts": self._starts, **more, "feedback": weights.feedback}
        for name, each in zip(Weights._fields, weights[:-1], strict=False):
            arrays[name] = None if each is None else self._with_padded_units(each)
        rows = min(int(self._starts[-1]), self._chunk_steps * self._batch)
        threads = max(1, min(self._threads, 2 * rows * (weights.input.size + weights.recurrent.size) // PARALLEL_WORK))
        return (self._isa.name, self._kind.name, self._reverse, self._chunk_steps, threads), arrays

    def _with_padded_units(self, values: Array) -> Array:
        if self._width == self._hidden:
            return np.ascontiguousarray(values)
        padded = np.zeros((len(values) // self._hidden, self._width, *values.shape[1:]), np.float32)
        padded[:, : self._hidden] = values.reshape(-1, self._hidden, *values.shape[1:])
        return padded.reshape(-1, *values.shape[1:])

    def carry(self, weights: Weights, h: Array | None, u: Array | None, c: Array | None) -> Carried:
        def padded(values: Array | None, width: int) -> Array:
            # Rows an odd number of cache lines apart fall in different sets.
            rows = aligned(self._batch, (-(-width // 16) | 1) * 16, zeroed=True)[:, : self._padded(width)]
            if values is not None:
                rows[:, :width] = values
            return rows

        fed = padded(u, weights.recurrent.shape[1])
        return Carried(fed if weights.feedback is None else padded(h, self._hidden), fed, padded(c, self._hidden))

    def unpadded(self, carried: Carried, fed: int) -> Carried:
        h, u, c = carried
        own = u[:, :fed].copy()
        return Carried(own if h is u else h[:, : self._hidden].copy(), own, c[:, : self._hidden].copy())

    def _padded(self, width: int) -> int:
        return -(-width // self._isa.lanes) * self._isa.lanes


def product(left: Array, right: Array, threads: int) -> Array:
    """Of two matrices. One that lies as its transpose is not copied."""
    isa, (rows, terms), outputs = active_instruction_set(), left.shape, right.shape[1]
    arrays = {}
    for name, side in ("left", left), ("right", right):
        turned = side.flags.f_contiguous and not side.flags.c_contiguous
        arrays[name + "_t" * turned] = np.require(side.T if turned else side, requirements=["C", "A"])
    out = arrays["out"] = aligned(rows, -(-outputs // isa.lanes) * isa.lanes, zeroed="left_t" in arrays)
    _native.train_product(isa.name, threads, rows, terms, outputs, arrays)
    return out[:, :outputs]


def chunk_steps(batch: int) -> int:
    return max(LEAST_CHUNK_STEPS, CHUNK_ROWS // batch)


def tape_bytes(kind: Kind, tape: str, hidden: int) -> int:
    """For one row and step, at most."""
    lanes = active_instruction_set().lanes
    width = -(-hidden // lanes) * lanes
    if tape == "compact":
        return _native.compact_bytes(kind.name, width)
    return 4 * SUMS * width + 4 * width // LEAST_CHUNK_STEPS
