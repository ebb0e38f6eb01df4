"""What packed networks and packed maps have in common."""

import json
from typing import Any, Self

from leanlstm import _native
from leanlstm.core import Part
from leanlstm.core.files import ModelFile
from leanlstm.core.format.container import from_buffers, to_buffers
from leanlstm.core.format.manifest import Builder, Describer, Entry
from leanlstm.runtime.cores import usable_threads
from leanlstm.runtime.isa import active_instruction_set


class Packed:
    """Weights laid out for one instruction set. Immutable, so threads may share it and a copy is itself.

    The extension owns them. It takes a part as a file would describe it, and gives the same arrays back.
    """

    def __init__(self, part: Part, *, threads: int = 1) -> None:
        describer, options = Describer(), self._choose(threads)
        entry = describer.part(part, "part")
        self._adopt(entry, _native.pack(json.dumps(entry), to_buffers(describer.arrays), *options))

    @classmethod
    def _from_file(cls, file: ModelFile, name: str, *, threads: int = 1) -> Self:
        """Its weights never pass through Python."""
        packed = cls.__new__(cls)
        packed._adopt(file.entries[name], file.native.pack(json.dumps(name), *packed._choose(threads)))
        return packed

    @property
    def isa(self) -> str:
        """The instruction set that runs it."""
        return self._isa

    @property
    def threads(self) -> int:
        """The most threads that a call uses. Affinity, quota and the size of the call may make it fewer."""
        return self._threads

    @property
    def nbytes(self) -> int:
        """The bytes of weights that it holds."""
        return self._native.nbytes

    def _choose(self, threads: int) -> tuple[str, int]:
        usable = usable_threads(threads)
        self._isa, self._threads = active_instruction_set().name, int(threads)
        return self._isa, usable

    def _adopt(self, entry: Entry, native: Any) -> None:
        self._entry, self._native = entry, native
        self._inputs: int = native.inputs
        self._outputs: int = native.outputs

    def _unpack(self) -> Any:
        return Builder(from_buffers(self._native.unpack())).part(self._entry)

    def __copy__(self) -> Self:
        return self

    def __deepcopy__(self, memo: dict[int, object]) -> Self:
        return self

    def __getstate__(self) -> tuple[Part, int]:
        return self._unpack(), self._threads  # the packing may not suit the CPU that loads it

    def __setstate__(self, state: tuple[Part, int]) -> None:
        Packed.__init__(self, state[0], threads=state[1])
