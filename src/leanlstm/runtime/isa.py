"""The instruction sets that kernels were built for, and the choice among them."""

from dataclasses import dataclass
from functools import cache

from leanlstm import _native


@dataclass(frozen=True)
class InstructionSet:
    name: str
    lanes: int  # floats in a vector
    supported: bool  # by this CPU and operating system
    emulated: bool  # another instruction set's tiles; for tests


def instruction_sets() -> dict[str, InstructionSet]:
    """All that were built, slowest first."""
    return {fields[0]: InstructionSet(*fields) for fields in _native.instruction_sets()}


def active_instruction_set() -> InstructionSet:
    """The one that LEANLSTM_ISA names, or else the fastest that this CPU runs."""
    return _named(_native.active_instruction_set())


@cache
def _named(name: str) -> InstructionSet:
    return instruction_sets()[name]
