"""Bytes that must be kept but are seldom read, such as a session's own graph, which only saving needs again."""

import mmap
import tempfile

LEAST_ON_DISK = 1 << 22  # bytes; fewer are not worth an open file


class BytesOnDisk:
    """Many bytes wait in a nameless temporary file, and take no memory until they are read."""

    def __init__(self, content: bytes) -> None:
        self._held: bytes | mmap.mmap = content
        if len(content) >= LEAST_ON_DISK:
            try:
                with tempfile.TemporaryFile() as file:
                    file.write(content)
                    file.flush()
                    self._held = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
            except OSError:  # a container may have nowhere to write
                pass

    def read(self) -> bytes:
        content = self._held[:]
        if isinstance(self._held, mmap.mmap) and hasattr(mmap, "MADV_DONTNEED"):
            self._held.madvise(mmap.MADV_DONTNEED)
        return content
