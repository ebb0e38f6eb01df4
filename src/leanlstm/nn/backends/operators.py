"""One cell over packed rows, in PyTorch's own operators."""

from collections.abc import Sequence
from functools import cached_property
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from leanlstm.core import LSTM, Kind, Variant
from leanlstm.pytorch import compat
from leanlstm.pytorch.factored import DOWN, UP, product
from leanlstm.pytorch.stock import States, kind_of, layer_operator


class CellTensors(NamedTuple):
    """The fields of a `Cell`. `biases` are two or none, and `gate` is (4 x units, width), a gate after a gate.

    A map of low rank has a `..._down` too, which is applied first. A cell that PyTorch lacks has a `variant`.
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
    kind: Kind = LSTM
    variant: Variant | None = None

    def weights(self) -> list[Tensor]:
        return [each for each in (*self[:2], *self.biases, *self[3:-3]) if each is not None]

    def holding(self, weights: Sequence[Tensor]) -> "CellTensors":
        """The same cell with other `weights`."""
        left = iter(weights)
        first: Any = next(left), next(left), tuple(next(left) for _ in self.biases)
        rest: Any = [None if each is None else next(left) for each in self[3:-3]]
        return CellTensors(*first, *rest)._replace(places=self.places, kind=self.kind, variant=self.variant)

    def multiplied_out(self) -> "CellTensors":
        maps = product(self.input, self.input_down), product(self.recurrent, self.recurrent_down)
        return self._replace(input=maps[0], recurrent=maps[1], input_down=None, recurrent_down=None)


def layers_of(layer: nn.RNNBase, stored: Sequence[Any]) -> list[list[CellTensors]]:
    """The weights that it stores, by layer and direction."""
    held, cells, kind = dict(zip(compat.flat_names(layer), stored, strict=True)), [], kind_of(layer)
    for names in compat.names_by_cell(layer):
        own: dict[str, Any] = {}
        downs: dict[str, Any] = {}
        for name in names:
            stem = name.rpartition("_l")[0]
            own[stem], downs[stem] = (held[name], None) if name in held else (held[name + UP], held[name + DOWN])
        biases = (own["bias_ih"], own["bias_hh"]) if layer.bias else ()
        projection = product(own["weight_hr"], downs["weight_hr"]) if layer.proj_size else None
        rest = own.get("gate_weight"), own.get("gate_bias"), downs["weight_ih"], downs["weight_hh"]
        cells.append(CellTensors(own["weight_ih"], own["weight_hh"], biases, projection, *rest, kind=kind))
    directions = 1 + layer.bidirectional
    return [cells[first : first + directions] for first in range(0, len(cells), directions)]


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


def operator_cell(cell: CellTensors, x: Tensor, steps: Steps, states: States, reverse: bool) -> Sequence[Tensor]:
    """The outputs, and the last states."""
    padded = steps.sizes[-1] == steps.batch
    if reverse:
        order = None if padded else steps.reversal().to(x.device)

        def turned(rows: Tensor) -> Tensor:
            return rows.unflatten(0, (len(steps), -1)).flip(0).flatten(0, 1) if order is None else rows[order]

        y, *last = operator_cell(cell, turned(x), steps, states, False)
        return turned(y), *last
    sizes = None if padded else torch.tensor(steps.sizes, device="cpu")
    x, states = x.unflatten(0, (len(steps), steps.batch)) if padded else x, [each[None].contiguous() for each in states]
    settings = cell.multiplied_out().weights(), bool(cell.biases), 1, 0.0, torch.is_grad_enabled(), False
    y, *last = layer_operator(cell.kind, x, sizes, states, *settings)
    return y.flatten(0, -2), *(each[0] for each in last)


def resumed(fresh: Tensor, state: Tensor) -> Tensor:
    """`state`, with `fresh` for the rows that took part."""
    return fresh if len(fresh) == len(state) else torch.cat([fresh, state[len(fresh) :]])
