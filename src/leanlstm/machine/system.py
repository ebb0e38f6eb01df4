"""What the operating system says about the CPU. Where it says nothing, that is an answer and no error."""

import contextlib
import platform
import re
import subprocess
import sys
from pathlib import Path

CPU_INFO = Path("/proc/cpuinfo")
CACHE_INFO = Path("/sys/devices/system/cpu/cpu0/cache")
SYSCTL_CACHES = {"L1": "hw.l1dcachesize", "L2": "hw.l2cachesize", "L3": "hw.l3cachesize"}
UNITS = {"": 1, "K": 2**10, "M": 2**20, "G": 2**30}


def cpu_name() -> str:
    """The CPU's name, with its model number: a hypervisor gives many generations one and the same name."""
    fields: dict[str, str] = {}
    with contextlib.suppress(OSError):
        for line in CPU_INFO.read_text(errors="replace").splitlines():
            key, _, value = line.partition(":")
            fields.setdefault(key.strip(), value.strip())
    name = fields.get("model name") or _sysctl("machdep.cpu.brand_string") or platform.processor()
    numbers = [f"{key} {fields[key]}" for key in ("cpu family", "model", "CPU part") if key in fields]
    name = name or platform.machine() or "unknown"
    return f"{name} ({', '.join(numbers).removeprefix('cpu ')})" if numbers else name


def cache_sizes() -> dict[str, int]:
    """Bytes of the data caches that one core sees, by name: "L1", "L2", "L3"."""
    sizes = {name: int(found) for name, key in SYSCTL_CACHES.items() if (found := _sysctl(key)).isdecimal()}
    for folder in CACHE_INFO.glob("index*"):
        with contextlib.suppress(OSError):
            kind, level, size = ((folder / name).read_text().strip() for name in ("type", "level", "size"))
            if kind != "Instruction" and (match := re.fullmatch(r"(\d+)([KMG]?)", size)):
                sizes[f"L{level}"] = int(match[1]) * UNITS[match[2]]
    return {name: size for name, size in sorted(sizes.items()) if size}


def _sysctl(key: str) -> str:
    if sys.platform == "darwin":
        with contextlib.suppress(OSError, subprocess.SubprocessError):
            command = ["/usr/sbin/sysctl", "-n", key]
            return subprocess.run(command, capture_output=True, text=True, timeout=5, check=True).stdout.strip()
    return ""
