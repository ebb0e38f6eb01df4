"""The instruction sets that kernels were built for, and the choice among them."""

import os
from dataclasses import dataclass

from leanlstm import _native


@dataclass(frozen=True)
class InstructionSet:
    name: str
    lanes: int  # floats in a vector
    supported: bool  # by this CPU and operating system
    emulated: bool  # portable code with a wider instruction set's tiles; for tests


def instruction_sets() -> dict[str, InstructionSet]:
    """All that were built, slowest first."""
    return {fields[0]: InstructionSet(*fields) for fields in _native.instruction_sets()}


def active_instruction_set() -> InstructionSet:
    """The one that LEANLSTM_ISA names, or else the fastest that this CPU runs."""
    usable = {name: found for name, found in instruction_sets().items() if found.supported}
    forced = os.environ.get("LEANLSTM_ISA", "").strip().lower()
    if not forced:
        return list(usable.values())[-1]
    if forced not in usable:
        problem = "which this CPU cannot run" if forced in instruction_sets() else "which is no instruction set of ours"
        raise ValueError(f"LEANLSTM_ISA is {forced!r}, {problem}; choose from {', '.join(reversed(usable))}")
    return usable[forced]
