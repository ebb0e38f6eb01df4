"""Lays an int4 factor out as native/kernels/nibbles.h reads it, and reads it back."""

import numpy as np

from leanlstm import _native
from leanlstm.core import Dense, Factor
from leanlstm.core.arrays import Array
from leanlstm.core.factors import from_nibbles, per_input, steps_shape, to_nibbles
from leanlstm.runtime.isa import InstructionSet
from leanlstm.runtime.memory import Arena
from leanlstm.runtime.vectors import PackedVector, first_sums, from_panels, output_order, to_panels

EIGHT = 2 * _native.QUAD  # inputs in a lane: a quad in the low halves of its bytes, and the next in the high ones


class PackedNibbles:
    """Panels as for int8. The steps lie apart, each as two equal bytes, and are left out if all are 1."""

    def __init__(self, factor: Dense, isa: InstructionSet, arena: Arena, gates: bool) -> None:
        assert factor.scales is not None
        assert factor.steps is not None
        self._lanes, (self._outputs, self._inputs) = isa.lanes, factor.values.shape
        self._order = output_order(self._outputs, isa.lanes, gates)
        levels = np.pad(factor.levels(), ((0, 0), (0, -self._inputs % EIGHT)))
        quads = levels.reshape(self._outputs, -1, 2, _native.QUAD)
        lanes = to_nibbles(quads[:, :, 0], quads[:, :, 1]).reshape(self._outputs, -1)
        self._weights = arena.add(self._in_panels(lanes.view(np.uint32)))
        self._steps = None
        if (factor.steps != 1).any():
            self._steps = arena.add(self._in_panels(factor.steps.repeat(2, axis=1).view(np.uint16)))
        self._scales = PackedVector(factor.scales, isa, arena, gates)
        self._starts = PackedVector(first_sums(factor.values), isa, arena, gates)

    def native(self) -> _native.Factor:
        addresses = self._weights.address, self._scales.slot.address, self._starts.slot.address
        steps = 0 if self._steps is None else self._steps.address
        return _native.Factor(_native.Precision.int4, self._inputs, self._outputs, *addresses, steps=steps)

    def unpack(self) -> tuple[Factor, ...]:
        lanes = self._from_panels(self._weights.read()).view(np.uint8).reshape(self._outputs, -1, _native.QUAD)
        levels = np.stack(from_nibbles(lanes), axis=2).reshape(self._outputs, -1)[:, : self._inputs]
        steps = np.ones(steps_shape(self._outputs, self._inputs), np.int8)
        if self._steps is not None:
            steps = self._from_panels(self._steps.read()).view(np.int8)[:, ::2]
        return (Dense(levels * per_input(steps, self._inputs), self._scales.unpack(), steps=steps),)

    def _in_panels(self, terms: Array) -> Array:
        padded = np.pad(terms[self._order], ((0, -self._outputs % self._lanes), (0, 0)))
        return to_panels(padded, _native.PANEL_VECTORS * self._lanes)

    def _from_panels(self, packed: Array) -> Array:
        padded = from_panels(packed, self._outputs + -self._outputs % self._lanes, _native.PANEL_VECTORS * self._lanes)
        return padded[np.argsort(self._order)]
