"""Finds the modules and tensors that any object holds."""

import argparse
import sys
import weakref
from collections import deque
from collections.abc import Iterator
from types import MemberDescriptorType, SimpleNamespace
from typing import Any, NamedTuple

from torch import Tensor, nn

from leanlstm.core import qualified
from leanlstm.pytorch import compat

SEARCH_DEPTH = 5  # plain objects and containers that are looked through on the way to a module
ATOMS = (str, bytes, int, float, bool, type(None))
MODULE_INTERNALS = frozenset(vars(nn.Module())) | {"_leanlstm", *compat.FLAT_WEIGHTS}
CLOSED_PACKAGES = frozenset({*sys.stdlib_module_names, "torch", "numpy"})
LIGHTNING = ("lightning", "pytorch_lightning", "lightning_fabric")


def is_open(value: object) -> bool:
    """Whether the attributes of `value` belong to the model. Those of a lock, a class or a trainer do not."""
    if isinstance(value, nn.Module | SimpleNamespace | argparse.Namespace):
        return True
    if isinstance(value, type | Tensor) or _package_of(type(value)) in CLOSED_PACKAGES:
        return False
    # A trainer holds data, metrics and averaged copies, which come and go with it.
    return not any(
        cls.__name__ in ("Trainer", "Fabric") and _package_of(cls) in LIGHTNING for cls in type(value).__mro__
    )


def _package_of(cls: type) -> str:
    return str(cls.__module__).partition(".")[0]


def slots_of(value: object) -> dict[str, Any]:
    """The attributes that `value` keeps in `__slots__`."""
    declared = (vars(cls) for cls in type(value).__mro__ if "__slots__" in vars(cls))
    names = [name for members in declared for name, member in members.items() if type(member) is MemberDescriptorType]
    return {name: getattr(value, name) for name in names if hasattr(value, name)}


def held_by(value: object) -> list[tuple[Any, Any]]:
    """What `value` holds, by key, apart from plain values and from all that a module registers."""
    found: list[tuple[Any, Any]] = []
    if isinstance(value, dict):
        found += value.items()
    elif isinstance(value, list | tuple | deque):
        found += enumerate(value)
    if is_open(value):
        hidden = MODULE_INTERNALS if isinstance(value, nn.Module) else ()
        found += [item for item in (getattr(value, "__dict__", {}) | slots_of(value)).items() if item[0] not in hidden]
    return [(key, inner) for key, inner in found if type(inner) not in ATOMS]


def contents(value: object) -> Iterator[tuple[str, Any]]:
    """The same by name, without weak proxies, which pass for the object behind them but do not hold it."""
    return ((str(key), inner) for key, inner in held_by(value) if type(inner) not in weakref.ProxyTypes)


def reachable(model: object) -> Iterator[Any]:
    """`model`, and each value that it holds as far as modules are looked for."""
    entered, queue = {}, deque([(model, 0)])
    while queue:
        value, depth = queue.popleft()
        if id(value) not in entered:
            entered[id(value)] = value
            yield value
            if isinstance(value, nn.Module):
                queue += [(child, 0) for _, child in compat.children(value).items() if _is_held(child)]
                depth = 0
            if depth < SEARCH_DEPTH:
                queue += [(inner, depth + 1) for _, inner in contents(value)]


def find_modules(model: object) -> dict[nn.Module, list[str]]:
    """Every module within reach with all its names, the first being the one that `named_modules` gives."""
    if not (names := modules_in(model)):
        raise TypeError(f"expected a torch.nn.Module or an object that holds one, not {type(model).__name__}")
    return names


def modules_in(model: object) -> dict[nn.Module, list[str]]:
    """Likewise, where there may be none."""
    names: dict[nn.Module, list[str]] = {}
    entered = {}  # holds on to each object, so that its id is not used again
    queue = deque([("", model, 0)])
    while queue:
        name, value, depth = queue.popleft()
        if id(value) in entered:
            continue
        entered[id(value)] = value
        if not isinstance(value, nn.Module):
            if depth < SEARCH_DEPTH:
                queue += [(qualified(name, key), inner, depth + 1) for key, inner in contents(value)]
            continue
        for path, module in _registered(value, name, ()):
            if module not in names:
                entered[id(module)] = module
                queue += [(qualified(path, key), inner, 1) for key, inner in contents(module)]
            names.setdefault(module, []).append(path)
    return names


def _registered(module: nn.Module, name: str, ancestors: tuple[nn.Module, ...]) -> Iterator[tuple[str, nn.Module]]:
    """As `named_modules(remove_duplicate=False)`, but it ends when a child refers back to its parent."""
    yield name, module
    for key, child in compat.children(module).items():
        if _is_held(child) and child is not module and child not in ancestors:
            yield from _registered(child, qualified(name, key), (*ancestors, module))


def _is_held(child: object) -> bool:
    """PyTorch registers a proxy of a module, such as a child's of its parent, as if it were one."""
    return child is not None and type(child) not in weakref.ProxyTypes


class Slot(NamedTuple):
    """Where a module registers a parameter or a buffer."""

    module: nn.Module
    key: str
    is_parameter: bool

    @property
    def registry(self) -> dict[str, Any]:
        return compat.parameters(self.module) if self.is_parameter else compat.buffers(self.module)

    @property
    def tensor(self) -> Tensor | None:
        return self.registry[self.key]


def find_slots(modules: dict[nn.Module, list[str]]) -> dict[str, Slot]:
    return {
        qualified(names[0], key): Slot(module, key, registry is compat.parameters(module))
        for module, names in modules.items()
        for registry in (compat.parameters(module), compat.buffers(module))
        for key, _ in registry.items()  # a scripted module's registries cannot be iterated in any other way
    }


def find_ties(modules: dict[nn.Module, list[str]]) -> dict[str, str]:
    """For each tensor that is registered in several places, from each of its names to another."""
    groups: dict[int, list[str]] = {}
    for name, slot in find_slots(modules).items():
        if slot.tensor is not None:
            groups.setdefault(id(slot.tensor), []).append(name)
    return {name: group[name == group[0]] for group in groups.values() if len(group) > 1 for name in group}
