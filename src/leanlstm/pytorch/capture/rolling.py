"""Makes one loop of the steps that a capture has marked."""

from collections import deque
from collections.abc import Container, Mapping, Sequence
from typing import Any, NoReturn

import numpy as np

from leanlstm.graph import Block, Node, layers
from leanlstm.graph.passes.rewriting import Copier
from leanlstm.pytorch.capture.loops import StepsDifferError
from leanlstm.pytorch.capture.values import SharingBuilder


class Roller:
    """For one run of a Python loop. The third step's nodes become the body, since the second's must be just like them.

    The first step may lack some work and have more, such as that which the others share. It shows the first values.
    """

    def __init__(self, g: SharingBuilder, where: str, count: int) -> None:
        self._g, self._where, self._count = g, where, count
        self._marks: list[int] = []
        self._indices: list[int] = []
        self._earlier: dict[int, int] = {}  # for each value that the third step makes or is given, that of the second
        self._carried: dict[int, int] = {}  # what the second step is given, and what it hands on in its place
        self._own: set[int] = set()  # what the second step makes
        self._first: dict[int, int] = {}  # for those of both, that of the first step
        self._rows: dict[int, int] = {}

    def next_step(self) -> int:
        """Gives its index."""
        self._marks.append(self._g.mark)
        self._indices.append(self._g.unknown(real=False, shape=()))
        return self._indices[-1]

    def end(self, shapes: Mapping[int, Any]) -> None:
        """`shapes` are those that values had in the capture."""
        g, count, (first_index, index, last_index) = self._g, self._count, self._indices
        third, second = g.take_since(self._marks[2]), g.take_since(self._marks[1])
        first = g.take_since(self._marks[0])
        g.put_back(first + self._compare(second, third))
        self._first = {index: first_index}
        if not all(self._unify(later, given) for given, later in self._carried.items()):
            self._differ("its first step is unlike the others")
        for node, other in ((a, b) for a in second for b in first if a.label == b.label):
            if node.reads & self._carried.keys() - self._first.keys():  # such as an input that is only kept for a step
                self._unify(node.outputs[0], other.outputs[0])
        for given in self._carried:
            sizes = [
                shapes[each] for each in (given, self._carried[given], self._first.get(given, -1)) if each in shapes
            ]
            if given not in self._first or any(each != sizes[0] for each in sizes):
                self._differ("a value that it carries changes its shape")
        later = {earlier: value for value, earlier in self._earlier.items()}
        taken = list(self._carried.values())
        made = [*taken, last_index, *(value for node in third for value in node.outputs)]
        body = Block(tuple(third), (*map(later.__getitem__, taken), *made), (*taken, last_index))
        g.label = "loop"
        firsts = [self._first[each] for each in self._carried]
        outputs = g.scan(count, firsts, [g("count_to", count)], lambda *given: replayed(g, body, given))
        self._rows = dict(zip(made, outputs[len(taken) :], strict=True))
        lasts = {value: g("gather", rows, np.array(-1), np.array(0)) for value, rows in self._rows.items()}
        unusable = {*self._own, *self._carried, *(a for b, a in self._first.items() if b in self._own)}
        unusable |= {each for each in made if self._unchecked(each) in taken}
        g.lasts |= lasts | dict(zip(body.results, outputs[: len(taken)], strict=False))
        g.unusable |= dict.fromkeys(unusable, StepsDifferError(self._where, "some of its steps are used apart"))

    def sequence(self, values: Sequence[int]) -> int:
        """What all steps have in the place of those of the three."""
        first, second, third = map(self._unchecked, values)
        if third not in self._rows or self._earlier.get(third) != second or not self._unify(second, first):
            self._differ("what it gathers differs from step to step")
        return self._rows[third]

    def _compare(self, second: Sequence[Node], third: Sequence[Node]) -> list[Node]:
        """Gives the nodes of the second step that the third shares with it."""
        self._earlier, self._own = {self._indices[2]: self._indices[1]}, {self._indices[1]}
        made, waiting, shared = {value for node in second for value in node.outputs}, deque(third), []
        for node in second:
            if waiting and self._pair(node, waiting[0], made):
                self._earlier.update(zip(waiting.popleft().outputs, node.outputs, strict=True))
                self._own.update(node.outputs)
            else:
                shared.append(node)
        changing = {*self._own, *self._carried}
        if waiting or any(node.reads & changing for node in shared) or not self._own >= {*self._carried.values()}:
            self._differ("its steps differ")
        if any(node.reads & changing - {*self._carried.values()} for node in third):
            self._differ("it reaches back further than one step")
        return shared

    def _pair(self, node: Node, later: Node, made: Container[int]) -> bool:
        """Whether they do the same, on values that are alike or that the second step hands on."""
        if _form(node) != _form(later):
            return False
        earlier, carried = dict(self._earlier), dict(self._carried)
        for value, other in zip(node.inputs, later.inputs, strict=True):
            if value is None or other is None or earlier.get(other, other) == value:
                continue
            if value in made or other not in made or carried.setdefault(value, other) != other or other in earlier:
                return False
            earlier[other] = value
        self._earlier, self._carried = earlier, carried
        return True

    def _unify(self, value: int, first: int) -> bool:
        """Whether the first step works that out as the second does this. Checks of shapes make no difference."""
        found, waiting = dict(self._first), [(value, first)]
        while waiting:
            value, first = waiting.pop()
            if value in found or value not in {*self._own, *self._carried}:
                if self._unchecked(found.get(value, value)) != self._unchecked(first):
                    return False
                continue
            found[value], node, first = first, self._g.values[value].producer, self._unchecked(first)
            if node is None or value in self._carried:
                continue
            if node.op == "require":
                waiting.append((node.inputs[0] or 0, first))
                continue
            other = self._g.values[first].producer
            if other is None or _form(node) != _form(other) or node.outputs.index(value) != other.outputs.index(first):
                return False
            waiting += (
                (a, b) for a, b in zip(node.inputs, other.inputs, strict=True) if a is not None and b is not None
            )
        self._first = found
        return True

    def _unchecked(self, value: int) -> int:
        while (node := self._g.values[value].producer) is not None and node.op == "require":
            value = node.inputs[0] or 0
        return value

    def _differ(self, reason: str) -> NoReturn:
        raise StepsDifferError(self._where, reason)


class While:
    """For PyTorch's `while_loop`. The nodes that follow work on its `arguments`."""

    def __init__(self, g: SharingBuilder, firsts: Sequence[int]) -> None:
        self._g, self._firsts, self._mark = g, firsts, g.mark
        self.arguments = [g.unknown(real=g.is_real(each), shape=g.values[each].shape) for each in firsts]

    def end(self, results: Sequence[int]) -> list[int]:
        g = self._g
        body = Block(tuple(g.take_since(self._mark)), tuple(results), tuple(self.arguments))
        return g.repeat_while(g.constant(layers.LAST), self._firsts, lambda *given: replayed(g, body, given))


def replayed(g: SharingBuilder, body: Block, arguments: Sequence[int]) -> list[int]:
    return Copier(g, lambda *_: None, {None: None, **{each: each for each in body.reads}}).block(body, *arguments)


def _form(node: Node) -> tuple[Any, ...]:
    return node.op, node.part, node.branches, len(node.outputs), [each is None for each in node.inputs]
