"""How many cores this process may really use."""

import os
from collections.abc import Iterator
from contextlib import suppress
from itertools import product
from numbers import Integral
from pathlib import Path


def usable_cores(root: Path = Path("/")) -> int:
    """The least of the affinity mask and the cgroup quotas. `root` is where /proc and /sys are.

    A fractional quota is rounded down: threads that wait for each other every step stall when one is throttled.
    """
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, int(min([allowed, *_quotas(root)])))


def usable_threads(threads: int) -> int:
    """The threads to run on when the user asks for `threads`."""
    if isinstance(threads, bool) or not isinstance(threads, Integral):
        raise TypeError(f"threads must be a whole number, not {threads!r}")
    if threads < 1:
        raise ValueError(f"threads must be at least 1, not {threads}")
    return 1 if threads == 1 else min(int(threads), usable_cores())


def _quotas(root: Path) -> Iterator[float]:
    for folder in _cgroup_folders(root):
        for files in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
            with suppress(OSError, ValueError):  # no such controller, or "max"
                quota, period = map(int, " ".join((folder / name).read_text() for name in files).split())
                if quota > 0 and period > 0:
                    yield quota / period


def _cgroup_folders(root: Path) -> Iterator[Path]:
    """This process's groups and their ancestors, in both cgroup versions. In a container only the top may exist."""
    paths = [Path()]
    with suppress(OSError, ValueError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, name = line.split(":", 2)
            if not controllers or "cpu" in controllers.split(","):
                paths.append(Path(name.lstrip("/")))
    for mount, path in product((root / "sys/fs/cgroup" / name for name in ("", "cpu", "cpu,cpuacct")), paths):
        # A container's own group may be what is mounted, and the path then begins with steps that are not there.
        endings = (Path(*path.parts[first:]) for first in range(len(path.parts)))
        for group in {path, next((each for each in endings if (mount / each).is_dir()), path)}:
            yield from (mount / each for each in (group, *group.parents))
