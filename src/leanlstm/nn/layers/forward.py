"""Runs layers with a graph for their gradients: on our training kernels where they can, else in PyTorch's operators."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from leanlstm.core import LSTM
from leanlstm.core.arrays import Array
from leanlstm.nn.backends.fused import FUSED_KINDS
from leanlstm.nn.backends.operators import CellTensors, Steps
from leanlstm.nn.layers.memory_modes import Call, MemoryMode
from leanlstm.nn.layers.stacks import Level, Mask, Stack
from leanlstm.pytorch.obstacles import kernel_obstacle
from leanlstm.pytorch.stock import States, as_hx, cell_operator, states_of, zero_state
from leanlstm.pytorch.weights import to_tensor

Layers = Sequence[Sequence[CellTensors]]

PLAIN = MemoryMode()


def call_as_layer(
    module: nn.RNNBase,
    layers: Layers,
    input: Any,
    hx: Any,
    dropout: float = 0.0,
    keeping: MemoryMode = PLAIN,
    *,
    pads: bool = True,
) -> Any:
    """What `module` would return, were `layers` its weights. Unless it `pads`, y lacks the units that were removed."""
    kind = layers[0][0].kind
    states = states_of(kind, hx)
    if hx is not None and (len(states) != len(kind.state) or not all(isinstance(each, Tensor) for each in states)):
        raise RuntimeError(f"expected the state as {' and '.join(kind.state)}, each a tensor, got {type(hx).__name__}")
    if isinstance(input, PackedSequence):
        hx = as_hx(states or zero_state(module, input.data, int(input.batch_sizes[0])))
        module.check_forward_args(input.data, hx, input.batch_sizes)
        states = states_of(kind, module.permute_hidden(hx, input.sorted_indices))
        y, *last = run_layers(layers, input.data, input.batch_sizes, states, dropout, keeping, pads=pads)
        return PackedSequence(y, *input[1:]), module.permute_hidden(as_hx(last), input.unsorted_indices)
    if input.ndim not in (2, 3):
        raise ValueError(f"expected an input of 2 or 3 dimensions, got shape {tuple(input.shape)}")
    if any(each.ndim != input.ndim for each in states):
        shapes, names = " and ".join(str(tuple(each.shape)) for each in states), " and ".join(kind.state)
        raise RuntimeError(f"an input of shape {tuple(input.shape)} needs {names} of as many dimensions, not {shapes}")
    if input.ndim == 2:
        axis, hx = 0 if module.batch_first else 1, as_hx([each[:, None] for each in states])
        y, hx = call_as_layer(module, layers, input.unsqueeze(axis), hx, dropout, keeping, pads=pads)
        return y.squeeze(axis), as_hx([each[:, 0] for each in states_of(kind, hx)])
    x = input.transpose(0, 1) if module.batch_first else input
    states = states or zero_state(module, x, x.shape[1])
    module.check_forward_args(input, as_hx(states), None)
    if not x.shape[0]:
        raise RuntimeError(f"Expected sequence length to be larger than 0, got an input of shape {tuple(input.shape)}")
    y, *last = run_layers(layers, x, None, states, dropout, keeping, pads=pads)
    return y.transpose(0, 1) if module.batch_first else y, as_hx(last)


def call_as_cell(module: nn.RNNCellBase, cell: CellTensors, input: Tensor, hx: Any) -> Any:
    """`cell` has no factors."""
    x, width = input.reshape(-1, module.input_size), module.hidden_size
    states = [each.reshape(len(x), -1) for each in states_of(cell.kind, hx)]
    states = states or [x.new_zeros(len(x), width)] * len(cell.kind.state)
    found = cell_operator(cell.kind, x, [_own(cell, each) for each in states], cell.weights())
    return as_hx([_padded(cell, each, width).reshape(*input.shape[:-1], -1) for each in found])


def call_as_node(
    layers: Layers, x: Tensor, states: States, live: Array | None, *, reverse: bool, pads: bool = True
) -> Sequence[Tensor]:
    """As in a graph: y and the last states. A step that is not `live` keeps its row's state, and puts out zeros.

    With `reverse`, layers of one direction run from the last step to the first.
    """
    if reverse:
        y, *last = call_as_node(
            layers, x.flip(0), states, None if live is None else live[::-1], reverse=False, pads=pads
        )
        return y.flip(0), *last
    if live is None or live.all():
        return run_layers(layers, x, None, states, pads=pads)
    # Each row's live steps close ranks, and are packed with the longest rows first.
    (steps, rows), counts = live.nonzero(), live.sum(0)
    turns = live.cumsum(0)[steps, rows] - 1
    places = to_tensor((steps * len(counts) + rows)[np.lexsort((rows, -counts[rows], turns))], x.device)
    order = to_tensor(np.argsort(-counts, kind="stable")[: np.count_nonzero(counts)], x.device)
    packed, first = x.flatten(0, 1).index_select(0, places), [each.index_select(1, order) for each in states]
    if not len(packed):
        return run_layers(layers, x, None, states, pads=pads)[0] * 0, *states
    y, *last = run_layers(layers, packed, to_tensor(np.bincount(turns)), first, pads=pads)
    y = y.new_zeros(live.size, y.shape[1]).index_copy_(0, places, y).unflatten(0, live.shape)
    return y, *(old.index_copy(1, order, new) for old, new in zip(states, last, strict=True))


def run_layers(
    layers: Layers,
    x: Tensor,
    batch_sizes: Tensor | None,
    states: States,
    dropout: float = 0.0,
    keeping: MemoryMode = PLAIN,
    *,
    pads: bool = True,
) -> tuple[Tensor, ...]:
    """y and the last states, at the host's width. `x` is (steps, batch, inputs) or, with `batch_sizes`, packed rows."""
    steps = Steps([x.shape[1]] * x.shape[0] if batch_sizes is None else batch_sizes.tolist())
    cells, rows, ways = [cell for layer in layers for cell in layer], x.flatten(0, -2), len(layers[0])
    kind, count, width = cells[0].kind, len(states), states[-1].shape[-1]
    has_rows = rows.shape[0] > 0
    obstacle = kernel_obstacle([x, *states, *(weight for cell in cells for weight in cell.weights())])
    obstacle = obstacle or (None if has_rows else "an empty batch") or (None if kind in FUSED_KINDS else kind.family)
    memory = "full"
    if torch.is_grad_enabled() and has_rows and not keeping.is_plain:
        lacking = obstacle or (None if cells[0].gate is None else "H-LSTM")
        memory = keeping.choose(cells, Call(steps, ways == 2, dropout > 0), lacking)
    tape = None if obstacle else "compact" if memory == "compact" else "full"
    state = [_own(cell, each[index]) for index, cell in enumerate(cells) for each in states]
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
            y, *own_last = (keeping if has_rows else PLAIN).run(
                memory, done, stack, rows, state[done : done + count * len(own)]
            )
            outputs.append(_padded(own[-1], y, width) if pads and group[-1] == len(layers) - 1 else y)
            last += own_last
        rows = outputs[0] if ways == 1 else torch.cat(outputs, -1)
    # The backward pass reads our kernels' own y. Of PyTorch's, only that of a plain LSTM may not be changed in place.
    is_plain = kind is LSTM and batch_sizes is None and cells[-1].projection is None
    if tape is not None and rows is y and rows.requires_grad and memory != "recompute" and not is_plain:
        rows = rows.clone()
    spare, ends = states[0].shape[0] - len(cells), []  # the first are the rows of layers that were dropped
    for at in range(count):
        own_ends = [_padded(cell, each, width) for cell, each in zip(cells, last[at::count], strict=True)]
        ends.append(torch.stack(own_ends + [torch.zeros_like(own_ends[0]) for _ in range(spare)]))
    return torch.unflatten(rows, 0, x.shape[:-1]), *ends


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
