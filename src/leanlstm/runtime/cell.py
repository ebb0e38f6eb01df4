"""Packs one cell of a network."""

from leanlstm import _native
from leanlstm.core import Cell, Dense, Dynamic, LinearMap
from leanlstm.core.detector import Detector
from leanlstm.runtime import schedule
from leanlstm.runtime.isa import InstructionSet
from leanlstm.runtime.memory import Arena
from leanlstm.runtime.packing import PackedChain, PackedTable
from leanlstm.runtime.variant import PackedVariant
from leanlstm.runtime.vectors import PackedVector


class PackedCell:
    """A shared projection of h is held by the cell that `gives` it; the next layer's cell has that one as `giver`."""

    def __init__(self, cell: Cell, isa: InstructionSet, arena: Arena, giver: "PackedCell | None", gives: bool) -> None:
        self._giver, self._reverse, self._schedule = giver, cell.reverse, schedule.schedule_cell(cell)
        taken, given = int(giver is not None), int(gives)
        plain = cell.gate is None
        self._input = PackedChain(cell.input.factors[taken:], isa, arena, gates=plain)
        self._shared: PackedChain = PackedChain(cell.recurrent.factors[:given], isa, arena)
        *earlier, last = cell.recurrent.factors[given:]
        self._detector = None if cell.dynamic is None else cell.dynamic.detector
        last, *lower = (last,) if cell.dynamic is None else cell.dynamic.planes()
        self._recurrent = PackedChain((*earlier, last), isa, arena, gates=plain)
        self._lower = PackedChain(tuple(lower), isa, arena, gates=True)
        self._gate = PackedChain(() if cell.gate is None else cell.gate.factors, isa, arena, gates=True)
        self._projection = PackedChain(() if cell.projection is None else cell.projection.factors, isa, arena)
        self._bias = PackedVector(cell.bias, isa, arena, gates=plain)
        self._gate_bias = None if cell.gate_bias is None else PackedVector(cell.gate_bias, isa, arena, gates=True)
        self._units, self._width = cell.units, cell.width
        self._places = None if cell.units is None else arena.add(cell.units.places)
        self._variant = None if cell.variant is None else PackedVariant(cell.variant, isa, arena)
        table = cell.input.table
        self._table = None if table is None else PackedTable(table, len(cell.bias), isa, arena)

    def native(self) -> _native.Cell:
        bias, gate_bias = (0 if each is None else each.slot.address for each in (self._bias, self._gate_bias))
        memo = _native.Memo() if self._table is None else self._table.native(self._input.native(), bias)
        chains = self._input, self._recurrent, self._lower, self._gate, self._projection, self._shared
        rule = self._detector or Detector()
        detector = _native.Detector(
            rule.margin, rule.profile_steps, rule.stable_steps, rule.peak_steps, rule.peaks, rule.threshold
        )
        places = 0 if self._places is None else self._places.address
        return _native.Cell(
            [chain.native() for chain in chains],
            detector,
            None if self._variant is None else self._variant.native(),
            memo,
            bias,
            gate_bias,
            places,
            self._width,
            self._reverse,
            *self._schedule,
        )

    def unpack(self) -> Cell:
        taken = () if self._giver is None else self._giver._shared.unpack()
        projection, gate = self._projection.unpack(), self._gate.unpack()
        *earlier, last = self._shared.unpack() + self._recurrent.unpack()
        if self._detector is not None:
            (lower,) = self._lower.unpack()
            assert isinstance(last, Dense)
            assert isinstance(lower, Dense)
            last = Dynamic.of_planes(last, lower, self._detector)
        return Cell(
            LinearMap(taken + self._input.unpack(), None if self._table is None else self._table.unpack()),
            LinearMap((*earlier, last)),
            self._bias.unpack(),
            LinearMap(projection) if projection else None,
            self._reverse,
            LinearMap(gate) if gate else None,
            None if self._gate_bias is None else self._gate_bias.unpack(),
            self._units,
            None if self._variant is None else self._variant.unpack(),
        )
