"""Runs layers in PyTorch's own operators where its one fused call cannot: H-LSTM, and layers that differ in width."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils.rnn import PackedSequence

from leanlstm.core import GATES

_fused: Any = torch._VF


class CellTensors(NamedTuple):
    """The fields of a `Cell`. `biases` are two or none, and `gate` is (4 x units, width), a gate after a gate."""

    input: Tensor
    recurrent: Tensor
    biases: tuple[Tensor, ...] = ()
    projection: Tensor | None = None
    gate: Tensor | None = None
    gate_bias: Tensor | None = None
    places: Tensor | None = None


Layers = Sequence[Sequence[CellTensors]]


def call_as_lstm(module: nn.LSTM, layers: Layers, input: Any, hx: Any, dropout: float = 0.0) -> Any:
    """What `module` would return, were `layers` its weights."""
    if isinstance(input, PackedSequence):
        state = zero_state(module, input.data, int(input.batch_sizes[0]))
        state = state if hx is None else module.permute_hidden(hx, input.sorted_indices)
        module.check_forward_args(input.data, state, input.batch_sizes)
        y, h, c = run_layers(layers, input.data, input.batch_sizes, *state, dropout)
        return PackedSequence(y, *input[1:]), module.permute_hidden((h, c), input.unsorted_indices)
    if input.ndim == 2:
        axis = 0 if module.batch_first else 1
        y, (h, c) = call_as_lstm(module, layers, input.unsqueeze(axis), hx and [v[:, None] for v in hx], dropout)
        return y.squeeze(axis), (h[:, 0], c[:, 0])
    if input.ndim != 3:
        raise ValueError(f"expected an input of 2 or 3 dimensions, got shape {tuple(input.shape)}")
    x = input.transpose(0, 1) if module.batch_first else input
    state = zero_state(module, x, x.shape[1]) if hx is None else hx
    module.check_forward_args(input, state, None)
    y, h, c = run_layers(layers, x, None, state[0], state[1], dropout)
    return y.transpose(0, 1) if module.batch_first else y, (h, c)


def call_as_cell(module: nn.LSTMCell, cell: CellTensors, input: Tensor, hx: Any) -> tuple[Tensor, Tensor]:
    x = input.reshape(-1, module.input_size)
    state = [x.new_zeros(len(x), module.hidden_size)] * 2 if hx is None else [half.reshape(len(x), -1) for half in hx]
    found = _fused.lstm_cell(x, [_own(cell, half) for half in state], cell.input, cell.recurrent, *cell.biases)
    h, c = (_padded(cell, half, module.hidden_size).reshape(*input.shape[:-1], -1) for half in found)
    return h, c


def zero_state(module: nn.LSTM, like: Tensor, rows: int) -> tuple[Tensor, Tensor]:
    cells = module.num_layers * (1 + module.bidirectional)
    h, c = (
        like.new_zeros(cells, rows, width) for width in (module.proj_size or module.hidden_size, module.hidden_size)
    )
    return h, c


def run_layers(
    layers: Layers, x: Tensor, batch_sizes: Tensor | None, h: Tensor, c: Tensor, dropout: float = 0.0
) -> tuple[Tensor, Tensor, Tensor]:
    """`x` is (steps, batch, inputs) or, with `batch_sizes`, packed rows. State and output have the host's width."""
    starts = iter(zip(h, c, strict=True))
    ends: list[list[Tensor]] = []
    for index, layer in enumerate(layers):
        x = functional.dropout(x, dropout) if dropout and index else x
        states = [[_own(cell, half) for half in next(starts)] for cell in layer]
        run = _plain_layer if layer[0].gate is None else _deep_layer
        x, *state = run(layer, x, batch_sizes, *map(torch.stack, zip(*states, strict=True)), dropout)
        for cell, *halves in zip(layer, *state, strict=True):
            ends.append([_padded(cell, half, c.shape[-1]) for half in halves])
    if (last := layers[-1])[0].places is not None:
        x = torch.cat([_padded(cell, y, c.shape[-1]) for cell, y in zip(last, x.chunk(len(last), -1), strict=True)], -1)
    h, c = map(torch.stack, zip(*ends, strict=True))
    return x, h, c


def _own(cell: CellTensors, values: Tensor) -> Tensor:
    return values if cell.places is None else values.index_select(-1, cell.places)


def _padded(cell: CellTensors, values: Tensor, width: int) -> Tensor:
    if cell.places is None:
        return values
    return values.new_zeros(*values.shape[:-1], width).index_copy_(-1, cell.places, values)


def _plain_layer(layer: Sequence[CellTensors], x: Tensor, batch_sizes: Tensor | None, *rest: Any) -> Sequence[Tensor]:
    weights = [
        w for cell in layer for w in (cell.input, cell.recurrent, *cell.biases, cell.projection) if w is not None
    ]
    shared = rest[:2], weights, bool(layer[0].biases), 1, 0.0, torch.is_grad_enabled(), len(layer) == 2
    return _fused.lstm(x, *shared, False) if batch_sizes is None else _fused.lstm(x, batch_sizes, *shared)


def _deep_layer(layer: Sequence[CellTensors], x: Tensor, batch_sizes: Tensor | None, *rest: Any) -> Sequence[Tensor]:
    h, c, dropout = rest
    sizes = [x.shape[1]] * len(x) if batch_sizes is None else batch_sizes.tolist()
    rows = x.flatten(0, -2)
    found = [
        _deep_cell(cell, rows, sizes, h[way], c[way], dropout, reverse=bool(way)) for way, cell in enumerate(layer)
    ]
    outputs, hs, cs = zip(*found, strict=True)
    return torch.cat(outputs, -1).unflatten(0, x.shape[:-1]), torch.stack(hs), torch.stack(cs)


def _deep_cell(
    cell: CellTensors, rows: Tensor, sizes: list[int], h: Tensor, c: Tensor, dropout: float, *, reverse: bool
) -> tuple[Tensor, Tensor, Tensor]:
    assert cell.gate is not None
    sums = functional.linear(rows, cell.input, torch.add(*cell.biases) if cell.biases else None).split(sizes)
    recurrent, gate = cell.recurrent.T, cell.gate.unflatten(0, (GATES, -1)).mT
    bias = gate.new_zeros(()) if cell.gate_bias is None else cell.gate_bias.view(GATES, 1, -1)
    outputs = []
    for from_input in sums[::-1] if reverse else sums:
        count = len(from_input)
        live_h, live_c = (h, c) if count == len(h) else (h[:count], c[:count])
        hidden = torch.addmm(from_input, live_h, recurrent).relu()
        hidden = functional.dropout(hidden, dropout) if dropout else hidden
        i, f, g, o = torch.baddbmm(bias, hidden.unflatten(1, (GATES, -1)).transpose(0, 1), gate)
        new_c = torch.addcmul(f.sigmoid() * live_c, i.sigmoid(), g.tanh())
        new_h = o.sigmoid() * new_c.tanh()
        outputs.append(new_h if cell.projection is None else functional.linear(new_h, cell.projection))
        h, c = (
            (outputs[-1], new_c)
            if count == len(h)
            else (torch.cat([outputs[-1], h[count:]]), torch.cat([new_c, c[count:]]))
        )
    return torch.cat(outputs[::-1] if reverse else outputs), h, c
