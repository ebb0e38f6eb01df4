"""Lays a block-sparse factor out as native/kernels/sparse.h reads it, and reads it back."""

import numpy as np

from leanlstm import _native
from leanlstm.core import GATES, Factor, Sparse
from leanlstm.core.arrays import Array
from leanlstm.core.blocks import BLOCK_INPUTS, BLOCK_OUTPUTS, as_blocks, from_blocks, padded_rows, unpadded_rows
from leanlstm.core.factors import from_nibbles, steps_shape, to_nibbles
from leanlstm.runtime.memory import Arena
from leanlstm.runtime.vectors import first_sums


class PackedSparse:
    """The same for every instruction set. The four gates' strips of the same units follow one another."""

    def __init__(self, factor: Sparse, arena: Arena) -> None:
        starts = None if factor.scales is None else first_sums(factor.values)
        self._shape, self._gates, self._precision = factor.values.shape, factor.gates, factor.precision
        self._grid = factor.kept.shape
        self._order = np.arange(len(factor.kept)).reshape(GATES if factor.gates else 1, -1).T.ravel()
        # A spare column of zeros evens out the strips of integers, which are read two blocks at a time.
        odd = factor.kept.sum(axis=1, keepdims=True) % 2 * (factor.scales is not None)
        kept = np.hstack([factor.kept, odd.astype(bool)])[self._order]
        strips, columns = np.nonzero(kept)
        real = columns < self._grid[1]
        blocks = np.zeros((len(strips), BLOCK_OUTPUTS, BLOCK_INPUTS), factor.values.dtype)
        blocks[real] = as_blocks(factor.values, factor.gates)[self._order[strips[real]], columns[real]]
        self._weights = arena.add(self._as_read(blocks))
        self._columns = arena.add((columns * real).astype(np.uint16))
        self._first_blocks = arena.add(np.concatenate([[0], kept.sum(axis=1).cumsum()]).astype(np.uint32))
        self._scales, self._starts = (
            None if each is None else arena.add(padded_rows(each, factor.gates)[self._order])
            for each in (factor.scales, starts)
        )

    def native(self) -> _native.Factor:
        scales, starts = (0 if slot is None else slot.address for slot in (self._scales, self._starts))
        outputs, inputs = self._shape
        described = _native.Precision[self._precision], inputs, outputs, self._weights.address, scales, starts
        return _native.Factor(
            *described, first_blocks=self._first_blocks.address, columns=self._columns.address, gates=self._gates
        )

    def unpack(self) -> tuple[Factor, ...]:
        strips = np.repeat(self._order, np.diff(self._first_blocks.read()))
        stored = self._as_blocks(self._weights.read())
        real = stored.any(axis=(1, 2))
        blocks = np.zeros((*self._grid, BLOCK_OUTPUTS, BLOCK_INPUTS), stored.dtype)
        blocks[strips[real], self._columns.read()[real]] = stored[real]
        scales = None
        if self._scales is not None:
            by_strip = self._scales.read().reshape(-1, BLOCK_OUTPUTS)[np.argsort(self._order)]
            scales = unpadded_rows(by_strip, self._shape[0], self._gates)
        steps = np.ones(steps_shape(*self._shape), np.int8) if self._precision == "int4" else None
        return (Sparse(from_blocks(blocks, self._shape, self._gates), scales, steps=steps, gates=self._gates),)

    def _as_read(self, blocks: Array) -> Array:
        """A lane takes an output's four int8 weights at once, or two blocks' of int4, but floats one by one."""
        if self._precision == "int4":
            return to_nibbles(blocks[::2], blocks[1::2])
        return np.ascontiguousarray(blocks if self._precision == "int8" else blocks.swapaxes(1, 2))

    def _as_blocks(self, read: Array) -> Array:
        if self._precision == "int4":
            read = np.stack(from_nibbles(read.reshape(-1, BLOCK_OUTPUTS * BLOCK_INPUTS)), axis=1)
        if read.dtype == np.int8:
            return read.reshape(-1, BLOCK_OUTPUTS, BLOCK_INPUTS)
        return read.reshape(-1, BLOCK_INPUTS, BLOCK_OUTPUTS).swapaxes(1, 2)
