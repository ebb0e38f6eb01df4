"""Sees by which methods a search enters a model, and reads from the model's code which other ways lead to its parts."""

import dis
import inspect
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from itertools import pairwise
from types import CodeType, FrameType
from typing import Any, NamedTuple

from torch import Tensor, nn

from leanlstm.calls.ways import OtherWays
from leanlstm.compress.narrow import is_narrowed
from leanlstm.core import Network, Part, maps_of
from leanlstm.pytorch import compat
from leanlstm.pytorch.patching.classes import code_of
from leanlstm.pytorch.patching.guard import guard
from leanlstm.pytorch.survey import Survey
from leanlstm.pytorch.traversal import CLOSED_PACKAGES, LIGHTNING, is_open, reachable

LIBRARIES = CLOSED_PACKAGES | {"leanlstm", *LIGHTNING}
CALLS = ("forward", "__call__")


class Method(NamedTuple):
    owner: Any
    name: str
    member: Any

    @property
    def code(self) -> CodeType:
        return inspect.unwrap(self.member).__code__


class EntryPoints:
    """Of a working model, whose modules are `found`. It keeps `ways` up to date with the calls that it has watched."""

    def __init__(self, model: object, found: Survey, ways: OtherWays) -> None:
        self._model, self._found, self._ways = model, found, ways
        owners = [each for each in reachable(model) if is_open(each)]
        self._methods = [method for owner in owners for method in _methods_of(owner)]
        self._tensors = [each for each in reachable(model) if isinstance(each, Tensor)]
        self._has_leftovers = False
        self._entered: dict[tuple[int, CodeType], list[tuple[str, Any]]] = {}  # with the arguments, by name

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Notes each method that is called from outside the model."""
        codes, earlier = {method.code for method in self._methods}, sys.gettrace()
        outside = set(_stack(sys._getframe()))

        def note(frame: FrameType, event: Any, argument: Any) -> Any:
            if frame.f_code in codes and all(up in outside or up.f_code not in codes for up in _stack(frame.f_back)):
                names, _, keywords, values = inspect.getargvalues(frame)
                given = [(name, values[name]) for name in names[1:]] + ([(f"**{keywords}", None)] if keywords else [])
                self._entered.setdefault((id(values[names[0]]) if names else 0, frame.f_code), given)
            return earlier and earlier(frame, event, argument)

        sys.settrace(note)
        try:
            yield
        finally:
            sys.settrace(earlier)
        self._update()

    def note_leftovers(self) -> None:
        """Directly after a call of a model that keeps no state."""
        # Pruning, norms and weight dropout compute a weight for each call.
        computing = {*self._found.targets.values(), *filter(compat.forward_pre_hooks, self._found.modules)}
        known = {*map(id, self._tensors), *(id(each) for module in computing for each in vars(module).values())}
        self._has_leftovers = any(isinstance(each, Tensor) and id(each) not in known for each in reachable(self._model))
        self._update()

    def guard(self, result: Survey, parts: Mapping[str, Part]) -> None:
        """Guards each of the result's submodules that has only some of a reduced network and its readers."""
        groups = [{name, *readers} for name, readers in self._ways.readers.items() if _is_reduced(parts.get(name))]
        callers = {code.co_qualname for _, code in self._entered}
        entered = {owner for owner, _ in self._entered}
        for name, module in self._found.by_name.items():
            if module is not self._model and id(module) not in entered and callers:
                inside = {part for part in parts if part.startswith(f"{name}.")}
                if any(group & inside and group - inside for group in groups):
                    guard(result.by_name[name], name, callers)

    def _update(self) -> None:
        self._ways.exposed = self._exposed()
        if self._ways.exposed and not self._entered:  # the caller's own code runs the layers, and sees their values
            self._ways.unknown, self._ways.exposed = f"{min(self._ways.exposed.values())} may show its units", {}
        if options := [name for given in self._entered.values() for name, value in given if _is_an_option(value)]:
            self._ways.unknown = f"the model takes {options[0]}, which other calls may use to show or set its units"

    def _exposed(self) -> dict[str, str]:
        if self._has_leftovers:
            return dict.fromkeys(self._found.targets, "the tensors that a call leaves in the model")
        for name, module in self._found.by_name.items():
            if module is not self._model and compat.forward_hooks(module):
                return dict.fromkeys(self._found.targets, f"the forward hook of {name}")
        for name, value in (each for given in self._entered.values() for each in given):
            if isinstance(value, bool | str):
                return dict.fromkeys(self._found.targets, f"another value of the argument {name}")
        others = [each for each in self._methods if (id(each.owner), each.code) not in self._entered]
        mentions = [(each, _attributes_used(each.member)) for each in others]
        exposed = {}
        for part, module in self._found.targets.items():
            leading = {key for name in self._found.modules[module] for key in name.split(".")}
            while more := {each.name for each, used in mentions if used & leading} - leading - {*CALLS}:
                leading |= more
            for each, used in mentions:
                is_public = each.owner is self._model if each.name in CALLS else not each.name.startswith("_")
                if is_public and used & leading:
                    exposed[part] = f"{each.code.co_qualname}()"
        return exposed


def _methods_of(owner: object) -> Iterator[Method]:
    """Those that the user wrote, and the `forward` of a container such as nn.Sequential."""
    is_container = isinstance(owner, nn.Module) and compat.children(owner).items()
    for name in dict.fromkeys(name for cls in type(owner).__mro__ for name in vars(cls)):
        member = inspect.getattr_static(type(owner), name)
        if inspect.isfunction(member) and inspect.isfunction(function := inspect.unwrap(member)):
            package = str(function.__module__).partition(".")[0]
            if package not in LIBRARIES or (name == "forward" and is_container):
                yield Method(owner, name, member)


def _attributes_used(member: Any) -> set[str]:
    """Those that end a chain: `self.lstm(x)` uses `lstm`, as does `self.lstm.forward(x)`, but not `self.lstm.bias`."""
    used = set()
    for code in code_of(member):
        steps = [each for each in dis.get_instructions(code) if each.opname != "EXTENDED_ARG"]
        loads = [each.argval if each.opname in ("LOAD_ATTR", "LOAD_METHOD") else None for each in steps]
        used |= {name for name, after in pairwise(loads) if name and after in (None, *CALLS)}
    return used - {*CALLS}


def _is_an_option(value: object) -> bool:
    return value is None or isinstance(value, int | float)


def _is_reduced(part: Part | None) -> bool:
    """Whether it lacks units, layers or weights. Only what its readers make of its values is then checked."""
    if not isinstance(part, Network):
        return False
    thinned = any(each.factors[1:] or each.density is not None for each in maps_of(part).values())
    return thinned or is_narrowed(part) or part.spare_layers > 0


def _stack(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None:
        yield frame
        frame = frame.f_back
