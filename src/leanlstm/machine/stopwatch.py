"""Elapsed time, less what a thread spent waiting for a core that other processes held.

Processor time would also leave out sleep, reading files and waiting for other threads, which are part of a call.
"""

import contextlib
import os
import threading
from collections.abc import Callable
from pathlib import Path
from time import perf_counter, thread_time
from typing import Self

THREADS = Path("/proc/self/task")  # on Linux, the second field of each one's schedstat is its wait in nanoseconds
MOST_LOST = 0.15  # of the elapsed time


class Stopwatch:
    """For the thread that makes it."""

    def __init__(self) -> None:
        self._own = str(threading.get_native_id())
        try:
            self._file: int | None = os.open(THREADS / self._own / "schedstat", os.O_RDONLY)
        except OSError:
            self._file = None
        self._start, self._cpu_start, self._others_start = perf_counter(), thread_time(), self._others_waits()
        self._own_start = self._wait()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._file is not None:
            os.close(self._file)

    def time(self, call: Callable[[], object], repeats: int) -> float:
        """Seconds for each of so many calls in a row."""
        cpu, wait, start = thread_time(), self._wait(), perf_counter()
        for _ in range(repeats):
            call()
        took, waited = perf_counter() - start, self._wait() - wait
        if waited:  # some of it may have fallen just outside the calls
            took = max(took - waited, min(took, thread_time() - cpu))
        return took / repeats

    @property
    def shared(self) -> bool:
        """Whether this thread has had to take turns on its core, since the stopwatch was made."""
        return self._wait() - self._own_start > MOST_LOST * (perf_counter() - self._start)

    @property
    def disturbed(self) -> bool:
        """Whether time was lost, since it was made, that it could not take out.

        That is so if our other threads waited for cores, or if this one stood still and the system does not say why.
        """
        elapsed = perf_counter() - self._start
        if self._file is None:
            return thread_time() - self._cpu_start < (1 - MOST_LOST) * elapsed
        waits = [wait - self._others_start.get(thread, 0.0) for thread, wait in self._others_waits().items()]
        return max(waits, default=0.0) > MOST_LOST * elapsed

    def _wait(self) -> float:
        return 0.0 if self._file is None else _seconds(os.pread(self._file, 128, 0))

    def _others_waits(self) -> dict[str, float]:
        waits = {}
        for thread in () if self._file is None else os.listdir(THREADS):
            with contextlib.suppress(OSError):  # it has ended
                waits[thread] = _seconds((THREADS / thread / "schedstat").read_bytes())
        return {thread: wait for thread, wait in waits.items() if thread != self._own}


def _seconds(schedstat: bytes) -> float:
    return int(schedstat.split()[1]) * 1e-9
