"""What packed networks and packed maps have in common."""

from typing import Any, Self

from leanlstm.core import Part
from leanlstm.runtime.cores import usable_threads
from leanlstm.runtime.isa import active_instruction_set
from leanlstm.runtime.memory import Arena


class Packed:
    """Weights laid out for one instruction set. Immutable, so threads may share it and a copy is itself."""

    def __init__(self, threads: int) -> None:
        self._usable_threads = usable_threads(threads)
        self._threads = int(threads)
        self._isa = active_instruction_set()
        self._arena = Arena()

    @property
    def isa(self) -> str:
        """The instruction set that runs it."""
        return self._isa.name

    @property
    def threads(self) -> int:
        """The most threads that a call uses. Affinity, quota and the size of the call may make it fewer."""
        return self._threads

    @property
    def nbytes(self) -> int:
        """The bytes of weights that it holds."""
        return self._arena.nbytes

    def _pack(self, part: Any) -> None:
        raise NotImplementedError

    def _unpack(self) -> Part:
        raise NotImplementedError

    def __copy__(self) -> Self:
        return self

    def __deepcopy__(self, memo: dict[int, object]) -> Self:
        return self

    def __getstate__(self) -> tuple[Part, int]:
        return self._unpack(), self._threads  # the packing may not suit the CPU that loads it

    def __setstate__(self, state: tuple[Part, int]) -> None:
        Packed.__init__(self, state[1])
        self._pack(state[0])
