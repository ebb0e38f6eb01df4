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
        self._input = PackedChain(cell.input.factors[taken:], isa, arena, gates=True)
        self._shared: PackedChain = PackedChain(cell.recurrent.factors[:given], isa, arena)
        self._recurrent = PackedChain(cell.recurrent.factors[given:], isa, arena, gates=True)
        self._projection = PackedChain(() if cell.projection is None else cell.projection.factors, isa, arena)
        self._bias = PackedVector(cell.bias, isa, arena, gates=True)
        table = cell.input.table
        self._table = None if table is None else PackedTable(table, len(cell.bias), isa, arena)

    def native(self) -> _native.Cell:
        bias = self._bias.slot.address
        memo = _native.Memo() if self._table is None else self._table.native(self._input.native(), bias)
        chains = self._input.native(), self._recurrent.native(), self._projection.native(), self._shared.native()
        return _native.Cell(*chains, memo, bias, self._reverse, *self._schedule)

    def unpack(self) -> Cell:
        taken, projection = () if self._giver is None else self._giver._shared.unpack(), self._projection.unpack()
        return Cell(
            LinearMap(taken + self._input.unpack(), None if self._table is None else self._table.unpack()),
            LinearMap(self._shared.unpack() + self._recurrent.unpack()),
            self._bias.unpack(),
            LinearMap(projection) if projection else None,
            self._reverse,
        )
