"""Finds the code that a call of a model runs, and the variables that this code shares with the rest of the program."""

import gc
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache, partial
from types import CellType, CodeType, FrameType, FunctionType, ModuleType
from typing import Any, NamedTuple

from leanlstm.pytorch import compat
from leanlstm.pytorch.capture.assumptions import is_the_models, is_users
from leanlstm.pytorch.side_effects import Memory

MODEL, STARTED = "self", "started"  # the second is kept free for a flag
CACHED = type(cache(int))
NO_DATA = (ModuleType, property, classmethod)


class Variable(NamedTuple):
    get: Callable[[], Any]
    set: Callable[[Any], None]


class Variables:
    """Globals, the variables of closures and the attributes of classes. Making one calls the model, and undoes that.

    Attributes:
        code: the model's own, each with its globals.
        values: by name, and the model itself as `MODEL`. They are a view, which a call sees only within `in_place`.
    """

    def __init__(self, model: Any, call: Callable[[], object]) -> None:
        self.values: dict[str, Any] = {MODEL: model}
        self._variables: dict[str, Variable] = {}
        self._caches: set[Any] = set()
        ran: dict[CodeType, dict[str, Any]] = {}
        known: set[object] = set()
        memories = [Memory(model)]

        def note(frame: FrameType, *_: object) -> None:
            if frame.f_code in ran or not is_the_models(frame):
                return
            ran[frame.f_code] = frame.f_globals
            for key, name, variable in _shared(frame):
                if type(value := variable.get()) is CACHED:
                    self._caches.add(value)
                if key not in known and not (callable(value) or isinstance(value, NO_DATA)):
                    while name in (*self.values, STARTED):
                        name += "_"
                    self.values[name], self._variables[name] = value, variable
                    memories.append(Memory(value))
                known.add(key)

        earlier, collects = sys.gettrace(), gc.isenabled()
        gc.disable()  # a finaliser or a callback that it ran would pass for the model's code
        sys.settrace(note)
        try:
            call()
        finally:
            sys.settrace(earlier)
            if collects:
                gc.enable()
            self._assign(self.values)
            for memory in reversed(memories):
                memory.recall(thorough=True)
        self.code = ran

    @contextmanager
    def in_place(self) -> Iterator[None]:
        """Afterwards `values` has what the code assigned, and the program's variables are as they were."""
        earlier = {name: each.get() for name, each in self._variables.items()}
        self._assign(self.values)
        try:
            yield
        finally:
            self.values |= {name: each.get() for name, each in self._variables.items()}
            self._assign(earlier)
            for cached in self._caches if compat.in_export() else ():
                cached.cache_clear()  # it would keep the capture's stand-ins for tensors

    def _assign(self, values: dict[str, Any]) -> None:
        for name, variable in self._variables.items():
            if variable.get() is not values[name]:
                variable.set(values[name])


def _shared(frame: FrameType) -> Iterator[tuple[object, str, Variable]]:
    """What the frame's code may change, each with a key and its name."""
    code, names = frame.f_code, frame.f_globals
    used = [name for name in code.co_names if not name.startswith("__")]
    for name in filter(names.__contains__, used):
        yield (id(names), name), name, Variable(partial(names.get, name), partial(names.__setitem__, name))
    near = [*map(names.get, used), *frame.f_locals.values()]
    for cls in (base for each in near for base in (each if isinstance(each, type) else type(each)).__mro__):
        for name in filter(vars(cls).__contains__, used if is_users(cls.__module__) else ()):
            variable = Variable(partial(vars(cls).get, name), partial(setattr, cls, name))
            yield (cls, name), f"{cls.__name__}.{name}", variable
    # A comprehension's closure is made by the call itself.
    if set(code.co_freevars) - {"__class__"} and not code.co_name.endswith(("comp>", "genexpr>")):
        for function in (each for each in gc.get_referrers(code) if isinstance(each, FunctionType)):
            for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
                if name in frame.f_locals and _holds(cell, frame.f_locals[name]):  # other functions may share the code
                    yield (
                        id(cell),
                        name,
                        Variable(*(partial(each, cell, "cell_contents") for each in (getattr, setattr))),
                    )


def _holds(cell: CellType, value: object) -> bool:
    with suppress(ValueError):  # it may be empty
        return cell.cell_contents is value
    return False
