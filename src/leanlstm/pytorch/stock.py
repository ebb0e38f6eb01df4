"""PyTorch's recurrent modules and operators, by kind of cell."""

from collections.abc import Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn

from leanlstm.core import GRU, LSTM, Kind
from leanlstm.core.cells import KINDS

LAYERS = (nn.LSTM, nn.GRU, nn.RNN)
CELLS = (nn.LSTMCell, nn.GRUCell, nn.RNNCell)
RECURRENT = (*LAYERS, *CELLS)

States: TypeAlias = Sequence[Tensor]
"""h, and c if the kind has one."""


def kind_of(module: nn.Module) -> Kind:
    if isinstance(module, nn.RNN | nn.RNNCell):
        return KINDS[f"rnn_{module.nonlinearity}"]
    return LSTM if isinstance(module, nn.LSTM | nn.LSTMCell) else GRU


def states_of(kind: Kind, hx: Any) -> list[Tensor]:
    """From the form in which a module takes its state: a pair, a bare h, or None, which gives an empty list."""
    return [] if hx is None else list(hx) if kind.state[1:] else [hx]


def as_hx(states: States) -> Any:
    """The reverse."""
    return tuple(states) if states[1:] else states[0] if states else None


def state_shapes(layer: nn.RNNBase, *rows: int) -> list[tuple[int, ...]]:
    widths = (layer.proj_size or layer.hidden_size, layer.hidden_size)[: len(kind_of(layer).state)]
    return [(layer.num_layers * (1 + layer.bidirectional), *rows, width) for width in widths]


def zero_state(layer: nn.RNNBase, like: Tensor, rows: int) -> list[Tensor]:
    return [like.new_zeros(shape) for shape in state_shapes(layer, rows)]


def layer_operator(
    kind: Kind, x: Tensor, batch_sizes: Tensor | None, states: States, *settings: Any, batch_first: bool = False
) -> Sequence[Tensor]:
    """y and the last states. `settings` are the weights, has_biases, layers, dropout, train and bidirectional."""
    operator = getattr(torch, kind.name)
    if x.is_cuda:
        settings = (in_one_buffer(settings[0], settings[2] * (1 + settings[5]), biased=settings[1]), *settings[1:])
    if batch_sizes is None:
        return operator(x, as_hx(states), *settings, batch_first)
    return operator(x, batch_sizes, as_hx(states), *settings)


def in_one_buffer(weights: Sequence[Tensor], cells: int, *, biased: bool) -> list[Tensor]:
    """Copies, as cuDNN lays them out: the matrices of all cells, and then their biases, or room for those."""
    order = sorted(range(len(weights)), key=lambda at: weights[at].ndim == 1)
    room = [] if biased else [weights[0].new_zeros(2 * cells * len(weights[0]))]
    pieces = [weights[at].flatten() for at in order] + room
    views = dict(zip(order, torch.cat(pieces).split([len(each) for each in pieces]), strict=False))
    return [views[at].view_as(weight) for at, weight in enumerate(weights)]


def cell_operator(kind: Kind, x: Tensor, states: States, weights: Sequence[Tensor]) -> list[Tensor]:
    return states_of(kind, getattr(torch, f"{kind.name}_cell")(x, as_hx(states), *weights))
