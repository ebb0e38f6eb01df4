"""Lets a Python loop over an open size run for three steps, each with an index that could be any.

The steps are marked in the capture, and `rolling.py` makes one loop of them if they are alike.
"""

import itertools
import sys
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from dis import opname
from typing import Any, NamedTuple, NoReturn

import sympy
import torch
from torch import Tensor

from leanlstm.pytorch import compat
from leanlstm.pytorch.capture import operators
from leanlstm.pytorch.capture.assumptions import Assumptions, expression, is_the_models, user_line

SHOWN = 3  # the first shows where the loop starts, and the other two what each step takes from the one before
STEP = "_leanlstm_step"  # on a tensor: the loop and the step that made it
PLAIN = (int, float, str, bool, type(None))
JOINING = (torch.stack, torch.cat, torch.concat, torch.concatenate)


class StepsDifferError(Exception):
    """The loop at `where` cannot be rolled up as it was tried."""

    def __init__(self, where: str, reason: str) -> None:
        self.where, self.reason = where, reason


@dataclass
class Unrolling:
    """What the captures of one model have found out. A loop that fails is tried without its first step, and then left.

    Attributes:
        reasons: why each loop that was left keeps the length of the sample.
        seen: the number of steps that each loop which was tried has for the sample.
    """

    leaves_all: bool = False
    failures: Counter[str] = field(default_factory=Counter)
    reasons: dict[str, str] = field(default_factory=dict)
    seen: dict[str, int] = field(default_factory=dict)

    @property
    def rolled(self) -> dict[str, int]:
        return {where: steps for where, steps in self.seen.items() if where not in self.reasons}

    def note(self, error: StepsDifferError) -> None:
        self.failures[error.where] += 1
        if self.failures[error.where] > 1:
            self.reasons[error.where] = error.reason

    def leave_all(self, reason: str) -> None:
        self.leaves_all, self.reasons = True, dict.fromkeys(self.seen, reason) | self.reasons


class Run(NamedTuple):
    """One run of a loop. `lists` are those of its function, once it has ended."""

    where: str
    number: int
    count: Any
    lists: list[Any]


class Steps:
    """Stands for a sequence whose length is open, such as a range or what `unbind` gives."""

    def __init__(self, loops: "Loops", count: Any, item: Callable[[Any], Any]) -> None:
        self.loops, self.count, self.item = loops, count, item

    def __len__(self) -> int:
        return int(self.count)

    def __getitem__(self, at: Any) -> Any:
        if not isinstance(at, slice):
            return self.item(at + self.count if isinstance(at, int) and at < 0 else at)
        if at == slice(None, None, -1):
            return reversed(self)
        return tuple(map(self.item, range(len(self))[at]))

    def __reversed__(self) -> Any:
        return Steps(self.loops, self.count, lambda at: self.item(self.count - 1 - at))

    def __iter__(self) -> Iterator[Any]:
        return self.loops.run(self) if _starts_a_loop(sys._getframe(1)) else map(self.item, range(len(self)))


class Loops:
    """Those of one capture.

    Attributes:
        current: the run and the step that it is in.
        failure: kept, since the model might catch it.
    """

    def __init__(self, assumptions: Assumptions, unrolling: Unrolling) -> None:
        self.current: tuple[Run, int] | None = None
        self.failure: StepsDifferError | None = None
        self._assumptions, self._unrolling = assumptions, unrolling
        self._numbers = itertools.count()

    def differ(self, reason: str, run: Run | None = None) -> NoReturn:
        assert run is not None or self.current is not None
        self.failure = self.failure or StepsDifferError((run or self.current[0]).where, reason)  # type: ignore[index]
        raise self.failure

    def run(self, steps: Steps) -> Iterator[Any]:
        where, hint = user_line(), int(self._assumptions.example(sympy.sympify(expression(steps.count))))
        if self.current is not None and hint > self._unrolling.seen[self.current[0].where]:
            self.differ("it holds a longer loop")
        if self.current is not None or where in self._unrolling.reasons or self._unrolling.leaves_all:
            yield from map(steps.item, range(len(steps)))
            return
        self._unrolling.seen[where], first = hint, self._unrolling.failures[where]
        if first and steps.count >= first:
            yield from map(steps.item, range(first))
        run, frame, variables = Run(where, next(self._numbers), steps.count - first, []), sys._getframe(1), []
        self._assumptions.loop = self.differ
        for step in range(SHOWN):
            self.current = run, step
            index = operators.step(run.count, where, run.number, step).item()
            self._assumptions.add_index(expression(index), min(step, max(hint - first - 1, 0)))
            yield steps.item(index + first)
            variables.append({name: each for name, each in frame.f_locals.items() if type(each) in PLAIN})
        if changed := [
            name for name, each in variables[-1].items() if any(seen.get(name) != each for seen in variables)
        ]:
            self.differ(f"its variable {changed[0]!r} changes from step to step")
        operators.step(run.count, where, run.number, SHOWN)
        run.lists.extend(each for each in frame.f_locals.values() if isinstance(each, list | deque))
        self.current = self._assumptions.loop = None

    def end(self) -> None:
        if self.failure is not None:
            raise self.failure
        if self.current is not None:
            self.differ("it is left before its end")

    def builtins(self) -> dict[str, Any]:
        """For the model's own code."""
        if self._unrolling.leaves_all:
            return {}
        return {"range": self._range, "zip": self._zip, "enumerate": self._enumerate}

    def iterate(self, x: Tensor, caller: Any) -> Iterator[Tensor]:
        """For Tensor.__iter__."""
        if not x.ndim:
            raise TypeError("iteration over a 0-d tensor")
        steps = self._along(x) if _starts_a_loop(caller) else None
        return self.run(steps) if isinstance(steps, Steps) else iter(torch.ops.aten.unbind.int(x, 0))

    def length(self, value: Any) -> Any:
        """For what `len` cannot tell, or else None."""
        if isinstance(value, Steps):
            return value.count
        made = [step for each in value if (step := _step_of(each))] if isinstance(value, list | tuple) else []
        if any(self.current and run is self.current[0] for run, _ in made) and isinstance(value, list):
            self.differ("it asks for the length of a list that it fills")
        return next((len(value) - SHOWN + run.count for run, step in made if step == 1 and not self.current), None)

    def call(self, function: Any, *args: Any, **named: Any) -> Any:
        """One of PyTorch's functions."""
        if not self._unrolling.leaves_all:
            if function in (torch.unbind, Tensor.unbind) and (steps := self._along(*args, **named)) is not None:
                return steps
            if function in (torch.split, Tensor.split, torch.chunk, Tensor.chunk) and len(args) > 1:
                x, size, axis = *args[:2], named.get("dim", (*args, 0)[2])
                is_single = expression(size) == (1 if function.__name__ == "split" else expression(x.shape[axis]))
                if is_single and (steps := self._along(x, axis)) is not None:
                    return Steps(self, steps.count, lambda at: x.select(axis, at).unsqueeze(axis))
            if function in JOINING and args and any(self._is_a_middle_step(each) for each in args[0]):
                return self.joined(args[0], named.get("dim", named.get("axis", (*args, 0)[1])), function is torch.stack)
            if function in (Tensor.__getitem__, Tensor.__setitem__) and self.current is not None:
                x, index = args[0], _without_single_slices(args[1] if isinstance(args[1], tuple) else args[1:2])
                if any(map(_is_open, index)) and not any(isinstance(each, Tensor | list) for each in index):
                    view = Tensor.__getitem__(x, index)  # __setitem__ would fix the index
                    return (
                        view if len(args) < 3 else (view.copy_ if isinstance(args[2], Tensor) else view.fill_)(args[2])
                    )
        return function(*args, **named)

    def joined(self, pieces: Sequence[Tensor], axis: int, stacks: bool) -> Tensor:
        """Of pieces among which the steps that were shown stand for all."""
        order = [made[1] if (made := _step_of(each)) else None for each in pieces]
        (at, *more), run = [at for at, step in enumerate(order) if step == 1], _step_of(pieces[order.index(1)])[0]
        is_reversed = order[at + 1 : at + 2] == [0]
        if is_reversed:
            pieces, order, at = pieces[::-1], order[::-1], len(pieces) - 1 - at
        elif isinstance(pieces, list) and any(_may_be_cut_from(pieces, each) for each in run.lists):
            self.differ("a part of its list is joined", run)
        end = at + 1 + (order[at + 1 : at + 2] == [2])  # or else each step has added what it was given
        if more or end < SHOWN:
            self.differ("its steps are joined in another order", run)
        stack = operators.steps(list(pieces[end - SHOWN : end]), run.count, run.number)
        axis %= stack.ndim - (not stacks)
        middle = (stack.flip(0) if is_reversed else stack).movedim(0, axis)
        before, after = (
            [x.unsqueeze(axis) if stacks else x for x in part] for part in (pieces[: end - SHOWN], pieces[end:])
        )
        parts = [*before, middle if stacks else middle.flatten(axis, axis + 1), *after]
        return torch.cat(parts[::-1] if is_reversed else parts, axis) if parts[1:] else parts[0]

    def _is_a_middle_step(self, value: Any) -> bool:
        made = _step_of(value)
        return bool(made) and made[1] == 1 and (self.current is None or self.current[0] is not made[0])

    def _along(self, input: Any, dim: int = 0) -> Steps | None:
        if isinstance(input, Tensor) and input.ndim and _is_open(input.shape[dim]) and not self._unrolling.leaves_all:
            return Steps(self, input.shape[dim], lambda at: input.select(dim, at))
        return input if isinstance(input, Steps) else None

    def _range(self, *given: Any) -> Any:
        start, end, stride = (0, *given, 1) if len(given) == 1 else (*given, 1)[:3]
        if not (_is_open(start) or _is_open(end)) or not isinstance(stride, int) or abs(stride) != 1:
            return range(*given)
        count = (end - start) * stride
        if not _is_open(count) or (len(given) > 1 and count < 0):
            return range(*given)
        return Steps(self, count, lambda at: start + at * stride)

    def _zip(self, *given: Any, strict: bool = False) -> Any:
        found = [each for each in map(self._along, given) if each is not None]
        if not given or len(found) < len(given) or any(each.count != found[0].count for each in found):
            return zip(*given, strict=strict)
        return Steps(self, found[0].count, lambda at: tuple(each.item(at) for each in found))

    def _enumerate(self, iterable: Any, start: int = 0) -> Any:
        if (steps := self._along(iterable)) is None:
            return enumerate(iterable, start)
        return Steps(self, steps.count, lambda at: (start + at, steps.item(at)))


def scan(loops: Loops, combine_fn: Any, init: Any, xs: Any, *, dim: int = 0, reverse: bool = False) -> Any:
    """For PyTorch's own."""
    count, rows = compat.tree_leaves(xs)[0].shape[dim], []
    steps = Steps(loops, count, lambda at: compat.tree_map(lambda x: x.select(dim, at), xs))
    steps = reversed(steps) if reverse else steps
    for row in loops.run(steps) if _is_open(count) else steps:
        init, output = combine_fn(init, row)
        rows.append(output)
    rows = rows[::-1] if reverse else rows
    return init, compat.tree_map(lambda *each: torch.stack(each, dim if dim <= each[0].ndim else 0), *rows)


def while_loop(cond_fn: Any, body_fn: Any, carried_inputs: Any) -> Any:
    """For PyTorch's own. Its body is captured once, on values that could be any."""

    def tensors(carried: Any) -> list[Tensor]:
        return [torch.as_tensor(each) for each in (cond_fn(*carried), *compat.tree_leaves(carried))]

    def like_the_inputs(values: Sequence[Tensor]) -> Any:
        left = iter(values[1:])
        return compat.tree_map(lambda _: next(left), carried_inputs)

    return like_the_inputs(
        operators.end_while(tensors(body_fn(*like_the_inputs(operators.begin_while(tensors(carried_inputs))))))
    )


def _step_of(value: Any) -> Any:
    """The run and the step that made a tensor, or the first of a tuple."""
    return _step_of(value[0]) if isinstance(value, tuple) and value else getattr(value, STEP, None)


def _is_open(size: Any) -> bool:
    return isinstance(size, torch.SymInt) and not isinstance(expression(size), int)


def _starts_a_loop(frame: Any) -> bool:
    """Whether it asks for an iterator for a `for`, and not to unpack or to copy a sequence."""
    return is_the_models(frame) and opname[frame.f_code.co_code[frame.f_lasti]] == "GET_ITER"


def _may_be_cut_from(pieces: list[Tensor], filled: Any) -> bool:
    """Three steps would not show that a slice or a deque keeps only the last hundred."""
    return (
        pieces is not filled and len(pieces) == len(filled) and all(a is b for a, b in zip(pieces, filled, strict=True))
    )


def _without_single_slices(index: Any) -> Any:
    """A slice of one step would have a size that depends on the step."""

    def plain(each: Any) -> tuple[Any, ...]:
        is_slice = isinstance(each, slice) and each.step is None and _is_open(each.start) and each.stop is not None
        return (each.start, None) if is_slice and expression(each.stop - each.start) == 1 else (each,)

    return tuple(own for each in index for own in plain(each))
