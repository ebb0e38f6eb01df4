"""Lays weights out as the kernels read them (see native/kernels.h), and reads them back.

Packing loses nothing, so an engine keeps no other copy of its weights.
"""

import numpy as np

from leanlstm import _native
from leanlstm.core import Dense, LinearMap
from leanlstm.core.arrays import Array
from leanlstm.core.factors import GATES
from leanlstm.runtime.isa import InstructionSet
from leanlstm.runtime.memory import Arena


def output_order(outputs: int, lanes: int, gates: bool) -> Array:
    """Which output each packed one is. With `gates`, the four gates of every `lanes` units lie together."""
    if not gates:
        return np.arange(outputs)
    return np.argsort(np.arange(outputs) % (outputs // GATES) // lanes, kind="stable")


class PackedVector:
    """A value per output, such as a bias, in packed order and padded to whole vectors."""

    def __init__(self, values: Array, isa: InstructionSet, arena: Arena, gates: bool) -> None:
        self._layout = (len(values), isa.lanes, gates)
        self.slot = arena.add(np.pad(values[output_order(*self._layout)], (0, -len(values) % isa.lanes)))

    def unpack(self) -> Array:
        return self.slot.read()[np.argsort(output_order(*self._layout))]


class PackedDense:
    def __init__(self, factor: Dense, isa: InstructionSet, arena: Arena, gates: bool) -> None:
        self._isa, self._gates, self._precision = isa, gates, factor.precision
        self._outputs, self._inputs = factor.outputs, factor.inputs
        self._group = 1 if factor.scales is None else _native.QUAD
        values = np.zeros(self._padded_shape(), factor.precision)
        values[: self._outputs, : self._inputs] = factor.values[output_order(self._outputs, isa.lanes, gates)]
        terms = self._as_terms(values)
        packed = np.concatenate([terms[rows].T for rows in self._panels()], axis=None)
        self._weights = arena.add(self._offset(packed))
        self._scales = None if factor.scales is None else PackedVector(factor.scales, isa, arena, gates)

    def native(self) -> _native.Factor:
        scales = 0 if self._scales is None else self._scales.slot.address
        precision = _native.Precision[self._precision]
        return _native.Factor(precision, self._inputs, self._outputs, self._weights.address, scales)

    def unpack(self) -> Dense:
        values = np.empty(self._padded_shape(), self._precision)
        terms, packed = self._as_terms(values), self._offset(self._weights.read())
        for rows in self._panels():
            terms[rows] = packed.reshape(terms.shape)[rows].reshape(terms.shape[1], -1).T
        values = values[np.argsort(output_order(self._outputs, self._isa.lanes, self._gates)), : self._inputs]
        return Dense(values, None if self._scales is None else self._scales.unpack())

    def _padded_shape(self) -> tuple[int, int]:
        return self._outputs + -self._outputs % self._isa.lanes, self._inputs + -self._inputs % self._group

    def _panels(self) -> list[slice]:
        width = _native.PANEL_VECTORS * self._isa.lanes
        return [slice(start, start + width) for start in range(0, self._outputs, width)]

    def _as_terms(self, values: Array) -> Array:
        """A view in which the weights that one lane multiplies at a time are one element."""
        return values.view(f"u{values.itemsize * self._group}")

    def _offset(self, terms: Array) -> Array:
        """Adding 128 to a byte flips its top bit, and so does taking it off again."""
        return terms ^ np.uint32(self._isa.weight_offset * 0x01010101) if self._precision == "int8" else terms


class PackedMap:
    """`gates` says that the map's outputs are the gates of a cell."""

    def __init__(self, linear_map: LinearMap, isa: InstructionSet, arena: Arena, gates: bool) -> None:
        last = len(linear_map.factors) - 1
        self._factors = [
            PackedDense(factor, isa, arena, gates and index == last) for index, factor in enumerate(linear_map.factors)
        ]

    def native(self) -> list[_native.Factor]:
        return [factor.native() for factor in self._factors]

    def unpack(self) -> LinearMap:
        return LinearMap(tuple(factor.unpack() for factor in self._factors))
