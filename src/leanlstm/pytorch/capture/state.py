"""Finds what a call changes in a model, so that it can be passed in and out as state."""

from collections import deque
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor, fx

from leanlstm.pytorch import compat
from leanlstm.pytorch.capture import variables
from leanlstm.pytorch.capture.assumptions import expression
from leanlstm.pytorch.capture.nesting import Path, dotted, flattened, members, replaced
from leanlstm.pytorch.capture.recording import Program, tensors_in
from leanlstm.pytorch.capture.recording import name_of as operator_name
from leanlstm.pytorch.capture.stand_ins import WriteOnly
from leanlstm.pytorch.capture.values import SharingBuilder, Translation, Value
from leanlstm.pytorch.side_effects import Memory

NUMBERS = {bool: torch.bool, int: torch.int64, float: torch.float32}
ABSENT = object()
MOST_NAMES = 8
STARTED: Path = (variables.STARTED,)
ZEROS, UNCHANGED = ("zeros", "zeros_like", "new_zeros"), ("clone", "detach", "detach_", "to")


class State:
    """Tries the model, and leaves it as it was.

    Args:
        roots: the model and the variables that it shares, as `Variables.values` has them.
        call: gives the model's outputs for the sample, or for other values.

    Attributes:
        changed: the paths of all that calls change.
        repeats: whether a call gives the same outputs whatever came before it, as far as those calls show.
        candidates: the tensors and numbers among the changed that a later call might read, as the first leaves them.
    """

    def __init__(self, roots: dict[str, Any], call: Callable[[bool], Sequence[Any]]) -> None:
        self._roots = roots
        self._fresh = self._start = self._begun = Memory(roots)
        first = call(False)
        with suppress(Exception):  # a model may refuse values in any way
            call(True)
        self.repeats = _are_equal(first, call(False))
        self.changed: list[Path] = []
        self.candidates: dict[Path, Tensor] = {}
        self._first: dict[Path, Any] = {}
        # What a graph cannot carry. An iterator changes without a trace.
        self._hidden = [path for path, value in self._held().items() if isinstance(value, Iterator)]
        if self._fresh.changes(thorough=True):
            self._follow(call)
        self.reset()

    @property
    def changed_names(self) -> str:
        """For a message."""
        paths = (next((each for each in self._hidden if _within(path, [each])), path) for path in self.changed)
        return ", ".join(repr(name_of(path)) for path in [*dict.fromkeys(paths)][:MOST_NAMES])

    def reset(self) -> None:
        self._fresh.recall(thorough=True)

    def current(self, paths: Collection[Path]) -> list[Tensor]:
        """What the model holds there now, as tensors. Zeros stand for what it does not hold yet."""
        found = self._held() if paths else {}
        return [_as_tensor(found.get(path), self.candidates[path], path) for path in paths]

    def starts_as_zeros(self, paths: Collection[Path], calls: tuple[Program, Program], places: Sequence[int]) -> bool:
        """Whether the first of the `calls` is the later one with a state of zeros.

        If the state starts as None, both must compute their results at those `places` alike.
        """
        given = {path: torch.as_tensor(first) for path in paths if (first := self._first.get(path)) is not None}
        if any(each.any() or each.shape != self.candidates[path].shape for path, each in given.items()):
            return False
        return len(given) == len(paths) or _are_alike(*calls, places)

    def add_flag(self) -> Path:
        """A further state, by which the graph tells a first call from later ones."""
        self.candidates[STARTED] = torch.tensor(True)
        return STARTED

    def prepare(self, *, first: bool = False) -> None:
        """Brings the model to where a capture starts. Unless it is that of a `first` call, that is after one."""
        self._begun = self._fresh if first else self._start
        self._begun.recall(thorough=True)

    def start_afresh(self) -> None:
        """For a model without a state. What its first call changes is a cache, which the capture fills itself.

        A weight that it changes, such as by clipping, is taken as it is afterwards.
        """
        self.reset()
        held = self._held() if self.changed else {}
        if not any(isinstance(held.get(path), torch.nn.Parameter) for path in self.changed):
            self._start = self._fresh

    def install(self, carried: Mapping[Path, Tensor]) -> None:
        """Inside a capture. Tensors that are not carried are copied, as a call may write to them."""
        held = self._held() if self.candidates or self._hidden else {}
        reason = "it reads {!r}, which changes between calls; keep a state in tensors of fixed shape"
        values: dict[Path, Any] = {p: WriteOnly(reason.format(name_of(p))) for p in self._hidden if p in held}
        for path in self.candidates:
            if isinstance(held.get(path), Tensor):
                values[path] = carried.get(path, held[path]).clone()
            elif path in carried:
                values[path] = carried[path].item()
        replaced(self._roots, values, own=lambda each: each)

    def surprises(self) -> tuple[list[str], bool]:
        """After a capture, of what it changed and the calls on real values did not.

        That is hidden from later captures, which so show whether it is read. Gives the names of what cannot be, as it
        was None or absent, and whether anything else was found.
        """
        if not self._begun.changes():
            return [], False
        after = _Snapshot(self._roots, tensors=False)
        self._begun.recall(thorough=True)
        before = _Snapshot(self._roots, tensors=False)
        found = [path for path in before.changes(after) if not _within(path, [*self.changed, *self._hidden])]
        logs = [path for path, size in before.sizes.items() if after.sizes.get(path, size) > size]
        found = [next((each for each in logs if _within(path, [each]) and len(each) > 1), path) for path in found]
        hidden = [path for path in found if before.copies.get(path) is not None or path in logs]
        self._hidden += hidden
        return [name_of(path) for path in found if path not in hidden], bool(hidden)

    def _held(self) -> dict[Path, Any]:
        return flattened(self._roots, shared_once=True)

    def _follow(self, call: Callable[[bool], Sequence[Any]]) -> None:
        self.reset()
        fresh = _Snapshot(self._roots)
        call(False)
        used, self._start = _Snapshot(self._roots), Memory(self._roots)
        call(False)
        later = _Snapshot(self._roots)
        with suppress(Exception):
            call(True)
        moving = used.changes(later) + later.changes(_Snapshot(self._roots))
        self.changed, self._first = list(dict.fromkeys(fresh.changes(used) + moving)), fresh.copies
        self._hidden += [path for path, size in used.sizes.items() if later.sizes.get(path, size) != size]
        for path in moving if self.repeats else self.changed:
            if not _within(path, self._hidden):
                if isinstance(value := used.copies.get(path), Tensor | bool | int | float):
                    self.candidates[path] = torch.as_tensor(value, dtype=NUMBERS.get(type(value)))
                elif path in moving and isinstance(value, np.ndarray | np.generic | set | str):
                    self._hidden.append(path)


def name_of(path: Path) -> str:
    return dotted(path[path[0] == variables.MODEL :])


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
    shapes = [map(expression, node.meta["val"].shape) for node in first_call.results[-states:]]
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
    """Without `tensors`, their values are neither copied nor compared."""

    def __init__(self, roots: dict[str, Any], *, tensors: bool = True) -> None:
        found = flattened(roots, shared_once=True)
        self._leaves = {path: value for path, value in found.items() if members(value) is None}
        self.sizes = {path: len(value) for path, value in found.items() if isinstance(value, list | dict | deque)}
        self.copies = {path: _copy(value, tensors) for path, value in self._leaves.items()}
        self._versions = {p: compat.version(each) for p, each in self._leaves.items() if _is_tensor(each) and tensors}

    def changes(self, later: "_Snapshot") -> list[Path]:
        def has_changed(path: Path) -> bool:
            value, copies = self._leaves.get(path, ABSENT), (self.copies.get(path), later.copies.get(path))
            if _differs(value, later._leaves.get(path, ABSENT)):
                return True
            if path in self._versions or isinstance(value, np.ndarray):
                return self._versions.get(path) != later._versions.get(path) or not _are_equal(copies[:1], copies[1:])
            return isinstance(value, set) and copies[0] != copies[1]

        return list(filter(has_changed, self._leaves | later._leaves))


def _are_alike(first_call: Program, later_call: Program, places: Sequence[int]) -> bool:
    """Whether their results come about in the same way, if the state that the later one is given is zeros."""
    numbers: dict[str, int] = {}

    def results(program: Program) -> list[Any]:
        found: dict[Any, Any] = {node: at for at, node in enumerate(program.nodes[: len(first_call.symbols)])}
        for node in program.nodes[len(found) :]:
            name = operator_name(node.target) if node.op == "call_function" else ""
            arguments: Any = list(fx.node.map_arg(node.args, found.__getitem__))
            if node.op == "placeholder" or name in ZEROS:
                found[node] = "zeros"
            elif node.op == "get_attr" or not tensors_in(node.meta.get("val")):
                found[node] = str(id(program.constants[node])) if node in program.constants else "a number"
            elif name in UNCHANGED:
                found[node] = arguments[0]
            else:
                if name == "leanlstm.recurrent" and set(arguments[3]) <= {"zeros"}:
                    arguments[3] = []
                found[node] = -1 - numbers.setdefault(repr((name, arguments)), len(numbers))
        return [found[program.results[at]] for at in places]

    return first_call.failure is None and results(first_call) == results(later_call)


def _within(path: Path, others: Collection[Path]) -> bool:
    return any(path[: len(each)] == each for each in others)


def _is_tensor(value: Any) -> bool:
    return isinstance(value, Tensor) and not compat.is_fake(value)


def _as_tensor(value: Any, like: Tensor, path: Path) -> Tensor:
    if isinstance(value, float | torch.SymFloat) and not like.is_floating_point():
        raise TypeError(f"its state {name_of(path)!r} starts as a whole number and becomes a float; start it as 0.0")
    if isinstance(value, int | float | torch.SymInt | torch.SymFloat | torch.SymBool):
        return torch.scalar_tensor(value, dtype=like.dtype)  # type: ignore[arg-type]
    return value.detach() if isinstance(value, Tensor) else torch.zeros_like(like)


def _copy(value: Any, tensors: bool) -> Any:
    if isinstance(value, np.ndarray | set):
        return value.copy()
    return value.detach().clone() if tensors and _is_tensor(value) else value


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
