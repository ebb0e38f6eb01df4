"""Packs finished networks for this CPU and runs them. The only package that imports the extension."""

from leanlstm.runtime.affine import PackedAffine
from leanlstm.runtime.cores import usable_cores
from leanlstm.runtime.graph import PackedGraph, pack
from leanlstm.runtime.isa import InstructionSet, active_instruction_set, instruction_sets
from leanlstm.runtime.lookup import look_up
from leanlstm.runtime.network import PackedNetwork
from leanlstm.runtime.stream import Stream

__all__ = [
    "InstructionSet",
    "PackedAffine",
    "PackedGraph",
    "PackedNetwork",
    "Stream",
    "active_instruction_set",
    "instruction_sets",
    "look_up",
    "pack",
    "usable_cores",
]
