"""Reads and replaces the values inside containers, dataclasses and modules, each known by its path."""

import copy
from collections import deque
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any, TypeAlias

from torch import nn

from leanlstm.pytorch import compat
from leanlstm.pytorch.traversal import MODULE_INTERNALS, is_open, slots_of

Path: TypeAlias = tuple[Any, ...]
"""Keys, places and names of attributes."""


def members(value: Any) -> dict[Any, Any] | None:
    """What a container or a plain object holds. None for anything else."""
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, tuple | list | deque):
        return dict(zip(getattr(value, "_fields", range(len(value))), value, strict=True))
    if not is_open(value):
        return None
    found = getattr(value, "__dict__", {}) | slots_of(value)
    if isinstance(value, nn.Module):
        found = {key: inner for key, inner in found.items() if key not in MODULE_INTERNALS}
        found |= {key: inner for registry in _registries(value) for key, inner in registry.items()}
    return found


def flattened(root: Any, *, shared_once: bool = False) -> dict[Path, Any]:
    """`root` and all that it holds, each before its members. An object is entered once a path, or once in all."""
    found: dict[Path, Any] = {}
    entered: set[int] = set()

    def enter(path: Path, value: Any) -> None:
        found[path] = value
        if id(value) not in entered and (inside := members(value)):
            entered.add(id(value))
            for key, inner in inside.items():
                enter((*path, key), inner)
            if not shared_once or isinstance(value, tuple):
                entered.remove(id(value))

    enter((), root)
    return found


def replaced(root: Any, values: Mapping[Path, Any], own: Callable[[Any], Any] = copy.copy) -> Any:
    """`root` with those values at their paths. Each mutable object on the way is changed after `own` has had it."""
    if () in values or not values:
        return values.get((), root)
    by_key: dict[Any, dict[Path, Any]] = {}
    for (key, *rest), value in values.items():
        by_key.setdefault(key, {})[tuple(rest)] = value
    inside = members(root) or {}
    new = {key: replaced(inside.get(key), below, own) for key, below in by_key.items()}
    if isinstance(root, tuple):
        return getattr(type(root), "_make", type(root))((inside | new).values())
    root = dict(root) if isinstance(root, Mapping) and not isinstance(root, MutableMapping) else own(root)
    for key, value in new.items():
        registries = _registries(root) if isinstance(root, nn.Module) else []
        holder = next((each for each in registries if key in each), root)
        if holder is not root or isinstance(root, MutableMapping | list | deque):
            holder[key] = value
        else:
            object.__setattr__(root, key, value)
    return root


def dotted(path: Path) -> str:
    return ".".join(map(str, path))


def _registries(module: nn.Module) -> list[dict[str, Any]]:
    return [compat.parameters(module), compat.buffers(module), compat.children(module)]
