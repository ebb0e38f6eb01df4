"""Checks the heaps in which HDF5 keeps text. The library never returns from one with an entry of no length."""

import os
import struct
from typing import IO

SIGNATURE = b"GCOL\x01\0\0\0"
HEAP = struct.Struct("<8sQ")  # signature, size
ENTRY = struct.Struct("<H6xQ")  # number, size. Number 0 is free space, whose size includes this header


class CheckedHdf5File:
    """What h5py asks of a file. It looks through each heap as the library begins to read it."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file, self._size = file, file.seek(0, os.SEEK_END)
        self.seek, self.tell = file.seek, file.tell

    def read(self, count: int = -1) -> bytes:
        start, data = self.tell(), self._file.read(count)
        if data.startswith(SIGNATURE):
            self._check(start)
            self.seek(start + len(data))
        return data

    def _check(self, start: int) -> None:
        end, at = start + self._header(HEAP, start)[1], start + HEAP.size
        while at + ENTRY.size <= end:
            number, size = self._header(ENTRY, at)
            length = ENTRY.size + size + -size % 8 if number else size
            if length < ENTRY.size or at + length > end:
                raise ValueError("it is damaged: the entries of an HDF5 heap do not add up")
            at += length

    def _header(self, layout: struct.Struct, at: int) -> tuple[object, int]:
        if at + layout.size > self._size:
            raise ValueError("it is damaged or cut short: an HDF5 heap runs past its end")
        self.seek(at)
        first, size = layout.unpack(self._file.read(layout.size))
        return first, size
