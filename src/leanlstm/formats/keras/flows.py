"""Keras's tensors and their masks in a graph, and one call of a layer on them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias

import numpy as np

from leanlstm.core.arrays import Array
from leanlstm.formats.keras.calls import Constant
from leanlstm.formats.keras.settings import FLOATS, UnsupportedError
from leanlstm.formats.keras.source import Version
from leanlstm.graph import Port, layers
from leanlstm.graph.builder import GraphBuilder

Sizes: TypeAlias = int | list[int]
MASKED_LOGIT = -1e9
WHOLE = ("int32", "int64", "bool")


@dataclass(frozen=True)
class Flow:
    """A tensor. `dtype` is the type that it has in Keras; the graph holds every floating one as float32."""

    value: int
    rank: int
    mask: "Flow | None" = None
    dtype: str = "float32"

    @property
    def is_real(self) -> bool:
        return self.dtype not in WHOLE


class Builder(GraphBuilder):
    """Computes nothing twice. Keras 3 writes out, in operators, masks that its layers also make."""

    def __init__(self, inputs: Sequence[Port]) -> None:
        super().__init__(inputs)
        self._made: dict[object, list[int]] = {}

    def add_several(self, op: str, inputs: Sequence[int | None], outputs: int) -> list[int]:
        if (key := (op, *inputs, outputs)) not in self._made:
            self._made[key] = super().add_several(op, inputs, outputs)
        return self._made[key]

    def flow(self, given: Any) -> Flow:
        """Of a tensor, a constant or a number."""
        if isinstance(given, Flow):
            return given
        given = Constant(given) if isinstance(given, int | float) else given
        if not isinstance(given, Constant) or (array := np.asarray(given.values)).dtype.kind not in "fib":
            raise UnsupportedError(f"it is given {given!r:.40} in place of a tensor of numbers")
        dtype = {"f": "float32", "i": "int64", "b": "bool"}[array.dtype.kind]
        return self.cast(Flow(self.constant(array), array.ndim, None, dtype), given.dtype or dtype)

    def cast(self, x: Flow, dtype: str) -> Flow:
        if dtype not in (*FLOATS, *WHOLE):
            raise UnsupportedError(f"it has the type {dtype}")
        if dtype in FLOATS:
            value = x.value if x.is_real else self("to_float", x.value)
        elif dtype == "bool":
            value = x.value if x.dtype == "bool" else layers.is_unequal(self, x.value, self.like(x.value, 0))
        else:
            value = self("to_int64", x.value) if x.is_real else x.value
        return replace(x, value=value, dtype=dtype)

    def truth(self, x: Flow) -> int:
        return self.cast(x, "bool").value

    def alike(self, flows: list[Flow]) -> list[Flow]:
        """All floating, if one is."""
        real = [each.dtype for each in flows if each.is_real]
        return [self.cast(each, real[0]) for each in flows] if real else flows


@dataclass
class Use:
    """One call of a layer. It computes with `mask`; the masks that it may hand on are those of its `inputs`."""

    g: Builder
    name: str
    version: Version
    inputs: list[Flow] = field(default_factory=list)
    mask: Flow | None = None
    state: list[Flow] = field(default_factory=list)
    switches: dict[str, Any] = field(default_factory=dict)  # the arguments of the call that are no tensors
    weights: list[tuple[str, Array]] = field(default_factory=list)  # each with the name of the layer that holds it
    obstacles: list[str] = field(default_factory=list)

    @property
    def x(self) -> Flow:
        return self.exactly(1)[0]

    @property
    def real(self) -> int:
        """Its one input, as floating numbers."""
        return self.g.cast(self.x, "float32").value

    def exactly(self, count: int) -> list[Flow]:
        if len(self.inputs) != count:
            raise UnsupportedError(f"it is given {len(self.inputs)} inputs")
        return self.inputs

    def require(self, option: str, found: Any, *values: Any) -> None:
        if found not in values:
            self.obstacles.append(f"its {option} is {found!r}, and only {values[0]!r} is supported")

    def flags(self, mask: Flow, rank: int) -> int:
        if mask.rank != rank:
            raise UnsupportedError(f"it needs a mask of {rank} axes, and is given one of {mask.rank}")
        return self.g.truth(mask)

    def weight(self, holder: str = "") -> Array:
        """The next, of the inner layer with `holder` in its name."""
        for index, (name, _) in enumerate(self.weights):
            if holder in name:
                return self.weights.pop(index)[1]
        raise UnsupportedError("the file does not hold all of its weights under its name")

    def keeping(self, value: int) -> Flow:
        """A floating result with the input's rank and mask."""
        return Flow(value, self.x.rank, self.x.mask)


Translator: TypeAlias = Callable[..., Flow]
"""Of a `Use`. Its keywords are the options that it knows. It raises UnsupportedError for inputs that it cannot take."""
