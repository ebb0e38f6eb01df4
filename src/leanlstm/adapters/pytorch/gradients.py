"""The calls that the engine makes, as the backward pass repeats them."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from leanlstm.adapters.pytorch.factored import is_deep, layers_of, operands
from leanlstm.adapters.pytorch.operators import run_layers, zero_state

_operators: Any = torch._VF


def replay_lstm(
    settings: tuple[nn.LSTM, bool, Tensor | None], x: Tensor, h: Tensor | None, c: Tensor | None, *weights: Tensor
) -> Sequence[Tensor]:
    module, batch_first, batch_sizes = settings
    if batch_sizes is None and x.ndim == 2:
        state = (None, None) if h is None or c is None else (h[:, None], c[:, None])
        return [output[:, 0] for output in replay_lstm((module, False, None), x[:, None], *state, *weights)]
    if h is None or c is None:
        h, c = zero_state(module, x, x.shape[0 if batch_first else 1] if batch_sizes is None else int(batch_sizes[0]))
    if is_deep(module):
        turned = batch_first and batch_sizes is None
        y, h, c = run_layers(layers_of(module, weights), x.transpose(0, 1) if turned else x, batch_sizes, h, c)
        return y.transpose(0, 1) if turned else y, h, c
    shared = ((h, c), operands(module, weights), module.bias, module.num_layers, 0.0, False, module.bidirectional)
    if batch_sizes is None:
        return _operators.lstm(x, *shared, batch_first)
    return _operators.lstm(x, batch_sizes, *shared)


def replay_cell(hidden: int, x: Tensor, h: Tensor | None, c: Tensor | None, *weights: Tensor) -> Sequence[Tensor]:
    if h is None or c is None:
        h = c = x.new_zeros(*x.shape[:-1], hidden)
    if x.ndim == 1:
        return [output[0] for output in _operators.lstm_cell(x[None], (h[None], c[None]), *weights)]
    return _operators.lstm_cell(x, (h, c), *weights)


def replay_linear(_: None, x: Tensor, *weights: Tensor) -> Sequence[Tensor]:
    return [functional.linear(x, *weights)]
