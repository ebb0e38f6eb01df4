"""Reads element-wise arithmetic as polynomials, in which all ways to spell one equation look alike, and finds cells."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import product, takewhile
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from leanlstm.core import Affine, Cell, LinearMap, Part
from leanlstm.core.arrays import Array
from leanlstm.core.cells import GRU, GRU_RESET_FIRST, LSTM, RNN_RELU, RNN_TANH, Kind
from leanlstm.graph.structure import Node
from leanlstm.graph.values import Value

Terms: TypeAlias = dict[tuple[int, ...], float]
"""The coefficient of each product of values."""
Sums: TypeAlias = dict["Source | None", Array]
"""A matrix for each source, and a bias for None. Their first axis is that of the sums."""

MOST_TERMS, MOST_DEPTH = 32, 24
ONE: Terms = {(): 1.0}


class Source(NamedTuple):
    """What a matrix multiplies: a value, with its rows moved by these operators and their further inputs."""

    value: int
    moves: tuple[tuple[str, tuple[int | None, ...]], ...] = ()


class Found(NamedTuple):
    """A cell, with its input, its state, the next state as terms and as values, and the parts that it was read from."""

    cell: Cell
    x: Source
    state: tuple[int, ...]
    results: tuple[Terms, ...]
    outputs: tuple[int, ...]
    parts: tuple[str, ...]

    @property
    def name(self) -> str:
        """Of the module that holds all of those."""
        paths = zip(*(each.split(".")[:-1] for each in self.parts), strict=False)
        return ".".join(steps[0] for steps in takewhile(lambda steps: len(set(steps)) == 1, paths))


def plus(a: Terms, b: Terms, scale: float = 1) -> Terms:
    return {key: total for key in {*a, *b} if (total := a.get(key, 0) + scale * b.get(key, 0))}


def times(a: Terms, b: Terms) -> Terms:
    found: Terms = defaultdict(float)
    for (first, one), (second, other) in product(a.items(), b.items()):
        found[tuple(sorted(first + second))] += one * other
    return plus(found, {})


def alone(value: int) -> Terms:
    return {(value,): 1.0}


class Equations:
    """
    Args:
        same: gives a value that holds the same numbers, such as the sequence that an argument is a row of, or None.
        opens: whether to look into a value.
        flags: those that are taken to be 0 or 1 throughout.
    """

    def __init__(
        self,
        values: Mapping[int, Value],
        parts: Mapping[str, Part],
        same: Callable[[int], int | None] = lambda _: None,
        opens: Callable[[int], bool] = lambda _: True,
        flags: Mapping[int, int] | None = None,
    ) -> None:
        self._values, self._parts, self._same, self._opens = values, parts, same, opens
        self._terms = {flag: plus({}, ONE, number) for flag, number in (flags or {}).items()}
        self._read: list[str] = []

    def terms(self, value: Any, depth: int = 0) -> Terms:
        if depth and (depth > MOST_DEPTH or not self._opens(value)) and self._values[value].scalar is None:
            return alone(value)
        if value not in self._terms:
            found = self._opened(value, lambda each: self.terms(each, depth + 1))
            is_long = found is None or len(found) > MOST_TERMS or any(len(key) > MOST_TERMS for key in found)
            self._terms[value] = alone(value) if found is None or is_long else found
        return self._terms[value]

    def _opened(self, value: int, terms: Callable[[Any], Terms]) -> Terms | None:
        own, node = self._values[value], self._values[value].producer
        if own.scalar is not None and np.isfinite(own.scalar):
            return plus({}, ONE, own.scalar)
        if (same := self._same(value)) is not None:
            return terms(same)
        if node is None:
            return None
        first, *rest = given = [self._values[each] for each in node.inputs if each is not None]
        match node.op:
            case "add" | "subtract":
                return plus(terms(node.inputs[0]), terms(node.inputs[1]), 1 if node.op == "add" else -1)
            case "multiply":
                return times(*map(terms, node.inputs))
            case "require" | "expand" | "to_float":
                return terms(node.inputs[0])
            case "equal" if first.is_flag and rest[0].scalar == 0:
                return plus(ONE, terms(node.inputs[0]), -1)
            case "where" if given[0].is_flag:
                flag, a, b = map(terms, node.inputs)
                return plus(b, times(flag, plus(a, b, -1)))
        return None

    def cell(self, h: int, *, known_h: int | None = None) -> Found | None:
        """The cell whose new h that is. Unless `known_h` says which of its two sources is the state, both are tried."""
        self._read = []
        for kind, gates, state, c in self._readings(self.terms(h)):
            sources = {source for each in gates for source in each if source is not None}
            for old in sorted(sources, key=self._likeness_to_a_state) if len(sources) == 2 else ():
                fits = not old.moves and known_h in (None, old.value) and (kind is LSTM or state in ((), (old.value,)))
                (x,) = sources - {old}
                if fits and (cell := _cell(kind, gates, x, old)) is not None:
                    state, outputs = (old.value, *state * (kind is LSTM)), (h, *c)
                    return Found(cell, x, state, tuple(map(self.terms, outputs)), outputs, tuple(self._read))
        return None

    def _likeness_to_a_state(self, source: Source) -> tuple[int, int]:
        """A state has less of a history than an input, or else comes later."""
        history = [source.value]
        for each in history:
            if len(history) < 2 * MOST_TERMS and (node := self._values[each].producer) is not None:
                history += (value for value in node.reads if self._values[value].constant is None)
        return len(history), -source.value

    def _readings(self, h: Terms) -> Iterator[tuple[Kind, list[Sums], tuple[int, ...], tuple[int, ...]]]:
        """Each kind that it may be, with the sums of its gates, the value that a gate keeps, and any new c."""
        for value, node in self._applied(h, "tanh", "maximum"):
            is_relu = node.op == "maximum" and self._values[node.inputs[1] or 0].scalar == 0
            if h == alone(value) and (is_relu or node.op == "tanh"):
                yield RNN_RELU if is_relu else RNN_TANH, [self._sums(self.terms(node.inputs[0]))], (), ()
        for (output, o), (squashed, node) in product(self._gates(h), self._applied(h, "tanh")):
            if h == times(output, alone(squashed)):
                for (_, f), (_, i), kept, candidate in self._blends(self.terms(c := node.inputs[0] or 0)):
                    yield LSTM, [i, f, self._sums(candidate), o], (kept,), (c,)
        for (update, z), (admitted, _), kept, candidate in self._blends(h):
            if plus(update, admitted) == ONE:
                for kind, r, n in self._reset(candidate, kept):
                    yield kind, [r, z, *n], (kept,), ()

    def _blends(self, terms: Terms) -> Iterator[tuple[tuple[Terms, Sums], tuple[Terms, Sums], int, Terms]]:
        """Each way in which it is one gate times a value, plus another times the tanh of a candidate."""
        gates, values = list(self._gates(terms)), {value for key in terms for value in key}
        for (new, node), keeps, admits, kept in product(self._applied(terms, "tanh"), gates, gates, values):
            if terms == plus(times(keeps[0], alone(kept)), times(admits[0], alone(new))):
                yield keeps, admits, kept, self.terms(node.inputs[0])

    def _reset(self, candidate: Terms, h: int) -> Iterator[tuple[Kind, Sums, list[Sums]]]:
        """A GRU's reset gate, with the candidate's sums, and any further ones that the gate scales."""
        for gate, node in self._applied(candidate, "sigmoid"):
            direct = {key: weight for key, weight in candidate.items() if gate not in key}
            scaled = {
                key[: key.index(gate)] + key[key.index(gate) + 1 :]: candidate[key]
                for key in candidate.keys() - direct.keys()
            }
            yield GRU, self._sums(self.terms(node.inputs[0])), [self._sums(direct), self._sums(scaled)]
        sums = self._sums(candidate)
        for source in [each for each in sums if each is not None and not each.moves and Source(h) not in sums]:
            for reset, r in self._gates(terms := self.terms(source.value)):
                if terms == times(reset, alone(h)):
                    yield GRU_RESET_FIRST, r, [{Source(h) if key == source else key: sums[key] for key in sums}]

    def _applied(self, terms: Terms, *ops: str) -> list[tuple[int, Node]]:
        found = sorted({value for key in terms for value in key})
        return [(each, node) for each in found if (node := self._values[each].producer) and node.op in ops]

    def _gates(self, terms: Terms) -> Iterator[tuple[Terms, Sums]]:
        """One less a gate is the gate of the opposite sums."""
        for value, node in self._applied(terms, "sigmoid"):
            sums = self._sums(self.terms(node.inputs[0]))
            yield alone(value), sums
            yield plus(ONE, alone(value), -1), {source: -each for source, each in sums.items()}

    def _sums(self, terms: Terms, depth: int = 0) -> Sums:
        """Empty unless they are products with constant matrices, and constants."""
        total: Sums = {}
        for key, weight in terms.items():
            own: Sums = (
                {} if key[1:] or depth > MOST_DEPTH else self._product(key[0], depth) if key else {None: np.ones(1)}
            )
            if not own or len({len(each) for each in (*own.values(), *total.values())} - {1}) > 1:
                return {}
            for source, each in own.items():
                total[source] = total.get(source, 0) + weight * each
        return total

    def _product(self, value: int, depth: int) -> Sums:
        own, node = self._values[value], self._values[value].producer
        if own.constant is not None:
            return {None: own.constant.ravel()} if own.constant.size == own.constant.shape[-1:][0] else {}
        if node is None or not (shape := self._values[node.inputs[0] or 0].shape):
            return {}
        if node.op == "linear":
            part = self._parts[node.part or ""]
            if not isinstance(part, Affine) or not part.is_plain or part.groups > 1:
                return {}
            self._read.append(node.part or "")
            bias: Sums = {} if part.bias is None else {None: part.bias}
            return {self._source(node.inputs[0] or 0): part.map.dense(), **bias}
        if node.op not in ("split", "slice", "gather", "transpose"):
            return {}
        sums = self._sums(self.terms(node.inputs[0]), depth + 1)
        width = max(map(len, sums.values()), default=0)
        if (rows := self._piece(node, value, len(shape), width)) is not None:
            return {source: np.broadcast_to(each, (width, *each.shape[1:]))[rows] for source, each in sums.items()}
        if not self._moves_rows(node, len(shape)):
            return {}
        return {key and Source(key.value, (*key.moves, (node.op, node.inputs[1:]))): sums[key] for key in sums}

    def _source(self, x: int) -> Source:
        """Without what changes nothing, such as a product with ones."""
        (first, *_), own = [*self.terms(x), ()], self._values[x].shape or [None]
        is_one = len(first) == 1 and self.terms(x) == alone(first[0]) and self._opens(x)
        if (
            is_one
            and (self._values[first[0]].shape or [None])[-1] in (own[-1], None)
            and self._values[first[0]].is_real
        ):
            return Source(first[0])
        return Source(x) if (same := self._same(x)) is None else self._source(same)

    def _piece(self, node: Node, value: int, rank: int, width: int) -> slice | None:
        """Which of its input's features it is."""
        given = [None if each is None else self._values[each].numbers or [None] for each in node.inputs[1:]]
        numbers: list[Any] = [each and list(each) for each in given]
        if node.op not in ("split", "slice") or not all(isinstance(n, int) for each in numbers for n in each or ()):
            return None
        if node.op == "slice":
            starts, ends, axes, steps = numbers
            return slice(*starts, *ends) if axes in ([-1], [rank - 1]) and steps in (None, [1]) else None
        sizes, at = numbers[1] or [width // len(node.outputs)] * len(node.outputs), node.outputs.index(value)
        fits = numbers[0] in ([-1], [rank - 1]) and sum(sizes) == width
        return slice(sum(sizes[:at]), sum(sizes[: at + 1])) if fits else None

    def _moves_rows(self, node: Node, rank: int) -> bool:
        numbers = None if node.inputs[-1] is None else self._values[node.inputs[-1]].numbers
        if node.op == "transpose":
            return numbers is not None and numbers[-1] == rank - 1
        return node.op == "gather" and numbers is not None and numbers[0] in range(rank - 1)


def single_steps(
    values: Mapping[int, Value], parts: Mapping[str, Part], opens: Callable[[int], bool]
) -> Iterator[Found]:
    """The LSTM and GRU cells on rows of features. Attention has the equation of a plain RNN, so that is not one."""
    equations, taken = Equations(values, parts, opens=opens), set[int]()
    for value in [key for key, each in values.items() if each.producer and each.producer.op in ("add", "multiply")]:
        if (found := equations.cell(value)) and found.cell.kind in (LSTM, GRU) and taken.isdisjoint(found.outputs):
            ranks = [len(values[each].shape or ()) for each in (found.x.value, *found.state, value)]
            if not found.x.moves and ranks[0] == 2 and max(ranks) == 2:
                taken.update(found.outputs)
                yield found


def _cell(kind: Kind, gates: Sequence[Sums], x: Source, h: Source) -> Cell | None:
    """A GRU has the sums that its reset gate scales after those of its gates."""
    sizes = [{each[source].shape for each in gates if source in each} for source in (x, h)]
    if not all(gates) or any(len(each) != 1 for each in sizes) or (kind is GRU and (h in gates[2] or x in gates[3])):
        return None
    ((hidden, inputs),), (square,) = sizes
    if square != (hidden, hidden) or any(len(each.get(None, [0])) not in (1, hidden) for each in gates):
        return None

    def stacked(source: Source | None, chosen: Sequence[Sums], *shape: int) -> Array:
        return np.concatenate([np.broadcast_to(each.get(source, 0), shape) for each in chosen], dtype=np.float32)

    own = gates[: kind.gate_count]
    recurrent = stacked(h, [*own[:-1], gates[-1]], hidden, hidden)
    return Cell(
        LinearMap.of(stacked(x, own, hidden, inputs)),
        LinearMap.of(recurrent),
        stacked(None, own, hidden),
        kind=kind,
        recurrent_bias=stacked(None, gates[-1:], hidden) if kind is GRU else None,
    )
