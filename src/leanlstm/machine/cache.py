"""Remembers measured machines, in the process and on disk. A cache that fails only costs a new measurement."""

import contextlib
import hashlib
import importlib.metadata
import os
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

from leanlstm.core.format.atomic import write_atomically
from leanlstm.machine.description import Machine
from leanlstm.machine.measure import measure
from leanlstm.machine.system import cache_sizes, cpu_name
from leanlstm.runtime import active_instruction_set, usable_cores
from leanlstm.runtime.cores import usable_threads

T = TypeVar("T")

_known: dict[str, Machine] = {}
_rough: dict[str, Machine] = {}


def probe(threads: int = 1, *, refresh: bool = False, brief: bool = False) -> Machine:
    """This machine, with `threads` threads. It is measured once, in a second or two, and again with `refresh`.

    If it is not known yet, `brief` takes a tenth of that for rougher figures, which are not written down.
    """
    name = file_name("machine", threads)
    machine = None if refresh else _known.get(name) or read(name, Machine.from_json)
    if machine is None and brief:
        machine = _rough[name] = _rough.get(name) or measure(int(threads), brief=True)
    else:
        if machine is None:
            machine = measure(int(threads))
            write(name, machine.to_json())
        _known[name] = machine
    return replace(machine, cores=usable_cores(), threads=int(threads))  # these belong to the process, not to the CPU


def file_name(kind: str, threads: int, *details: int) -> str:
    identity = cpu_name(), cache_sizes(), active_instruction_set().name, package_version(), usable_threads(threads)
    return f"{kind}-{hashlib.sha256(repr(identity + details).encode()).hexdigest()[:16]}.json"


def cache_folder() -> Path:
    if chosen := os.environ.get("LEANLSTM_CACHE"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "leanlstm")


def package_version() -> str:
    try:
        return importlib.metadata.version("leanlstm")
    except importlib.metadata.PackageNotFoundError:  # a source tree that was never installed
        return "unknown"


def read(name: str, parse: Callable[[str], T]) -> T | None:
    try:
        return parse((cache_folder() / name).read_text(encoding="utf-8"))
    except (OSError, ValueError, TypeError, AttributeError, RuntimeError):  # the last: the user has no home directory
        return None


def write(name: str, text: str) -> None:
    with contextlib.suppress(OSError, RuntimeError):
        cache_folder().mkdir(parents=True, exist_ok=True)
        write_atomically(cache_folder() / name, text.encode())
