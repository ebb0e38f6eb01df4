"""One aligned, read-only block for all the weights of an engine."""

import mmap
from contextlib import suppress

import numpy as np

from leanlstm import _native
from leanlstm.core.arrays import Array

HUGE_PAGE = 2 << 20


class Arena:
    """Collects arrays, and then lays them out side by side."""

    def __init__(self) -> None:
        self._pending: list[tuple[int, Array]] = []
        self._memory = np.empty(0, np.uint8)
        self.nbytes = 0

    def add(self, array: Array) -> "Slot":
        self._pending.append((self.nbytes, array))
        return self.add_zeros(array.size, array.dtype)

    def add_zeros(self, size: int, dtype: np.dtype[np.generic]) -> "Slot":
        """Room that the extension fills, once, after `seal`."""
        slot = Slot(self, self.nbytes, size, dtype)
        self.nbytes += -(-size * dtype.itemsize // _native.LINE) * _native.LINE
        return slot

    def seal(self) -> None:
        self._memory = _allocate(self.nbytes)
        while self._pending:
            offset, array = self._pending.pop()
            self._memory[offset : offset + array.nbytes] = array.reshape(-1).view(np.uint8)
        self._memory.flags.writeable = False


class Slot:
    """Where an array lies in its arena. It can be read once that is sealed."""

    def __init__(self, arena: Arena, offset: int, size: int, dtype: np.dtype[np.generic]) -> None:
        self._arena, self._span, self._dtype = arena, slice(offset, offset + size * dtype.itemsize), dtype

    def read(self) -> Array:
        return self._arena._memory[self._span].view(self._dtype)

    @property
    def address(self) -> int:
        return self.read().ctypes.data


def _allocate(size: int) -> Array:
    """Huge pages where they are whole: they spare TLB misses, and spread weights evenly over the sets of L2."""
    if size < HUGE_PAGE or not hasattr(mmap, "MADV_HUGEPAGE"):
        memory = np.zeros(size + _native.LINE, np.uint8)
        start = -memory.ctypes.data % _native.LINE
        return memory[start : start + size]
    pages = mmap.mmap(-1, size + HUGE_PAGE, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    memory = np.frombuffer(pages, np.uint8)
    start = -memory.ctypes.data % HUGE_PAGE
    with suppress(OSError):  # a kernel without them
        whole = size // HUGE_PAGE * HUGE_PAGE
        pages.madvise(mmap.MADV_HUGEPAGE, start, whole)
        pages.madvise(mmap.MADV_NOHUGEPAGE, start + whole)
    return memory[start : start + size]
