"""Finds the modules and tensors that any object holds, and copies such an object."""

import argparse
import copy
import sys
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from types import MemberDescriptorType, SimpleNamespace
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from leanlstm.adapters.pytorch import compat
from leanlstm.core import qualified

T = TypeVar("T")

SEARCH_DEPTH = 5  # plain objects and containers that are looked through on the way to a module
ATOMS = (str, bytes, int, float, bool, type(None))
MODULE_INTERNALS = frozenset(vars(nn.Module())) | {"_leanlstm", *compat.FLAT_WEIGHTS}


def is_open(value: object) -> bool:
    """Whether the attributes of `value` belong to the model. Those of a lock, a logger or a class do not."""
    if isinstance(value, nn.Module | SimpleNamespace | argparse.Namespace):
        return True
    package = str(type(value).__module__).partition(".")[0]
    return not isinstance(value, type | Tensor) and package not in {*sys.stdlib_module_names, "torch", "numpy"}


def slots_of(value: object) -> dict[str, Any]:
    """The attributes that `value` keeps in `__slots__`."""
    declared = (vars(cls) for cls in type(value).__mro__ if "__slots__" in vars(cls))
    names = [name for members in declared for name, member in members.items() if type(member) is MemberDescriptorType]
    return {name: getattr(value, name) for name in names if hasattr(value, name)}


def contents(value: object) -> Iterator[tuple[str, Any]]:
    """What `value` holds, by name, apart from plain values and from all that a module registers."""
    found: list[tuple[Any, Any]] = []
    if isinstance(value, dict):
        found += value.items()
    elif isinstance(value, list | tuple | deque):
        found += enumerate(value)
    if is_open(value):
        hidden = MODULE_INTERNALS if isinstance(value, nn.Module) else ()
        found += [item for item in (getattr(value, "__dict__", {}) | slots_of(value)).items() if item[0] not in hidden]
    return ((str(key), inner) for key, inner in found if type(inner) not in ATOMS)


def find_modules(model: object) -> dict[nn.Module, list[str]]:
    """Every module within reach with all its names, the first being the one that `named_modules` gives."""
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
    if not names:
        raise TypeError(f"expected a torch.nn.Module or an object that holds one, not {type(model).__name__}")
    return names


def _registered(module: nn.Module, name: str, ancestors: tuple[nn.Module, ...]) -> Iterator[tuple[str, nn.Module]]:
    """As `named_modules(remove_duplicate=False)`, but it ends when a child refers back to its parent."""
    yield name, module
    for key, child in compat.children(module).items():
        if child is not None and child is not module and child not in ancestors:
            yield from _registered(child, qualified(name, key), (*ancestors, module))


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


class _Detaching(TorchFunctionMode):
    """Lets `deepcopy` take tensors that have a history, such as a pruned weight or a remembered state."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func is Tensor.__deepcopy__ and not args[0].is_leaf:
            return args[0].detach().clone()
        return func(*args, **(kwargs or {}))


def detached_copy(value: T) -> T:
    """A deep copy whose tensors have no history, and are ordinary ones even if made in inference mode."""
    with torch.inference_mode(False), torch.no_grad(), _Detaching():
        return copy.deepcopy(value)


def copy_model(model: T, *, remedy: str = "pass inplace=True to work on the object itself") -> T:
    originals = find_modules(model)
    try:
        duplicate = detached_copy(model)
    except Exception as error:
        raise TypeError(f"this {type(model).__name__} cannot be copied ({error}); {remedy}") from error
    if any(module in originals and compat.parameters(module) for module in find_modules(duplicate)):
        raise TypeError(f"a copy of this {type(model).__name__} shares modules with the original; {remedy}")
    return duplicate
