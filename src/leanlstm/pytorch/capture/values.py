"""What a translation of one of PyTorch's operators works with."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any

import numpy as np
import sympy
import torch
from torch import Tensor

from leanlstm.core import Part
from leanlstm.core.arrays import Array
from leanlstm.graph import Block, Node, Port, layers
from leanlstm.graph.builder import Body, GraphBuilder
from leanlstm.graph.structure import LOOPS
from leanlstm.pytorch import compat
from leanlstm.pytorch.capture.assumptions import expression
from leanlstm.pytorch.capture.sizes import evaluate

DTYPES = {torch.float32: "float32", torch.int32: "int32", torch.int64: "int64", torch.bool: "bool"}


@dataclass(frozen=True, eq=False)
class Value:
    """A tensor: a value of the graph, or a constant that has not had to become one.

    Attributes:
        like: a tensor of its type and of its shape in the capture, which a step within a translation lacks.
        name: of the weight that a constant was made from.
        lengths: for the data of a packed sequence, which the graph holds padded, with its steps first.
        zero_padded: whether that padding is known to be zeros.
        counts: for the batch sizes of a packed sequence, its lengths.
    """

    number: int | None = None
    constant: Tensor | None = None
    like: Any = None
    name: str = ""
    lengths: "Value | None" = None
    zero_padded: bool = False
    counts: "Value | None" = None

    @property
    def shape(self) -> list[Any]:
        return list(map(expression, self.like.shape))

    @property
    def ndim(self) -> int:
        return self.like.ndim

    @property
    def layer_name(self) -> str:
        """Of the part that is made of this weight."""
        return self.name.removesuffix(".weight") or "weight"


class SharingBuilder(GraphBuilder):
    """Adds no node twice, so that the ways through a model share their beginning, and its sizes are worked out once.

    Attributes:
        sources: the inputs on whose values, and not only shapes, each value depends.
        lasts: for a value of a loop's last step, what stands for it after the loop.
        unusable: the values of its other steps, with what to raise if they are read.
    """

    def __init__(self, inputs: Sequence[Port], given: Mapping[str, Part]) -> None:
        super().__init__(inputs)
        self.parts = dict(given)
        self.sources = {value: frozenset([value]) for value in range(len(inputs))}
        self.lasts: dict[int, int] = {}
        self.unusable: dict[int, Exception] = {}
        self._added: dict[Node, list[int]] = {}

    @property
    def mark(self) -> int:
        return len(self._nodes)

    def put_back(self, nodes: Sequence[Node]) -> None:
        self._nodes += nodes

    def take_since(self, mark: int) -> list[Node]:
        """Removes the latest nodes. No later one shares them."""
        taken, self._nodes[mark:] = self._nodes[mark:], []
        gone = {node.outputs[0] for node in taken}
        self._added = {node: made for node, made in self._added.items() if made[0] not in gone}
        return taken

    def add_node(self, node: Node, reals: Sequence[bool]) -> list[int]:
        key = node if node.op in ("require", "foreign") else node._replace(label="")
        if key not in self._added:
            self._added[key] = made = super().add_node(node, reals)
            read = [] if node.op in ("shape", "size") else node.inputs[: 1 if node.op == "require" else None]
            for place, value in enumerate(made):
                ends = (each.results if node.op in LOOPS else [each.results[place]] for each in node.branches)
                own = chain(read, *ends)
                self.sources[value] = frozenset().union(
                    *(self.sources.get(each, ()) for each in own if each is not None)
                )
        return self._added[key]

    def _block(self, body: Body, given: Sequence[Any]) -> Block:
        outer, self._added = self._added, dict(self._added)
        try:
            return super()._block(body, given)
        finally:
            self._added = outer


@dataclass
class Translation:
    """One node. Calling it adds an operator, of Values, numbers, symbolic numbers and lists of whole ones.

    Attributes:
        symbols: the value of each symbol that is known so far.
        example: gives a symbolic number's value for the sample.
        result: what the node gave in the capture.
    """

    builder: SharingBuilder
    symbols: dict[sympy.Symbol, int]
    example: Callable[[Any], Any] | None = None
    result: Any = None

    def __call__(self, op: str, *inputs: Any) -> Value:
        return Value(self.builder(op, *(None if each is None else self.number(each) for each in inputs)))

    def number(self, given: Any) -> int:
        """The graph's value for it."""
        if isinstance(given, Value):
            if given.number is None:
                return self.builder.constant(self.array(given))
            if given.number in self.builder.unusable:
                raise self.builder.unusable[given.number]
            return self.builder.lasts.get(given.number, given.number)
        if isinstance(given, sympy.Basic):
            try:
                return evaluate(self.builder, given, self.symbols)
            except ValueError:
                if self.example is None or compat.depends_on_values(given):
                    raise
                return self._as_for_the_sample(given, self.example)
        if not isinstance(given, list | tuple):
            return self.builder.constant(given)
        if all(isinstance(each, int) for each in given):
            return self.builder.constant(np.array(given, np.int64))
        return self.number(self("concatenate", 0, *(self("unsqueeze", each, [0]) for each in given)))

    def _as_for_the_sample(self, expr: Any, example: Callable[[Any], Any]) -> int:
        """What the graph cannot compute just as Python does holds for the sample's sizes alone."""
        symbols = sorted(expr.free_symbols, key=str)
        sizes = [int(example(each)) for each in symbols]
        reason = f"the module was captured for the sizes {sizes} alone, by {self.builder.label}, but they are"
        checked = self("subtract", self("equal", symbols, sizes), 1)
        return self.number(self.require(Value(self.number(example(expr))), checked, reason, symbols))

    def array(self, given: Value, what: str = "weights") -> Array:
        if given.constant is None:
            raise ValueError(f"the engine needs its {what} to be constant")
        if given.constant.is_complex():
            return torch.view_as_real(given.constant.resolve_conj()).float().numpy()
        return (given.constant.float() if given.constant.is_floating_point() else given.constant).numpy()

    def layer(self, build: Callable[..., int], *inputs: Any, **options: Any) -> Value:
        """A function of `layers`. Its Values become numbers, and all else is passed as it is."""
        given = (self.number(each) if isinstance(each, Value) else each for each in inputs)
        return Value(build(self.builder, *given, **options))

    def several(self, op: str, outputs: int, *inputs: Any) -> list[Value]:
        return list(map(Value, self.builder.add_several(op, list(map(self.number, inputs)), outputs)))

    def linear(self, x: Value, weights: Value, matrix: Array, bias: Array | None) -> Value:
        return Value(layers.linear(self.builder, weights.layer_name, self.number(x), matrix, bias))

    def require(self, x: Value, checked: Any, reason: str, shown: Any = None) -> Value:
        shown = None if shown is None else self.number(shown)
        return replace(
            x, number=self.builder.require(self.number(x), self.number(checked), reason, shown), constant=None
        )

    def is_real(self, given: Any) -> bool:
        return self.builder.is_real(self.number(given))

    def cast(self, given: Any, *, real: bool) -> Value:
        """To one of the graph's two types."""
        found = given if isinstance(given, Value) else Value(self.number(given))
        return found if self.is_real(found) == real else self("to_float" if real else "to_int64", found)

    def like(self, x: Value, given: Any) -> Value:
        return self.cast(given, real=self.is_real(x))

    def reshaped(self, x: Value, shape: Sequence[Any]) -> Value:
        return self("reshape", x, shape, [1])

    @property
    def shape(self) -> list[Any]:
        """Of the result."""
        return list(map(expression, self.result.shape))
