"""Packs one cell of a network."""

from leanlstm import _native
from leanlstm.core import Cell, LinearMap
from leanlstm.runtime import schedule
from leanlstm.runtime.isa import InstructionSet
from leanlstm.runtime.memory import Arena
from leanlstm.runtime.packing import PackedChain, PackedTable, PackedVector


class PackedCell:
    """A shared projection of h is held by the cell that `gives` it; the next layer's cell has that one as `giver`."""

    def __init__(self, cell: Cell, isa: InstructionSet, arena: Arena, giver: "PackedCell | None", gives: bool) -> None:
        self._giver, self._reverse, self._schedule = giver, cell.reverse, schedule.schedule_cell(cell)
        taken, given = int(giver is not None), int(gives)
        plain = cell.gate is None
        self._input = PackedChain(cell.input.factors[taken:], isa, arena, gates=plain)
        self._shared: PackedChain = PackedChain(cell.recurrent.factors[:given], isa, arena)
        self._recurrent = PackedChain(cell.recurrent.factors[given:], isa, arena, gates=plain)
        self._gate = PackedChain(() if cell.gate is None else cell.gate.factors, isa, arena, gates=True)
        self._projection = PackedChain(() if cell.projection is None else cell.projection.factors, isa, arena)
        self._bias = PackedVector(cell.bias, isa, arena, gates=plain)
        self._gate_bias = None if cell.gate_bias is None else PackedVector(cell.gate_bias, isa, arena, gates=True)
        self._units, self._width = cell.units, cell.width
        self._places = None if cell.units is None else arena.add(cell.units.places)
        table = cell.input.table
        self._table = None if table is None else PackedTable(table, len(cell.bias), isa, arena)

    def native(self) -> _native.Cell:
        bias, gate_bias = (0 if each is None else each.slot.address for each in (self._bias, self._gate_bias))
        memo = _native.Memo() if self._table is None else self._table.native(self._input.native(), bias)
        chains = [
            chain.native() for chain in (self._input, self._recurrent, self._gate, self._projection, self._shared)
        ]
        places = 0 if self._places is None else self._places.address
        return _native.Cell(chains, memo, bias, gate_bias, places, self._width, self._reverse, *self._schedule)

    def unpack(self) -> Cell:
        taken = () if self._giver is None else self._giver._shared.unpack()
        projection, gate = self._projection.unpack(), self._gate.unpack()
        return Cell(
            LinearMap(taken + self._input.unpack(), None if self._table is None else self._table.unpack()),
            LinearMap(self._shared.unpack() + self._recurrent.unpack()),
            self._bias.unpack(),
            LinearMap(projection) if projection else None,
            self._reverse,
            LinearMap(gate) if gate else None,
            None if self._gate_bias is None else self._gate_bias.unpack(),
            self._units,
        )
