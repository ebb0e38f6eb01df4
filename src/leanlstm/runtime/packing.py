"""Lays weights out as the kernels read them (see native/kernels.h), and reads them back.

Packing loses nothing, so an engine keeps no other copy of its weights.
"""

import numpy as np

from leanlstm import _native
from leanlstm.core import Dense, Diagonal, Factor, Sparse
from leanlstm.core.arrays import Array
from leanlstm.core.blocks import GATES
from leanlstm.runtime.isa import InstructionSet
from leanlstm.runtime.memory import Arena
from leanlstm.runtime.nibbles import PackedNibbles
from leanlstm.runtime.sparse import PackedSparse
from leanlstm.runtime.vectors import PackedVector, first_sums, from_panels, output_order, to_panels


class PackedRows:
    """A float32 matrix row by row, each padded with zeros to a multiple of `lanes`."""

    def __init__(self, values: Array, lanes: int, arena: Arena) -> None:
        self._width = values.shape[1]
        self.stride = self._width + -self._width % lanes
        self.slot = arena.add(np.pad(values, ((0, 0), (0, self.stride - self._width))))

    def unpack(self) -> Array:
        return self.slot.read().reshape(-1, self.stride)[:, : self._width]


class PackedDense:
    """A matrix, with the diagonals that come before it if the gates share it."""

    def __init__(self, factor: Dense, diagonal: Factor | None, isa: InstructionSet, arena: Arena, gates: bool) -> None:
        self._isa, self._gates, self._precision = isa, gates, factor.precision
        self._outputs, self._inputs = factor.values.shape
        self._diagonals = None if diagonal is None else PackedRows(diagonal.values, isa.lanes, arena)
        self._padded_outputs = self._outputs + -self._outputs % isa.lanes
        self._panel = (_native.PANEL_VECTORS if diagonal is None else 1) * isa.lanes
        group = 1 if factor.scales is None else _native.QUAD  # the weights that one lane multiplies at a time
        values = np.zeros((self._padded_outputs, self._inputs + -self._inputs % group), factor.precision)
        values[: self._outputs, : self._inputs] = factor.values[output_order(self._outputs, isa.lanes, gates)]
        self._weights = arena.add(to_panels(values.view(f"u{values.itemsize * group}"), self._panel))
        self._scales = None if factor.scales is None else PackedVector(factor.scales, isa, arena, gates)
        self._starts = None if factor.scales is None else PackedVector(first_sums(factor.values), isa, arena, gates)

    def native(self) -> _native.Factor:
        scales, starts = (0 if each is None else each.slot.address for each in (self._scales, self._starts))
        precision = _native.Precision[self._precision]
        copies, diagonals = (1, 0) if self._diagonals is None else (GATES, self._diagonals.slot.address)
        shape = self._inputs, copies * self._outputs
        return _native.Factor(precision, *shape, self._weights.address, scales, starts, diagonals=diagonals)

    def unpack(self) -> tuple[Factor, ...]:
        values = from_panels(self._weights.read(), self._padded_outputs, self._panel).view(self._precision)
        values = values[np.argsort(output_order(self._outputs, self._isa.lanes, self._gates)), : self._inputs]
        dense = Dense(values, None if self._scales is None else self._scales.unpack(), self._diagonals is not None)
        return (dense,) if self._diagonals is None else (Diagonal(self._diagonals.unpack()), dense)


class PackedChain:
    """Some factors in a row, or none. `gates` says that the last one's outputs are the gates of a cell."""

    def __init__(self, factors: tuple[Factor, ...], isa: InstructionSet, arena: Arena, gates: bool = False) -> None:
        self._factors: list[PackedDense | PackedNibbles | PackedSparse] = []
        for index, factor in enumerate(factors):
            if isinstance(factor, Sparse):
                self._factors.append(PackedSparse(factor, arena))
            elif isinstance(factor, Dense) and factor.each_gate:
                self._factors.append(PackedDense(factor, factors[index - 1], isa, arena, gates=False))
            elif isinstance(factor, Dense):
                last = gates and index == len(factors) - 1
                plain = factor.steps is None
                self._factors.append(
                    PackedDense(factor, None, isa, arena, last) if plain else PackedNibbles(factor, isa, arena, last)
                )

    def native(self) -> list[_native.Factor]:
        return [factor.native() for factor in self._factors]

    def unpack(self) -> tuple[Factor, ...]:
        return tuple(factor for packed in self._factors for factor in packed.unpack())


class PackedTable:
    """A table's rows, with room for their results and for the index that finds them (see native/memo.h)."""

    SLOTS_PER_ENTRY = 2  # at half full, a search looks at two or three slots

    def __init__(self, table: Array, outputs: int, isa: InstructionSet, arena: Arena) -> None:
        self._isa, self._entries, self._stride = isa, len(table), outputs + -outputs % isa.lanes
        self._keys = PackedRows(table, 1, arena)
        self._results = arena.add_zeros(self._entries * self._stride, np.dtype(np.float32))
        self._slots = arena.add_zeros(self.SLOTS_PER_ENTRY * self._entries, np.dtype(np.uint64))

    def native(self, chain: list[_native.Factor], bias: int) -> _native.Memo:
        """Computes the results with the kernels that would otherwise compute them at each call."""
        results = self._results.address, self._stride
        slots = self._slots.address, self.SLOTS_PER_ENTRY * self._entries
        return _native.Memo(self._isa.name, chain, bias, self._entries, self._keys.slot.address, *results, *slots)

    def unpack(self) -> Array:
        return self._keys.unpack()
