"""Cells of one direction, each of which reads the one below: what can be run a span of steps at a time."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from leanlstm.nn.backends.fused import fused_cell
from leanlstm.nn.backends.h_lstm import deep_cell
from leanlstm.nn.backends.operators import CellTensors, Steps, operator_cell
from leanlstm.nn.backends.variants import variant_cell


class Mask(NamedTuple):
    """Dropout, drawn beforehand so that a span can be repeated."""

    kept: Tensor
    scale: float

    @classmethod
    def draw(cls, like: Tensor, width: int, dropout: float) -> "Mask":
        kept = like.new_empty(len(like), width, dtype=torch.bool).bernoulli_(1 - dropout)
        return cls(kept, 1 / (1 - dropout) if dropout < 1 else 0.0)

    def apply(self, x: Tensor) -> Tensor:
        return (x * self.kept).mul_(self.scale)


class Level(NamedTuple):
    """A cell, with the dropout on its input and on an H-LSTM's hidden layer."""

    cell: CellTensors
    on_input: Mask | None
    on_hidden: Mask | None

    def within(self, rows: slice) -> "Level":
        return Level(self.cell, *(mask and Mask(mask.kept[rows], mask.scale) for mask in self[1:]))


class Stack(NamedTuple):
    """`tape` is what our kernels keep, "full" or "compact"; None stands for PyTorch's operators.

    An H-LSTM always keeps all, but without a tape its backward pass is left to autograd.
    """

    levels: Sequence[Level]
    steps: Steps
    reverse: bool
    tape: str | None

    @property
    def state_count(self) -> int:
        return sum(len(level.cell.kind.state) for level in self.levels)

    def run(self, x: Tensor, state: Sequence[Tensor]) -> tuple[Tensor, ...]:
        """The outputs and then the last state, which like `state` is the states of each cell in turn."""
        last: list[Tensor] = []
        for cell, on_input, on_hidden in self.levels:
            own = state[len(last) : len(last) + len(cell.kind.state)]
            call = cell, x if on_input is None else on_input.apply(x), self.steps, own, self.reverse
            if cell.variant is not None:
                x, *own = variant_cell(*call)
            elif cell.gate is not None:
                kept = None if on_hidden is None else on_hidden.kept.to(x.dtype) * on_hidden.scale
                x, *own = deep_cell(*call, kept, by_hand=self.tape is not None)
            else:
                x, *own = operator_cell(*call) if self.tape is None else fused_cell(*call, self.tape)
            last += own
        return x, *last

    def span(self, first: int, end: int) -> "Stack":
        rows = slice(self.steps.starts[first], self.steps.starts[end])
        levels = [level.within(rows) for level in self.levels]
        return self._replace(levels=levels, steps=Steps(self.steps.sizes[first:end]))

    def weights(self) -> list[Tensor]:
        return [weight for level in self.levels for weight in level.cell.weights()]

    def holding(self, weights: Sequence[Tensor]) -> "Stack":
        left = iter(weights)
        cells = [level.cell.holding([next(left) for _ in level.cell.weights()]) for level in self.levels]
        return self._replace(levels=[level._replace(cell=cell) for level, cell in zip(self.levels, cells, strict=True)])
