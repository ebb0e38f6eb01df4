"""Finds what a call changes in a model, so that it can be passed in and out as state."""

from collections import deque
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor

from leanlstm.adapters.pytorch import compat
from leanlstm.adapters.pytorch.export.assumptions import expression
from leanlstm.adapters.pytorch.export.nesting import Path, dotted, flattened, members, replaced
from leanlstm.adapters.pytorch.export.recording import Program
from leanlstm.adapters.pytorch.export.values import SharingBuilder, Translation, Value
from leanlstm.adapters.pytorch.side_effects import Memory

NUMBERS = {bool: torch.bool, int: torch.int64, float: torch.float32}
ABSENT = object()
MOST_NAMES = 8


class State:
    """Tries the model, and leaves it as it was.

    Args:
        call: gives the model's outputs for the sample, or for other values.

    Attributes:
        changed: the paths of all that calls change.
        repeats: whether a call gives the same outputs whatever came before it.
        candidates: the tensors and numbers among the changed that a later call might read, as they are at its start.
    """

    def __init__(self, model: Any, call: Callable[[bool], Sequence[Any]]) -> None:
        self._model = model
        self._fresh = self._start = Memory(model)
        first = call(False)
        with suppress(Exception):  # a model may refuse values in any way
            call(True)
        self.repeats = _are_equal(first, call(False))
        self.changed: list[Path] = []
        self.candidates: dict[Path, Tensor] = {}
        self._growing: list[Path] = []
        self._first: dict[Path, Any] = {}
        if self._fresh.changes(thorough=True):
            self._follow(call)
        self.reset()

    @property
    def changed_names(self) -> str:
        """For a message."""
        paths = (next((each for each in self._growing if path[: len(each)] == each), path) for path in self.changed)
        return ", ".join(repr(dotted(path)) for path in [*dict.fromkeys(paths)][:MOST_NAMES])

    def reset(self) -> None:
        self._fresh.recall(thorough=True)

    def current(self, paths: Collection[Path]) -> list[Tensor]:
        """What the model holds there now, as tensors. Zeros stand for what it does not hold yet."""
        found = flattened(self._model, shared_once=True) if paths else {}
        return [
            _as_tensor(found[path], self.candidates[path])
            if isinstance(found.get(path), Tensor | int | float | torch.SymInt | torch.SymFloat | torch.SymBool)
            else torch.zeros_like(self.candidates[path])
            for path in paths
        ]

    def starts_at_zero(self, path: Path) -> bool:
        first = self._first.get(path)
        return first is None or not torch.as_tensor(first).any()

    def prepare(self) -> None:
        """Brings the model to where a capture starts: after one call if it has a state, since a first may differ."""
        self._start.recall(thorough=True)

    def install(self, carried: Mapping[Path, Tensor]) -> None:
        """Inside a capture. Tensors that are not carried are copied, as a call may write to them."""
        if not self.changed:
            return
        held = flattened(self._model, shared_once=True)
        values: dict[Path, Any] = {path: _WriteOnly(dotted(path)) for path in self._growing if path in held}
        for path in self.candidates:
            if isinstance(held.get(path), Tensor):
                values[path] = carried.get(path, held[path]).clone()
            elif path in carried:
                values[path] = carried[path].item()
        replaced(self._model, values, own=lambda each: each)

    def surprises(self) -> list[str]:
        """After a capture, the names of what it changed and the calls on real values did not. Sizes do not count."""
        if not self._start.changes():
            return []
        after = flattened(self._model, shared_once=True)
        self.prepare()
        before = flattened(self._model, shared_once=True)
        return [
            dotted(path)
            for path, value in after.items()
            if members(value) is None
            and not any(path[: len(known)] == known for known in (*self.changed, *self._growing))
            and not (isinstance(value, torch.SymInt) and not compat.depends_on_values(expression(value)))
            and _differs(before.get(path, ABSENT), value)
        ]

    def _follow(self, call: Callable[[bool], Sequence[Any]]) -> None:
        self.reset()
        fresh = _Snapshot(self._model)
        call(False)
        used, after_one = _Snapshot(self._model), Memory(self._model)
        call(False)
        later = _Snapshot(self._model)
        with suppress(Exception):
            call(True)
        moving = used.changes(later) + later.changes(_Snapshot(self._model))
        self.changed = list(dict.fromkeys(fresh.changes(used) + moving))
        self._first = fresh.copies
        self._growing = [path for path, size in used.sizes.items() if later.sizes.get(path, size) != size]
        # What only the first call changes, in a model that repeats, is a cache, which the capture fills itself.
        self._start, start, paths = (self._fresh, fresh, moving) if self.repeats else (after_one, used, self.changed)
        for path in paths:
            value = start.copies.get(path)
            if isinstance(value, (Tensor, *NUMBERS)) and not any(path[: len(each)] == each for each in self._growing):
                self.candidates[path] = value if isinstance(value, Tensor) else torch.tensor(value)


def followed_axes(first_call: Program, states: int) -> list[dict[int, tuple[int, int]]]:
    """For each state that it gives, the axes that have the size of an input's, as the batch does, with that one's."""
    if first_call.failure is not None:
        return [{}] * states
    sizes = {
        expression(size): (at, axis)
        for at, node in enumerate(first_call.nodes[: len(first_call.symbols)])
        for axis, size in enumerate(node.meta["val"].shape)
        if not isinstance(expression(size), int)
    }
    shapes = [map(expression, node.meta["val"].shape) for node in first_call.results]
    return [{axis: sizes[size] for axis, size in enumerate(shape) if size in sizes} for shape in shapes]


def with_rows_of_inputs(
    builder: SharingBuilder, state: int, shape: Sequence[int], followed: Mapping[int, tuple[int, int]], name: str
) -> int:
    """A stream starts with one row of zeros, which stands for as many as its first call has."""
    if not followed:
        return state
    t, given = Translation(builder, {}), Value(state)
    sizes = {axis: t("gather", t("shape", Value(at)), own, 0) for axis, (at, own) in followed.items()}
    wanted = [sizes.get(axis, size) for axis, size in enumerate(shape)]

    def spread() -> list[int]:
        reason = f"the state {name!r} does not fit the sizes of this call; reset the stream first. Its shape is"
        first, found = [1 if axis in followed else size for axis, size in enumerate(shape)], given
        for holds in t("equal", t("shape", given), first), t("equal", given, t.like(given, 0)):
            found = t.require(found, t("subtract", holds, 1), reason, t("shape", given))
        return [t.number(t("expand", found, wanted))]

    fits = t.reshaped(t("product", t("equal", t("shape", given), wanted), [0]), [])
    return builder.branch(t.number(fits), lambda: [state], spread)[0]


class _Snapshot:
    def __init__(self, model: Any) -> None:
        found = flattened(model, shared_once=True)
        self._leaves = {path: value for path, value in found.items() if members(value) is None}
        self.sizes = {path: len(value) for path, value in found.items() if isinstance(value, list | dict | deque)}
        self.copies = {path: _copy(value) for path, value in self._leaves.items()}
        self._versions = {path: compat.version(each) for path, each in self._leaves.items() if isinstance(each, Tensor)}

    def changes(self, later: "_Snapshot") -> list[Path]:
        def has_changed(path: Path) -> bool:
            value = self._leaves.get(path, ABSENT)
            if _differs(value, later._leaves.get(path, ABSENT)) or self._versions.get(path) != later._versions.get(
                path
            ):
                return True
            return isinstance(value, Tensor | np.ndarray) and not _are_equal([self.copies[path]], [later.copies[path]])

        return list(filter(has_changed, self._leaves | later._leaves))


class _WriteOnly:
    """Stands for a container that grows with every call. As long as it is only a log, it can be left out."""

    def __init__(self, name: str) -> None:
        self._name = name

    def append(self, *_: Any) -> "_WriteOnly":
        return self

    def _read(self, *_: Any) -> NoReturn:
        raise TypeError(f"it reads {self._name!r}, which grows between calls; keep the state in tensors of fixed shape")

    extend = appendleft = update = __setitem__ = __iadd__ = append
    __getattr__ = __getitem__ = __iter__ = __len__ = __contains__ = __add__ = __eq__ = _read
    __hash__ = object.__hash__


def _as_tensor(value: Any, like: Tensor) -> Tensor:
    return value.detach() if isinstance(value, Tensor) else torch.scalar_tensor(value, dtype=like.dtype)


def _copy(value: Any) -> Any:
    return (
        value.detach().clone()
        if isinstance(value, Tensor)
        else value.copy()
        if isinstance(value, np.ndarray)
        else value
    )


def _differs(first: Any, second: Any) -> bool:
    """A float that is computed anew counts, since the same sample gives it the same value."""
    is_plain = type(first) is type(second) and isinstance(first, int | str | torch.device)
    return first != second if is_plain else first is not second


def _are_equal(first: Sequence[Any], second: Sequence[Any]) -> bool:
    def content(value: Any) -> tuple[Any, bytes]:
        if isinstance(value, Tensor):
            return value.shape, value.to_dense().flatten().contiguous().view(torch.uint8).numpy().tobytes()
        return value.shape, value.tobytes()

    return list(map(content, first)) == list(map(content, second))
