"""One cell over packed rows, in PyTorch's own operators."""

from collections.abc import Sequence
from functools import cached_property
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from leanlstm.core import GATES

_operators: Any = torch._VF


class CellTensors(NamedTuple):
    """The fields of a `Cell`. `biases` are two or none, and `gate` is (4 x units, width), a gate after a gate.

    A map of low rank has a `..._down` too, which is applied first.
    """

    input: Tensor
    recurrent: Tensor
    biases: tuple[Tensor, ...] = ()
    projection: Tensor | None = None
    gate: Tensor | None = None
    gate_bias: Tensor | None = None
    input_down: Tensor | None = None
    recurrent_down: Tensor | None = None
    places: Tensor | None = None

    def weights(self) -> list[Tensor]:
        return [each for each in (*self[:2], *self.biases, *self[3:-1]) if each is not None]

    def holding(self, weights: Sequence[Tensor]) -> "CellTensors":
        """The same cell with other `weights`."""
        left = iter(weights)
        first: Any = next(left), next(left), tuple(next(left) for _ in self.biases)
        rest: Any = [None if each is None else next(left) for each in self[3:-1]]
        return CellTensors(*first, *rest)._replace(places=self.places)

    def multiplied_out(self) -> "CellTensors":
        maps = product(self.input, self.input_down), product(self.recurrent, self.recurrent_down)
        return self._replace(input=maps[0], recurrent=maps[1], input_down=None, recurrent_down=None)


def product(up: Tensor, down: Tensor | None) -> Tensor:
    return up if down is None else (up @ down).to(up.dtype)  # under autocast too, it has the other weights' type


class Steps:
    """How many rows each step has. They lie step after step, and no step has more than the one before."""

    def __init__(self, sizes: list[int]) -> None:
        self.sizes = sizes

    def __len__(self) -> int:
        return len(self.sizes)

    @property
    def batch(self) -> int:
        return self.sizes[0]

    @cached_property
    def starts(self) -> list[int]:
        return [0, *accumulate(self.sizes)]

    def reversal(self) -> Tensor:
        """The order of rows in which each sequence runs backwards. It is its own inverse."""
        sizes, starts = (torch.tensor(each, device="cpu") for each in (self.sizes, self.starts))
        present = torch.arange(self.batch, device="cpu") < sizes[:, None]
        steps, rows = present.nonzero(as_tuple=True)
        return starts[present.sum(0)[rows] - 1 - steps] + rows


def operator_cell(cell: CellTensors, x: Tensor, steps: Steps, h: Tensor, c: Tensor, reverse: bool) -> Sequence[Tensor]:
    """The outputs, and the last h and c."""
    padded = steps.sizes[-1] == steps.batch
    if reverse:
        order = None if padded else steps.reversal().to(x.device)

        def turned(rows: Tensor) -> Tensor:
            return rows.unflatten(0, (len(steps), -1)).flip(0).flatten(0, 1) if order is None else rows[order]

        y, h, c = operator_cell(cell, turned(x), steps, h, c, False)
        return turned(y), h, c
    state = h[None].contiguous(), c[None].contiguous()
    shared = state, cell.multiplied_out().weights(), bool(cell.biases), 1, 0.0, torch.is_grad_enabled(), False
    if padded:
        y, h, c = _operators.lstm(x.unflatten(0, (len(steps), steps.batch)), *shared, False)
    else:
        y, h, c = _operators.lstm(x, torch.tensor(steps.sizes, device="cpu"), *shared)
    return y.flatten(0, -2), h[0], c[0]


def deep_steps(
    sums: Tensor,
    steps: Steps,
    h: Tensor,
    c: Tensor,
    reverse: bool,
    kept: Tensor | None,
    recurrent: Tensor,
    gate: Tensor,
    gate_bias: Tensor | None,
    projection: Tensor | None = None,
) -> Sequence[Tensor]:
    """The same for an H-LSTM, from the `sums` of its input map. `kept` multiplies its hidden layer, for dropout."""
    masks = [None] * len(steps) if kept is None else kept.split(steps.sizes)
    turns = list(zip(sums.split(steps.sizes), masks, strict=True))
    recurrent, gate = recurrent.T, gate.unflatten(0, (GATES, -1)).mT
    bias = gate.new_zeros(()) if gate_bias is None else gate_bias.view(GATES, 1, -1)
    outputs = []
    for from_input, scales in turns[::-1] if reverse else turns:
        count = len(from_input)
        live_h, live_c = (h, c) if count == len(h) else (h[:count], c[:count])
        hidden = torch.addmm(from_input, live_h, recurrent).relu()
        hidden = hidden if scales is None else hidden * scales
        i, f, g, o = torch.baddbmm(bias, hidden.unflatten(1, (GATES, -1)).transpose(0, 1), gate)
        new_c = torch.addcmul(f.sigmoid() * live_c, i.sigmoid(), g.tanh())
        new_h = o.sigmoid() * new_c.tanh()
        outputs.append(new_h if projection is None else functional.linear(new_h, projection))
        h, c = resumed(outputs[-1], h), resumed(new_c, c)
    return torch.cat(outputs[::-1] if reverse else outputs), h, c


def resumed(fresh: Tensor, state: Tensor) -> Tensor:
    """`state`, with `fresh` for the rows that took part."""
    return fresh if len(fresh) == len(state) else torch.cat([fresh, state[len(fresh) :]])
