"""Joins the ways through a model into one graph, which refuses any call that breaks what their capture assumed."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial

import sympy
from torch import Tensor

from leanlstm.pytorch.capture.assumptions import Assumption, Kind, negated
from leanlstm.pytorch.capture.reader import Context, Reader
from leanlstm.pytorch.capture.recording import Program, is_deliberate, obstacle_of
from leanlstm.pytorch.capture.values import Value
from leanlstm.pytorch.obstacles import dtype_name

MOST_WAYS = 16  # through the branches on values, each of which takes a capture of its own
MOST_BRANCHES = 8  # on one way

Choices = tuple[bool, ...]


class Importer:
    """
    Args:
        record: captures the model, with its first branches on values sent the given ways.
        labels: how a message calls each input.
        expected: the model's outputs for the sample.

    Attributes:
        programs: the ways that lead to a result.
        has_every_way: or else the graph refuses a call that takes one of the others.
    """

    def __init__(
        self, record: Callable[[Choices], Program], context: Context, labels: Sequence[str], expected: Sequence[Tensor]
    ) -> None:
        self.programs: list[Program] = []
        self.has_every_way = True
        self._record, self._context, self._labels, self._expected = record, context, labels, expected
        self._recorded: list[Program] = []
        self._raising: set[tuple[str, bool]] = set()

    def results(self, inputs: list[Value], choices: Choices = (), depth: int = 0) -> list[int]:
        """Adds the way that begins with those choices, from the last of them on, and all that branch off it."""
        program, g = self._program(choices), self._context.builder
        reader, seen = Reader(program, self._context, inputs), 0
        for assumption in reader.assumptions():
            is_choice = assumption.kind is Kind.CHOICE
            seen += is_choice
            if seen < len(choices) + is_choice:  # the way here has dealt with it
                continue
            try:
                g.label = assumption.where
                holds = reader.t.number(assumption.holds)
            except ValueError as error:
                self._context.obstacles.append(f"at {assumption.where}, {error}")
                continue
            taken = tuple(program.choices[:seen])
            other = (*taken[:-1], not taken[-1]) if is_choice else ()
            if g.constants.get(holds):
                continue
            if assumption.kind is Kind.NUMBER and g.sources.get(holds):
                advice = "use tensor operations, or arithmetic on its .item()"
                self._context.obstacles.append(
                    f"{assumption.where} makes a Python number of a tensor's value; {advice}"
                )
            elif is_choice and self._only_raises(taken, assumption):
                reader.checks.append(self._check(reader, program, assumption._replace(holds=negated(assumption.holds))))
                return _after(reader, self.results(inputs, other, depth))
            elif not is_choice or self._only_raises(other, assumption):
                if choices or not _fixed_sizes(program, [assumption]):  # or else an input's shape says it
                    reader.checks.append(self._check(reader, program, assumption))
            elif len(self._recorded) < MOST_WAYS and depth < MOST_BRANCHES:
                ways = (partial(self.results, inputs, way, depth + 1) for way in (taken, other))
                return _after(reader, g.branch(holds, *ways))
            else:
                checked, self.has_every_way = reader.t("subtract", Value(holds), 1), False
                reason = f"the branch on a value at {assumption.where} makes too many ways through the model, and the "
                reason += "other one was not captured; use tensor operations such as torch.where:"
                reader.checks.append(reader.t.require(checked, checked, reason, []))
        return _after(reader, self._end(program, reader))

    def shapes(self) -> list[tuple[int | None, ...]]:
        """Of the inputs. A size is given where every way fixes it alike."""
        fixed = [_fixed_sizes(each, each.assumptions) for each in self.programs]
        first, shapes = self.programs[0], []
        for at, (node, symbols) in enumerate(zip(first.nodes, first.symbols, strict=False)):
            found = [{each.get((at, axis)) for each in fixed} for axis in range(len(symbols))]
            given = zip(symbols, node.meta["val"].shape, found, strict=True)
            shapes.append(
                tuple(size if s is None else each.pop() if len(each) == 1 else None for s, size, each in given)
            )
        return shapes

    def _program(self, choices: Choices) -> Program:
        found = next((each for each in self._recorded if tuple(each.choices[: len(choices)]) == choices), None)
        if found is None:
            self._recorded.append(found := self._record(choices))
        return found

    def _only_raises(self, choices: Choices, last: Assumption) -> bool:
        """Whether the model raises on every way that begins so, as after an assertion that fails."""
        if (last.where, choices[-1]) in self._raising:
            return True
        is_new = not any(tuple(each.choices[: len(choices)]) == choices for each in self._recorded)
        if is_new and len(self._recorded) >= MOST_WAYS:
            return False
        program = self._program(choices)
        if program.failure is None or not is_deliberate(program.failure):
            return False
        later = [each for each in program.assumptions if each.kind is Kind.CHOICE][len(choices) :]
        if not later:  # so a loop need not be captured again for each of its steps
            self._raising.add((last.where, choices[-1]))
        ways = (((*program.choices[:at], not program.choices[at]), each) for at, each in enumerate(later, len(choices)))
        return all(self._only_raises(*way) for way in ways)

    def _check(self, reader: Reader, program: Program, assumption: Assumption) -> Value:
        t, holds = reader.t, assumption.holds
        names = {
            symbol: f"{label}.shape[{axis}]"
            for label, symbols in zip(self._labels, program.symbols, strict=True)
            for axis, symbol in enumerate(symbols)
            if symbol in holds.free_symbols
        }
        checked = t("subtract", holds, 1)
        if len(names) < len(holds.free_symbols) or not names:
            return t.require(checked, checked, f"the module does not take these values, at {assumption.where}:", [])
        condition = holds.xreplace({symbol: sympy.Symbol(name) for symbol, name in names.items()})
        if isinstance(condition, sympy.Eq | sympy.Ne):
            condition = f"{condition.lhs} {condition.rel_op} {condition.rhs}"
        reason = f"the module was captured for sizes with {condition}, by {assumption.where}, but "
        return t.require(
            checked, checked, reason + " and ".join(names.values()) + (" are" if len(names) > 1 else " is"), list(names)
        )

    def _end(self, program: Program, reader: Reader) -> list[int]:
        if (error := program.failure) is None:
            found = reader.results()
            if [each.like.dtype for each in found] == [each.dtype for each in self._expected]:
                self.programs.append(program)
                return list(map(reader.t.number, found))
            kinds = ", ".join(dtype_name(each.like) for each in found)
            self._context.obstacles.append(f"for some values it gives outputs of {kinds}, unlike those for the sample")
        else:
            self._context.obstacles.append(obstacle_of(error))
        nodes = [Value(each) for each in self._context.foreign]
        reader.checks += nodes  # so that they are listed too
        return [reader.t.number(0.0 if each.is_floating_point() else 0) for each in self._expected]


def _after(reader: Reader, results: list[int]) -> list[int]:
    """The results, the first of which now waits for the reader's checks."""
    t, first = reader.t, Value(results[0])
    for check in reader.checks:
        is_flag = check.like is None
        first = t.require(first, check if is_flag else t("size", check), "")
    return [t.number(first), *results[1:]]


def _fixed_sizes(program: Program, assumptions: Sequence[Assumption]) -> Mapping[tuple[int, int], int]:
    """By input and axis."""
    axes = {symbol: (at, axis) for at, symbols in enumerate(program.symbols) for axis, symbol in enumerate(symbols)}
    sides = [each.holds.args for each in assumptions if isinstance(each.holds, sympy.Eq)]
    return {axes[a]: int(b) for pair in sides for a, b in (pair, pair[::-1]) if a in axes and b.is_Integer}
