"""Runs layers with a graph for their gradients: on our training kernels where they can, else in PyTorch's operators."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from leanlstm.adapters.pytorch.cells import CellTensors, Steps
from leanlstm.adapters.pytorch.keeping import Call, Keeping
from leanlstm.adapters.pytorch.obstacles import kernel_obstacle
from leanlstm.adapters.pytorch.stacks import Level, Mask, Stack

_operators: Any = torch._VF

Layers = Sequence[Sequence[CellTensors]]

PLAIN = Keeping()


def call_as_lstm(
    module: nn.LSTM, layers: Layers, input: Any, hx: Any, dropout: float = 0.0, keeping: Keeping = PLAIN
) -> Any:
    """What `module` would return, were `layers` its weights."""
    if isinstance(input, PackedSequence):
        state = zero_state(module, input.data, int(input.batch_sizes[0])) if hx is None else hx
        module.check_forward_args(input.data, state, input.batch_sizes)
        h, c = module.permute_hidden(state, input.sorted_indices)
        y, h, c = run_layers(layers, input.data, input.batch_sizes, h, c, dropout, keeping)
        return PackedSequence(y, *input[1:]), module.permute_hidden((h, c), input.unsorted_indices)
    if input.ndim not in (2, 3):
        raise ValueError(f"expected an input of 2 or 3 dimensions, got shape {tuple(input.shape)}")
    if hx is not None and (len(hx) != 2 or any(half.ndim != input.ndim for half in hx)):
        shapes = " and ".join(str(tuple(half.shape)) for half in hx)
        raise RuntimeError(f"an input of shape {tuple(input.shape)} needs h and c of as many dimensions, not {shapes}")
    if input.ndim == 2:
        axis, state = 0 if module.batch_first else 1, hx and [half[:, None] for half in hx]
        y, (h, c) = call_as_lstm(module, layers, input.unsqueeze(axis), state, dropout, keeping)
        return y.squeeze(axis), (h[:, 0], c[:, 0])
    x = input.transpose(0, 1) if module.batch_first else input
    state = zero_state(module, x, x.shape[1]) if hx is None else hx
    module.check_forward_args(input, state, None)
    if not len(x):
        raise RuntimeError(f"expected at least one step, got an input of shape {tuple(input.shape)}")
    y, h, c = run_layers(layers, x, None, state[0], state[1], dropout, keeping)
    return y.transpose(0, 1) if module.batch_first else y, (h, c)


def call_as_cell(module: nn.LSTMCell, cell: CellTensors, input: Tensor, hx: Any) -> tuple[Tensor, Tensor]:
    """`cell` has no factors."""
    x = input.reshape(-1, module.input_size)
    state = [x.new_zeros(len(x), module.hidden_size)] * 2 if hx is None else [half.reshape(len(x), -1) for half in hx]
    found = _operators.lstm_cell(x, [_own(cell, half) for half in state], *cell.weights())
    h, c = (_padded(cell, half, module.hidden_size).reshape(*input.shape[:-1], -1) for half in found)
    return h, c


def zero_state(module: nn.LSTM, like: Tensor, rows: int) -> tuple[Tensor, Tensor]:
    cells = module.num_layers * (1 + module.bidirectional)
    h, c = (
        like.new_zeros(cells, rows, width) for width in (module.proj_size or module.hidden_size, module.hidden_size)
    )
    return h, c


def run_layers(
    layers: Layers,
    x: Tensor,
    batch_sizes: Tensor | None,
    h: Tensor,
    c: Tensor,
    dropout: float = 0.0,
    keeping: Keeping = PLAIN,
) -> tuple[Tensor, Tensor, Tensor]:
    """`x` is (steps, batch, inputs) or, with `batch_sizes`, packed rows. State and output have the host's width."""
    steps = Steps([x.shape[1]] * len(x) if batch_sizes is None else batch_sizes.tolist())
    cells, rows, ways = [cell for layer in layers for cell in layer], x.flatten(0, -2), len(layers[0])
    obstacle = kernel_obstacle([x, h, c, *(weight for cell in cells for weight in cell.weights())])
    obstacle = obstacle or (None if len(rows) else "an empty batch")
    memory = "full"
    if torch.is_grad_enabled() and len(rows):
        lacking = obstacle or (None if cells[0].gate is None else "H-LSTM")
        memory = keeping.choose(cells, Call(steps, ways == 2, dropout > 0), lacking)
    tape = None if obstacle else "compact" if memory == "compact" else "full"
    state = [_own(cell, half) for cell, *halves in zip(cells, h, c, strict=True) for half in halves]
    last: list[Tensor] = []
    # With one direction, a span of steps can go through all the layers before the next begins.
    for group in [range(len(layers))] if ways == 1 else [range(index, index + 1) for index in range(len(layers))]:
        masks = [Mask.draw(rows, _inputs(layers[index][0]), dropout) if dropout and index else None for index in group]
        outputs = []
        for way in range(ways):
            own = [layers[index][way] for index in group]
            levels = [
                Level(cell, mask, _hidden_mask(cell, rows, dropout)) for cell, mask in zip(own, masks, strict=True)
            ]
            stack, done = Stack(levels, steps, bool(way), tape), len(last)
            y, *ends = (keeping if len(rows) else PLAIN).run(
                memory, done, stack, rows, state[done : done + 2 * len(own)]
            )
            outputs.append(_padded(own[-1], y, c.shape[-1]) if group[-1] == len(layers) - 1 else y)
            last += ends
        rows = outputs[0] if ways == 1 else torch.cat(outputs, -1)
    h, c = (
        torch.stack([_padded(cell, half, c.shape[-1]) for cell, half in zip(cells, last[first::2], strict=True)])
        for first in (0, 1)
    )
    return rows.unflatten(0, x.shape[:-1]), h, c


def _inputs(cell: CellTensors) -> int:
    return (cell.input if cell.input_down is None else cell.input_down).shape[1]


def _hidden_mask(cell: CellTensors, rows: Tensor, dropout: float) -> Mask | None:
    return Mask.draw(rows, len(cell.input), dropout) if dropout and cell.gate is not None else None


def _own(cell: CellTensors, values: Tensor) -> Tensor:
    return values if cell.places is None else values.index_select(-1, cell.places)


def _padded(cell: CellTensors, values: Tensor, width: int) -> Tensor:
    if cell.places is None:
        return values
    return values.new_zeros(*values.shape[:-1], width).index_copy_(-1, cell.places, values)
