"""Remembers measured machines, in the process and on disk. A cache that fails only costs a new measurement."""

import contextlib
import hashlib
import importlib.metadata
import os
from dataclasses import replace
from pathlib import Path

from leanlstm.core.atomic import write_atomically
from leanlstm.machine.description import Machine
from leanlstm.machine.measure import measure
from leanlstm.machine.system import cache_sizes, cpu_name
from leanlstm.runtime import active_instruction_set, usable_cores
from leanlstm.runtime.cores import usable_threads

_known: dict[str, Machine] = {}


def probe(threads: int = 1, *, refresh: bool = False) -> Machine:
    """This machine, with `threads` threads. It is measured once, in a second or two, and again with `refresh`."""
    identity = (cpu_name(), cache_sizes(), active_instruction_set().name, package_version(), usable_threads(threads))
    name = f"machine-{hashlib.sha256(repr(identity).encode()).hexdigest()[:16]}.json"
    machine = None if refresh else _known.get(name) or _read(name)
    if machine is None:
        machine = measure(int(threads))
        _write(name, machine)
    _known[name] = machine
    return replace(machine, cores=usable_cores(), threads=int(threads))  # these belong to the process, not to the CPU


def cache_folder() -> Path:
    if chosen := os.environ.get("LEANLSTM_CACHE"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "leanlstm")


def package_version() -> str:
    try:
        return importlib.metadata.version("leanlstm")
    except importlib.metadata.PackageNotFoundError:  # a source tree that was never installed
        return "unknown"


def _read(name: str) -> Machine | None:
    try:
        return Machine.from_json((cache_folder() / name).read_text(encoding="utf-8"))
    except (OSError, ValueError, RuntimeError):  # RuntimeError: the user has no home directory
        return None


def _write(name: str, machine: Machine) -> None:
    with contextlib.suppress(OSError, RuntimeError):
        cache_folder().mkdir(parents=True, exist_ok=True)
        write_atomically(cache_folder() / name, machine.to_json().encode())
