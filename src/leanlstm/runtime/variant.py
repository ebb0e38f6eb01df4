"""Packs what sets a cell apart from the plain one."""

import math
from dataclasses import replace

from leanlstm import _native
from leanlstm.core import Variant
from leanlstm.runtime.isa import InstructionSet
from leanlstm.runtime.memory import Arena
from leanlstm.runtime.packing import PackedRows


class PackedVariant:
    def __init__(self, variant: Variant, isa: InstructionSet, arena: Arena) -> None:
        self._settings = replace(variant, peepholes=None)
        self._peepholes = None if variant.peepholes is None else PackedRows(variant.peepholes, isa.lanes, arena)

    def native(self) -> _native.Variant:
        settings = self._settings
        gates, candidate, cell = (
            _native.Activation(_native.Curve[each.name], each.alpha, each.beta) for each in settings.activations
        )
        peepholes = 0 if self._peepholes is None else self._peepholes.slot.address
        return _native.Variant(gates, candidate, cell, settings.clip or math.inf, peepholes, settings.coupled)

    def unpack(self) -> Variant:
        return replace(self._settings, peepholes=None if self._peepholes is None else self._peepholes.unpack())
