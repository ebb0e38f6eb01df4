"""A map's outputs, and the values that go with them, in the order in which the kernels want those."""

import numpy as np

from leanlstm import _native
from leanlstm.core import GATES
from leanlstm.core.arrays import Array
from leanlstm.runtime.isa import InstructionSet
from leanlstm.runtime.memory import Arena


def output_order(outputs: int, lanes: int, gates: bool) -> Array:
    """Which output each packed one is. With `gates`, the four gates of every `lanes` units lie together."""
    if not gates:
        return np.arange(outputs)
    return np.argsort(np.arange(outputs) % (outputs // GATES) // lanes, kind="stable")


def to_panels(terms: Array, width: int) -> Array:
    """(outputs, terms) as one run: `width` outputs at a time, with those outputs side by side for each term."""
    return np.concatenate([terms[start : start + width].T for start in range(0, len(terms), width)], axis=None)


def from_panels(packed: Array, outputs: int, width: int) -> Array:
    """The reverse of `to_panels`."""
    panels = packed.reshape(outputs, -1)
    terms = np.empty_like(panels)
    for start in range(0, outputs, width):
        terms[start : start + width] = panels[start : start + width].reshape(terms.shape[1], -1).T
    return terms


def first_sums(levels: Array) -> Array:
    """Per output, what cancels the offset that the kernels add to each rounded activation."""
    return -_native.LEVEL_OFFSET * levels.sum(axis=1, dtype=np.int32)


class PackedVector:
    """A value per output, such as a bias, in packed order and padded to whole vectors."""

    def __init__(self, values: Array, isa: InstructionSet, arena: Arena, gates: bool) -> None:
        self._layout = (len(values), isa.lanes, gates)
        self.slot = arena.add(np.pad(values[output_order(*self._layout)], (0, -len(values) % isa.lanes)))

    def unpack(self) -> Array:
        return self.slot.read()[np.argsort(output_order(*self._layout))]
