"""Both passes of a stack of cells that is run again span by span, on NumPy arrays. See native/training/spans.h."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from leanlstm import _native
from leanlstm.core.arrays import Array
from leanlstm.runtime.training import Carried, CellPasses, Weights, aligned

Pair = Sequence[Array | None]
"""A cell's u and c, or their gradients. What is None or left out stands for zeros."""


class Level(NamedTuple):
    """`first_u` and `first_c` have the batch's rows for each span. `kept` and `scale` are the dropout on its input."""

    passes: CellPasses
    weights: Weights
    first_u: Array
    first_c: Array
    kept: Array | None
    scale: float

    def arguments(self, state: Carried, **more: Array) -> tuple[object, ...]:
        arrays = {"first_u": self.first_u, "first_c": self.first_c, "kept": self.kept, **state.named("state"), **more}
        return *self.passes.arguments(self.weights, arrays), self.scale

    def carry(self, u: Array | None = None, c: Array | None = None) -> Carried:
        return self.passes.carry(self.weights, None, u, c)

    def unpadded(self, carried: Carried) -> Carried:
        return self.passes.unpadded(carried, self.first_u.shape[1])


def forward(levels: Sequence[Level], span_steps: int, x: Array, first: Sequence[Pair]) -> tuple[Array, list[Carried]]:
    """The last level's outputs, and the last state of each. It fills in their states before each span."""
    y, states = (
        aligned(len(x), levels[-1].first_u.shape[1]),
        [each.carry(*own) for each, own in zip(levels, first, strict=True)],
    )
    _native.train_in_spans(list(map(Level.arguments, levels, states)), span_steps, {"x": x, "y": y})
    return y, list(map(Level.unpadded, levels, states))


def backward(
    levels: Sequence[Level],
    span_steps: int,
    sequences: dict[str, Array | None],
    last: Sequence[Pair],
    wanted: Sequence[Collection[str]],
) -> list[tuple[dict[str, Array], Carried]]:
    """For each level, the gradients of the weights that are `wanted`, and of its first state.

    `sequences` has "x", the gradient "d_y" and, to be filled in, "d_x". Either of the last two may be None.
    """
    carried = [level.carry(*own) for level, own in zip(levels, last, strict=True)]
    sums = [level.passes.zero_gradients(level.weights, own) for level, own in zip(levels, wanted, strict=True)]
    each = list(zip(levels, carried, sums, strict=True))
    cells = [
        level.arguments(level.carry(), **state.named("carried"), **{f"d_{name}": array for name, array in own.items()})
        for level, state, own in each
    ]
    _native.train_in_spans(cells, span_steps, sequences)
    return [(level.passes.unpadded_gradients(level.weights, own), level.unpadded(state)) for level, state, own in each]
